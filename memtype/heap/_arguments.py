"""Validates the arguments that users pass."""

import operator
from typing import Any

from memtype import Cache, default_cache

_LIMIT = 1 << 62


def integer(name: str, value: Any) -> int:
    if not isinstance(value, bool):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{name} must be an integer, not {type(value).__name__}")


def size(name: str, value: Any, least: int = 0) -> int:
    number = integer(name, value)
    if number < least:
        raise ValueError(f"{name} must be at least {least}, and is {number}")
    if number >= _LIMIT:
        raise MemoryError(f"{name} is {number}, which no address space can hold")
    return number


def alignment(value: Any) -> int:
    align = integer("align", value)
    if not 0 < align < _LIMIT or align & (align - 1):
        raise ValueError(f"align must be a power of two, such as 256 or 4096, and is {align}")
    return align


def seconds(value: float | None) -> float | None:
    if value is not None and not value >= 0:
        raise ValueError(f"timeout must be None or at least 0 seconds, and is {value}")
    return value


def cache_or_default(cache: Cache | None) -> Cache:
    if cache is None:
        return default_cache()
    if not isinstance(cache, Cache):
        raise TypeError(f"cache must be a memtype.Cache, not {type(cache).__name__}")
    return cache
