"""How work is run: compiled kernels, on one pool of threads, behind a progress bar."""

import hashlib
import inspect
import os
import pickle
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, wraps
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from petlens.core.errors import InputError, check_range

Array = NDArray[Any]
Item = TypeVar("Item")
Value = TypeVar("Value")
Options = ParamSpec("Options")

COMPILED: dict[str, Any] = {"fastmath": True, "error_model": "numpy", "no_cfunc_wrapper": True}

_threads = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_device = "cpu"
_worker = threading.local()
_bar = threading.Lock()


def _imported_digest(module: dict[str, Any]) -> str:
    """A checksum of all that a module's kernels could take from other files: constants, and compiled functions."""
    total = hashlib.sha256()
    for name, value in sorted(module.items()):
        function = getattr(value, "__wrapped__", None)
        if name.isupper() and isinstance(value, int | float | tuple | np.ndarray | np.generic):
            total.update(pickle.dumps(value))
        elif inspect.isfunction(function) and function.__globals__ is not module:
            total.update(Path(inspect.getfile(function)).read_bytes() + function.__qualname__.encode())
    return total.hexdigest()[:8]


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function. It releases the GIL, so `each` runs it in parallel.

    numba renews its cached code only when the function's own file changes. So the name that it caches by also holds a
    checksum of what that file imports.
    """
    from numba import njit

    function.__qualname__ += f"_{_imported_digest(function.__globals__)}"
    compiled = njit(nogil=True, **COMPILED)(function)
    with suppress(RuntimeError):  # no folder is writable, so it is compiled on every run
        compiled.enable_caching()
    return compiled


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function into the kernels that call it. It cannot make arrays, so it need not count references."""
    from numba import njit

    return njit(forceinline=True, no_cpython_wrapper=True, _nrt=False, **COMPILED)(function)


def without_blas_threads(function: Callable[Options, Value]) -> Callable[Options, Value]:
    """petlens runs its own threads, so BLAS must not start more beneath them."""

    @wraps(function)
    def limited(*arguments: Options.args, **options: Options.kwargs) -> Value:
        import scipy.linalg  # noqa: F401  (its BLAS must be loaded before it can be limited)

        with threadpool_limits(1):
            return function(*arguments, **options)

    return limited


def set_threads(count: int) -> None:
    """Use `count` threads from now on. The default is every core this process may run on."""
    global _threads
    check_range("set_threads", count, 1, 1024)
    _threads = count


def set_device(name: str) -> None:
    """Run the iterations, the tracker and the Fisher pass on `cpu` or on `cuda` from now on."""
    global _device
    if name not in ("cpu", "cuda"):
        raise InputError(f"unknown device {name!r}: choose cpu or cuda")
    if name == "cuda":
        if find_spec("numba_cuda") is None:
            raise InputError("`set_device('cuda')` needs an extra: pip install 'petlens[cuda]'")
        from numba import cuda

        if not cuda.is_available():
            raise InputError("`set_device('cuda')` was asked for, but no CUDA GPU and driver were found")
    _device = name


def on_gpu() -> bool:
    return _device == "cuda"


def threads() -> int:
    return _threads


@cache
def _pool(count: int, process: int) -> ThreadPoolExecutor:
    """One pool per process, because a forked child inherits no threads."""
    return ThreadPoolExecutor(count, initializer=lambda: setattr(_worker, "busy", True))


def progress(items: Iterable[Item], total: int, label: str | None) -> Iterator[Item]:
    """Yield `items`, with a bar if there is a label, stderr is a terminal and no other bar is showing."""
    if label is None or not sys.stderr.isatty() or not _bar.acquire(blocking=False):
        yield from items
        return
    from rich.console import Console
    from rich.progress import track

    try:
        yield from track(items, label, total, console=Console(stderr=True), transient=True)
    finally:
        _bar.release()


def _ahead(function: Callable[[Item], Value], items: Iterable[Item]) -> Iterator[Value]:
    if _threads == 1 or getattr(_worker, "busy", False):
        yield from map(function, items)
        return
    pending: deque[Future[Value]] = deque()
    for item in items:
        pending.append(_pool(_threads, os.getpid()).submit(function, item))
        if len(pending) > 2 * _threads:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def stream(function: Callable[[Item], Value], items: Sequence[Item], label: str | None = None) -> Iterator[Value]:
    """Map in parallel and yield in order, holding only a few results at a time."""
    return progress(_ahead(function, items), len(items), label)


def each(function: Callable[[Item], Value], items: Sequence[Item], label: str | None = None) -> list[Value]:
    """Map in parallel and wait for all results."""
    return list(stream(function, items, label))


def shares(count: int) -> list[tuple[int, int]]:
    """Cut `range(count)` into one (start, stop) per thread."""
    parts = max(min(_threads, count), 1)
    return [(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


def turns() -> list[tuple[int, int]]:
    """One (start, step) per thread, which deals out a range like cards. A task that is already on a thread gets one."""
    count = 1 if getattr(_worker, "busy", False) else _threads
    return [(start, count) for start in range(count)]
