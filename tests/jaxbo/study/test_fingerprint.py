from concurrent.futures import ThreadPoolExecutor
from functools import partial

from jaxbo.study import fingerprint
from jaxbo.study.fingerprint import compute_fingerprint


def test_large_data_set_does_not_hide_later_variables(monkeypatch):
    monkeypatch.setattr(fingerprint, "_MAX_VALUES", 1500)
    data = [{"a": 1, "b": 2}] * 1000
    first, second = (compute_fingerprint(partial(max, data, offset), {}) for offset in (0, 1))
    assert first != second


def test_fingerprint_has_no_addresses():
    def create_objective():
        marker, pool = object(), ThreadPoolExecutor(1)
        return lambda p: (marker, pool, p in {"a", "b"})

    first, second = create_objective(), create_objective()
    assert compute_fingerprint(first, {}) == compute_fingerprint(second, {})
