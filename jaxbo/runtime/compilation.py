"""Compiling programs with XLA's internal options, and caching them on disk.

The disk cache holds two kinds of entry. `load_or_export` stores a traced program, which saves tracing, and
`load_or_compile` stores an executable, which saves compiling.

JAX's own persistent cache is process-wide, unbounded by default, and never rewrites a corrupt entry. This one
changes no JAX setting. Each entry has a checksum, and the least recently used entries are evicted.
"""

import contextlib
import hashlib
import os
import pickle
import platform
import threading
import uuid
import warnings
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jax
import jaxlib.version
import numpy as np

from jaxbo.runtime import IMPORT_TIME
from jaxbo.runtime.devices import Device, get_default_device, is_cpu_default

# Autotuning selects kernels by timing them. That is slow, and a resumed study could round differently.
GPU_OPTIONS = {"xla_gpu_autotune_level": 0}
# XLA must not split a few microseconds of work among threads, and a tree reduction is not vectorised.
_SEQUENTIAL_OPTIONS = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner,tree_reduction_rewriter"}
# For a backtest's bar-by-bar loops, of which each core runs its own.
CPU_LOOP_OPTIONS = _SEQUENTIAL_OPTIONS | {
    "xla_cpu_prefer_vector_width": 512,
    # A sum over many assets would be delegated to a library, which a native loop function cannot call.
    "xla_cpu_experimental_ynn_fusion_type": "",
}

MAX_CACHE_BYTES = 2**30
_ENTRY_PREFIX = "jaxbo-"
_CHECKSUM_BYTES = hashlib.sha256().digest_size

_enabled_directory: str | None = None


def get_step_options(is_small: bool) -> dict[str, Any]:
    """Return the XLA options for a search step on the default device, which favour a short compilation.

    `is_small` means that its loops are too short to gain from threads or from further optimisation.
    """
    if not is_cpu_default():
        return GPU_OPTIONS
    options: dict[str, Any] = dict(_SEQUENTIAL_OPTIONS) if is_small else {}
    if is_small and not jax.config.values["jax_disable_most_optimizations"]:
        options["xla_backend_optimization_level"] = 1
    # The older emitters compile in half the time. Later releases of JAX have dropped them.
    return options | ({"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {})


def compile_with_options(lowered: jax.stages.Lowered, options: Mapping[str, Any]) -> jax.stages.Compiled:
    """Compile with those of XLA's internal `options` that this release accepts. They affect only speed."""
    try:
        return lowered.compile(dict(options))
    except Exception:  # The type of the error is as internal as the options are.
        if len(accepted := filter_options(options)) == len(options):
            raise
        return lowered.compile(accepted)


def filter_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of `options` that XLA accepts. Probing each costs one trivial compilation."""
    return {name: value for name, value in options.items() if _is_option_accepted(name, value)}


@cache
def _is_option_accepted(name: str, value: Any) -> bool:
    try:
        jax.jit(lambda: 0).lower().compile({name: value})
    except Exception:
        return False
    return True


def enable_cache() -> str | None:
    """Keep the compiled programs of `jaxbo` and `backtest` on disk, and return their directory.

    It is JAX's cache directory if that is set (by `JAX_COMPILATION_CACHE_DIR`, say), and otherwise a private
    one in the user's cache directory. If it cannot be created, this warns and returns `None`. The entries
    take at most 1 GiB. Other programs are not stored, and no JAX setting changes.
    """
    global _enabled_directory
    directory = jax.config.values["jax_compilation_cache_dir"]
    try:
        if directory and "://" not in directory:
            os.makedirs(directory, mode=0o700, exist_ok=True)
        else:
            directory = str(_create_private_directory())
    except OSError as error:
        warnings.warn(
            f"compiled programs will not be cached: {error}; set JAX_COMPILATION_CACHE_DIR to a writable "
            "directory",
            stacklevel=2,
        )
        return None
    _enabled_directory = directory
    return directory


def _create_private_directory() -> Path:
    from platformdirs import user_cache_path

    directory = user_cache_path("jaxbo", appauthor=False) / "compiled"
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Entries are executed, so no other user may write here.
    if os.name == "posix" and directory.stat().st_uid != os.getuid():
        raise PermissionError(f"the cache directory {directory} is owned by another user")
    directory.chmod(0o700)
    return directory


def get_cache_directory() -> str | None:
    """Return the directory of `enable_cache`, or else of JAX's own cache, or `None` if neither is on."""
    settings = jax.config.values
    if not settings["jax_enable_compilation_cache"]:
        return None
    return _enabled_directory or settings["jax_compilation_cache_dir"] or None


def get_entry_path(key: bytes) -> Path:
    """Return the file of the entry for `key`. A cache must be on."""
    return Path(str(get_cache_directory()), _ENTRY_PREFIX + hashlib.sha256(key).hexdigest())


def read_entry(path: Path) -> bytes | None:
    """Return the entry's content, or `None` if it is missing or corrupt."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    if hashlib.sha256(content).digest() != checksum:
        return None
    with contextlib.suppress(OSError):
        path.touch()  # Eviction goes by modification time.
    return content


def write_entry(path: Path, content: bytes) -> None:
    """Write or replace an entry atomically, and evict the oldest entries beyond `MAX_CACHE_BYTES`."""
    temporary_path = path.with_name(f"{_ENTRY_PREFIX}{uuid.uuid4().hex}.tmp")
    with contextlib.suppress(OSError):  # A full or read-only disk costs only speed.
        try:
            temporary_path.write_bytes(hashlib.sha256(content).digest() + content)
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
        _evict_entries(path.parent)


def _evict_entries(directory: Path) -> None:
    entries = []
    for path in directory.glob(f"{_ENTRY_PREFIX}{'[0-9a-f]' * 32}*"):
        with contextlib.suppress(OSError):  # Another process may be evicting too.
            status = path.stat()
            entries.append((status.st_mtime_ns, status.st_size, path))
    total_bytes = 0
    for _, size, path in sorted(entries, reverse=True):
        total_bytes += size
        if total_bytes > MAX_CACHE_BYTES:
            path.unlink(missing_ok=True)


@cache
def _describe_processor() -> str:
    """Return the CPU's instruction sets: machines that share a home directory may differ in them."""
    with contextlib.suppress(OSError, StopIteration), open("/proc/cpuinfo", encoding="utf-8") as file:
        return next(line for line in file if line.startswith(("flags", "Features")))
    return f"{platform.machine()} {platform.processor()} {platform.node()}"


def load_or_compile(
    lowered: jax.stages.Lowered, options: Mapping[str, Any], devices: Sequence[Device]
) -> jax.stages.Compiled:
    """Return `compile_with_options(lowered, options)`, from disk if `enable_cache` was called.

    `devices` are those that the program was lowered for, in the order of its mesh.
    """
    if _enabled_directory is None or get_cache_directory() is None:
        return compile_with_options(lowered, options)
    from jax.experimental import serialize_executable

    # A callback refers to a Python object of this process. From JAX 0.12, a large constant is an argument
    # whose value is stored with the executable but absent from the text, so the key would not cover it.
    if "callback" in (text := lowered.as_text()) or "jax.const" in text:
        return compile_with_options(lowered, options)
    client = devices[0].client
    environment = (
        (jax.__version__, jaxlib.version.__version__, client.platform_version, _describe_processor()),
        [(device.platform, device.device_kind, device.id) for device in devices],
        (dict(options), os.environ.get("XLA_FLAGS"), jax.config.values),
        (lowered.in_tree, lowered.args_info),  # The text omits unused arguments.
    )
    path = get_entry_path(f"{environment!r}{text}".encode())
    if (content := read_entry(path)) is not None:
        with contextlib.suppress(Exception):  # An entry that does not load is replaced, whatever the cause.
            return serialize_executable.deserialize_and_load(
                zlib.decompress(content), lowered.in_tree, lowered.out_tree, client, list(devices)
            )
    (events := _get_thread_events()).has_cache_hit = False
    compiled = compile_with_options(lowered, options)
    shardings = jax.tree.leaves(compiled.output_shardings)
    # XLA cannot serialise again an executable that it has deserialised.
    if not events.has_cache_hit and all(sharding.device_set == set(devices) for sharding in shardings):
        with contextlib.suppress(ValueError, TypeError, RuntimeError, pickle.PicklingError):
            write_entry(path, zlib.compress(serialize_executable.serialize(compiled)[0], 1))
    return compiled


@cache
def _get_thread_events() -> threading.local:
    """Return a thread-local whose `has_cache_hit` is set when JAX's own cache supplies an executable."""
    events = threading.local()

    def record_event(event: str, **_: Any) -> None:
        if event == "/jax/compilation_cache/cache_hits":
            events.has_cache_hit = True

    jax.monitoring.register_event_listener(record_event)
    return events


def jit_with_cache(function: Callable, options: Mapping[str, Any] | None = None) -> Callable:
    """Return `jax.jit(function)` with XLA's `options`, using the disk cache if `enable_cache` was called.

    The result takes positional arguments on one device. Do not call it under a JAX transformation.
    """
    if _enabled_directory is None:
        return jax.jit(function, compiler_options=filter_options(options or {}))
    jitted, lock = jax.jit(function), threading.Lock()
    executables: dict[Any, jax.stages.Compiled] = {}

    def call_executable(*arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        committed = (leaf.device for leaf in leaves if isinstance(leaf, jax.Array) and leaf.committed)
        device = next(committed, None) or get_default_device()
        signature = structure, tuple(map(jax.typeof, leaves)), device, jax.enable_x64.value
        with lock:
            if signature not in executables:
                executables[signature] = load_or_compile(jitted.lower(*arguments), options or {}, [device])
        return executables[signature](*arguments)

    return call_executable


@cache
def _scan_source(package: str) -> tuple[str, float]:
    """Return the hash of a package's source files and the time of their latest modification."""
    paths = list((Path(__file__).parents[2] / package).rglob("*.py"))
    code = "\0".join(sorted(path.read_text(encoding="utf-8") for path in paths))
    modification_time = max(max(status.st_mtime, status.st_ctime) for status in map(Path.stat, paths))
    return hashlib.sha256(code.encode()).hexdigest(), modification_time


def hash_source(package: str) -> str:
    """Return a hash of the source of "jaxbo" or "backtest" that is the same on every machine.

    An install from git may change the code without changing the version number.
    """
    return _scan_source(package)[0]


def load_or_export(package: str, key: str | bytes, function: Callable, *arguments: Any) -> Callable:
    """Return `function` as an exported program from the disk cache, tracing and storing it on a miss.

    An executable is looked up by its trace, and tracing takes as long as a hundred suggestions. `function` is
    returned unchanged if no cache is on, the default device is not the CPU, or the source has been edited
    since the import.

    Args:
        package: "jaxbo" or "backtest", whose source is hashed into the entry's key.
        key: identifies everything else that determines the trace, including the types of `arguments`.
        arguments: example arrays, with which `function` is traced.
    """
    directory = get_cache_directory()
    if not (directory and os.path.isdir(directory) and is_cpu_default()):
        return function
    source_hash, modification_time = _scan_source(package)
    if modification_time >= IMPORT_TIME:
        return function
    environment = source_hash, jax.__version__, np.__version__, jax.config.values
    path = get_entry_path(repr((key, environment)).encode())
    if (content := read_entry(path)) is None:
        try:
            content = bytes(jax.export.export(jax.jit(function), platforms=["cpu"])(*arguments).serialize())
        except (NotImplementedError, ValueError):  # It has a Python callback or an unstable custom call.
            return function
        write_entry(path, content)
    return jax.export.deserialize(bytearray(content)).call
