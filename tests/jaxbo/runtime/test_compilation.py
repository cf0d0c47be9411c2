"""Tests that call `enable_cache` or look at imports run in a process of their own."""

import os
import sys

import jax
import numpy as np
import pytest

from jaxbo.runtime import compilation

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="moves the cache with XDG_CACHE_HOME")

SEARCH = """
import sys, jax, numpy
import jaxbo
assert all(jax.config.values[name] == value for name, value in initial_config.items())
jax.numpy.ones(3)  # JAX has now compiled without a cache.
before = dict(jax.config.values)
jaxbo.enable_cache()
assert jax.config.values == before
events = []
record_event = lambda event, _, **details: events.append((event, *details.values()))
jax.monitoring.register_event_duration_secs_listener(record_event)
propose = jaxbo.Bayes.propose
jaxbo.Bayes.propose = lambda *arguments: events.append("traced") or propose(*arguments)
bounds = numpy.array([{bound}, 1])
where = jax.jit(lambda p: (p["x"] < bounds).all())
result = jaxbo.minimize(lambda p: -p["x"], {{"x": jaxbo.Float(0, 1)}}, where=where, trials=12, {options})
assert not {{"pandas", "scipy.stats"}} & set(sys.modules) and not jax.config.jax_enable_x64
compilation_count = events.count(("/jax/core/compile/backend_compile_duration", "jit(call)"))
print(compilation_count, result.best_value, "traced" in events)
"""
PRINT_DIRECTORY = "import jaxbo; print(jaxbo.enable_cache())"


def test_second_process_loads_program_from_private_directory(run_forked, tmp_path):
    first, second = (
        run_forked(SEARCH.format(bound=0.3, options=""), XDG_CACHE_HOME=tmp_path) for _ in range(2)
    )
    assert (first[0], first[2], second[0], second[2]) == ("1", "True", "0", "False")
    assert first[1] == second[1]
    assert (tmp_path / "jaxbo" / "compiled").stat().st_mode & 0o777 == 0o700


@pytest.mark.slow
def test_changed_constraint_or_corrupt_cache_loads_no_stale_program(run_forked, tmp_path):
    def find_maximum(bound):
        code = SEARCH.format(bound=bound, options="sampler=jaxbo.Random()")
        return -float(run_forked(code, XDG_CACHE_HOME=tmp_path)[1])

    first = find_maximum(0.3)
    assert first < 0.3 < find_maximum(0.9)
    for file in tmp_path.rglob("jaxbo-*"):
        file.write_bytes(file.read_bytes()[:1000])
    assert find_maximum(0.3) == first


def test_configured_cache_directory_is_used(run_forked, tmp_path):
    directory = str(tmp_path / "custom")
    code = f"import jax; jax.config.update('jax_compilation_cache_dir', {directory!r}); {PRINT_DIRECTORY}"
    assert run_forked(code, XDG_CACHE_HOME=tmp_path) == [directory]
    assert not (tmp_path / "jaxbo").exists()


def test_enable_cache_returns_none_when_directory_cannot_be_created(run_forked, tmp_path):
    (tmp_path / "file").touch()
    assert run_forked(PRINT_DIRECTORY, XDG_CACHE_HOME=tmp_path / "file") == ["None"]


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(compilation, "_enabled_directory", str(tmp_path))
    # JAX's own cache, which the suite turns on, must not store these programs.
    threshold = jax.config.values["jax_persistent_cache_min_compile_time_secs"]
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 1e9)
    yield tmp_path
    jax.config.update("jax_persistent_cache_min_compile_time_secs", threshold)


def test_truncated_entry_is_rewritten_and_other_programs_are_not_stored(cache_directory, compilations):
    def call_new_function(factor, constant_count=1):
        factors = np.append(np.full(constant_count, 5000 / constant_count, np.float32), np.float32(factor))
        return compilation.jit_with_cache(lambda x: {"sum": (factors * x).sum()})(2.0)["sum"].item()

    assert call_new_function(3) == 10006
    jax.jit(lambda x: x + 1)(1.0)
    (entry,) = cache_directory.iterdir()
    entry.write_bytes(entry.read_bytes()[:100])
    compilations.clear()
    assert (call_new_function(3), call_new_function(3), len(compilations)) == (10006, 10006, 1)
    assert call_new_function(4) == 10008
    assert (call_new_function(3, 5000), call_new_function(4, 5000)) == (10006, 10008)


def test_least_recently_used_entries_are_evicted(cache_directory, monkeypatch):
    monkeypatch.setattr(compilation, "MAX_CACHE_BYTES", 2500)
    (cache_directory / "jaxbo-notes.txt").write_bytes(bytes(5000))
    paths = [compilation.get_entry_path(key) for key in (b"a", b"b", b"c")]
    for index, path in enumerate(paths[:2]):
        compilation.write_entry(path, bytes(1000))
        os.utime(path, (index, index))
    compilation.read_entry(paths[0])
    compilation.write_entry(paths[2], bytes(1000))
    assert set(cache_directory.iterdir()) == {paths[0], paths[2], cache_directory / "jaxbo-notes.txt"}
