"""Compile kernels, and keep them on disk for as long as all that they were made from is the same.

Numba's own cache watches just the file of an entry point. Its file names hold the function's name,
so a digest of the rest is added to that.
"""

import hashlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from numbers import Number
from pathlib import Path
from typing import Any

from numba import config, njit
from numba.core import caching

from ...measures.numerics import FLUSH

_ENTRY = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


class _UserCacheImplementation(caching.CompileResultCacheImpl):
    _locator_classes = caching.UserProvidedCacheLocator, caching.UserWideCacheLocator


class _UserCache(caching.FunctionCache):
    _impl_class = _UserCacheImplementation


def _ingredients(function: Callable[..., Any], seen: set[str]) -> Iterator[bytes]:
    """The source of a function's module and the numbers that it imports; then its steps' too."""
    if (path := inspect.getfile(function)) in seen:
        return
    seen.add(path)
    yield Path(path).read_bytes()
    for name, value in function.__globals__.items():
        if isinstance(value, (Number, tuple)):
            yield f"{name}={value!r}".encode()
        elif hasattr(value, "py_func"):
            yield from _ingredients(value.py_func, seen)


def compiled(function: Callable[..., Any]) -> Any:
    """Compile an entry point that releases the GIL, cached on disk if that is writable.

    The cache is in ``NUMBA_CACHE_DIR`` if that is set, and otherwise in the user's cache directory.
    Numba's default is the package's own directory, where the files would outlast an uninstall.
    """
    intrinsics = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    options = f"{config.BOUNDSCHECK} {FLUSH}".encode()
    digest = hashlib.sha256(b"".join([*intrinsics, options, *_ingredients(function, set())]))
    function.__qualname__ += "_" + digest.hexdigest()[:16]
    dispatcher = njit(**_ENTRY)(function)
    with suppress(RuntimeError):  # no directory is writable
        dispatcher._cache = _UserCache(function)
    return dispatcher
