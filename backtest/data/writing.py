"""Write a file atomically."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def write_atomically(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` if the block succeeds.

    A failure leaves an existing file unchanged. Its permissions and any symbolic link to it are preserved.
    """
    target = Path(path).resolve()
    if target.exists() and not target.is_file():  # A pipe or a device must not be replaced.
        yield Path(path)
        return
    with tempfile.TemporaryDirectory(dir=target.parent) as directory:
        yield (temporary_path := Path(directory, Path(path).name))
        if target.exists():
            shutil.copymode(target, temporary_path)
        os.replace(temporary_path, target)
