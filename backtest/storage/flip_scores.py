"""The flips file: the best score on each flipped market so far, from which a sign-flip test resumes."""

import json
import math
from collections.abc import Iterable
from pathlib import Path

from backtest.data.writing import write_atomically
from backtest.storage import build_version_error

_VERSION = 1


def read_flip_scores(path: Path) -> list[float]:
    """Return the scores stored in `path`, if it exists. A search with no usable trial scores -inf."""
    if not path.exists():
        return []
    try:
        fields = json.loads(path.read_bytes())
        if fields["version"] <= _VERSION:
            return [-math.inf if score is None else float(score) for score in fields["best"]]
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"the flips file {path} is damaged; delete it to restart the test") from None
    raise build_version_error(path, fields["version"], _VERSION)


def write_flip_scores(path: Path, scores: Iterable[float]) -> None:
    """Replace the file `path` atomically with one that holds `scores`."""
    stored = [None if score == -math.inf else score for score in scores]
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps({"version": _VERSION, "best": stored}) + "\n", encoding="utf-8")
