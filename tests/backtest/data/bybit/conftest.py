import pytest

from tests.support.bybit import run_server


@pytest.fixture(autouse=True)
def bybit(tmp_path):
    with run_server(tmp_path / "cache") as server:
        yield server
