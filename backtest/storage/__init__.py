"""The files that `tune` keeps in an output directory. docs/formats.md specifies each format.

- `ledger` records every search, sweep and opened holdout.
- `winner` holds the final parameters, with all that is needed to replay them.
- `flip_scores` holds the progress of a sign-flip test.
- `price_identity` recognises the prices to which those files refer.
"""

from pathlib import Path


def build_version_error(path: str | Path, version: int, max_version: int) -> ValueError:
    """Return the error for a file whose format `version` is too new for this release."""
    return ValueError(
        f"{path} has format version {version}, which is newer than the supported version {max_version}; "
        "upgrade jaxbo-backtest"
    )
