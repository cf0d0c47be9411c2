import json
from contextlib import closing

import pytest

from jaxbo.runtime.json_lines import JsonLinesLog


def parse_line(line, line_number):
    try:
        return json.loads(line)
    except ValueError:
        return None


@pytest.fixture
def log(tmp_path):
    with closing(JsonLinesLog(tmp_path / "log.jsonl")) as log:
        yield log


@pytest.mark.parametrize("content", [b'{"a": 1}\n', b'{"a": 1}', b'{"a": 1}\n{"b'])
def test_append_follows_last_complete_record(log, content):
    log.path.write_bytes(content)
    assert list(log.read(parse_line)) == [(1, {"a": 1})]
    assert log.path.read_bytes() == content
    log.append({"b": 2})
    assert log.path.read_bytes() == b'{"a": 1}\n{"b": 2}\n'


def test_invalid_terminated_line_raises_with_line_number(log):
    log.path.write_bytes(b"{}\n\ninvalid\n")
    with pytest.raises(ValueError, match=r"line 3 .* is damaged"):
        list(log.read(parse_line))


def test_append_is_rejected_after_interrupted_block_until_file_is_read_again(log):
    with pytest.raises(KeyboardInterrupt), log.begin_append({"a": 1}):
        raise KeyboardInterrupt
    with pytest.raises(ValueError, match="has changed"):
        log.append({"b": 2})
    assert len(list(log.read(parse_line))) == 1
    log.append({"b": 2})
