import os
import stat

import pytest

from backtest.cli.output import save_file
from backtest.data.writing import write_atomically

pytestmark = pytest.mark.skipif(os.name != "posix", reason="it tests POSIX permissions and links")


def replace_file(path):
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("text")


def save_output_file(path):
    save_file(path, lambda temporary_path: temporary_path.write_text("text"))


@pytest.mark.parametrize(("write", "old_text"), [(replace_file, "older"), (save_output_file, "text")])
def test_write_through_symlink_preserves_link_and_permissions(tmp_path, write, old_text):
    target, link = tmp_path / "private.html", tmp_path / "latest.html"
    target.write_text(old_text)
    target.chmod(0o600)
    link.symlink_to(target)
    write(link)
    assert link.is_symlink()
    assert (target.read_text(), stat.S_IMODE(target.stat().st_mode)) == ("text", 0o600)
    assert sorted(tmp_path.iterdir()) == [link, target]


def test_named_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        replace_file(pipe)
        assert reader.read() == "text"
