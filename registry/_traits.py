"""What a registry must know about its registrar, in the form that C takes."""

from __future__ import annotations

import mmap
import operator
import resource
from typing import Any, NamedTuple

from memtype import MemType, support
from registry import _core

UNLIMITED = (1 << 64) - 1
_FLAGS = {
    "exact": _core.EXACT,
    "single_thread": _core.SINGLE_THREAD,
    "locks_pages": _core.LOCKS_PAGES,
    "hides_pages_from_fork": _core.HIDES_PAGES_FROM_FORK,
}
_CAP_IPC_LOCK = 14


class Traits(NamedTuple):
    name: str
    alignment: int
    max_size: int
    """0 means no limit."""
    types: int
    """The bit `1 << type.value` for each type that the registrar accepts; 0 means all types."""
    flags: int
    holds_owner: bool
    thread_safe: bool


class Limits(NamedTuple):
    """The limits on idle regions. rg_settings in _core/registry.h says what each one counts."""

    regions: int
    bytes: int
    memory: int
    locked: int


def takes_many(registrar: Any) -> tuple[bool, bool]:
    """Whether to use `register_many`, and whether to use `deregister_many`.

    A subclass or wrapper that overrides only `register` or `deregister` expects to see every
    region. So the batch methods are used only if they are defined in the same class as `register`
    and `deregister`, or in a subclass of that class.
    """
    places = [getattr(registrar, "__dict__", {}), *map(vars, type(registrar).__mro__)]

    def depth(name: str) -> int:
        return next((i for i, place in enumerate(places) if name in place), len(places))

    def usable(one: str) -> bool:
        many = f"{one}_many"
        is_defined = callable(getattr(registrar, many, None)) and depth(many) < len(places)
        return is_defined and depth(many) <= depth(one)

    if hasattr(registrar, "register_many") and not usable("register"):
        return False, False
    return usable("register") and usable("deregister"), usable("deregister")


def traits_of(registrar: Any) -> Traits:
    if native := _core.native_traits(registrar):
        name, alignment, max_size, types, flags = native
        traits = Traits(name, alignment or mmap.PAGESIZE, max_size, types, flags, False, True)
    else:
        traits = _of_python_registrar(registrar)
    if not isinstance(traits.alignment, int) or not 0 < traits.alignment <= 1 << 32:
        raise ValueError(
            f"{traits.name}.alignment must be from 1 to 2**32, not {traits.alignment!r}"
        )
    if traits.flags & _core.SINGLE_THREAD:
        traits = traits._replace(thread_safe=False)
    return traits._replace(alignment=1) if traits.flags & _core.EXACT else traits


def _of_python_registrar(registrar: Any) -> Traits:
    methods = (getattr(registrar, method, None) for method in ("register", "deregister"))
    if isinstance(registrar, type) or not all(map(callable, methods)):
        raise TypeError(f"{registrar!r} is not a registrar: it needs register() and deregister()")
    alignment, max_size, types = (
        getattr(registrar, member, None) for member in ("alignment", "max_size", "types")
    )
    name = str(getattr(registrar, "name", None) or type(registrar).__name__)
    return Traits(
        name.encode(errors="backslashreplace").decode(),
        mmap.PAGESIZE if alignment is None else alignment,
        0 if max_size is None or max_size >= UNLIMITED else max(int(max_size), 1),
        0 if types is None else _type_bits(types),
        sum(flag for member, flag in _FLAGS.items() if getattr(registrar, member, False))
        | (0 if getattr(registrar, "overlaps", True) else _core.NO_OVERLAP),
        bool(getattr(registrar, "holds_owner", False)),
        bool(getattr(registrar, "thread_safe", True)),
    )


def _type_bits(types: Any) -> int:
    """A bit for each type.

    UNKNOWN's bit is always set, so that an empty set differs from 0, which means all types.
    """
    return sum(1 << kind.value for kind in MemType if kind in {*types, MemType.UNKNOWN})


def limits_for(traits: Traits, max_regions: Any, max_bytes: Any, background: bool) -> Limits:
    """An explicit `max_bytes` turns off the default limits on idle and on locked memory."""
    is_default = max_bytes is None
    has_no_thread = not traits.thread_safe and not background
    return Limits(
        _limit(max_regions, "max_regions"),
        _limit(max_bytes, "max_bytes"),
        _core.LITTLE_MEMORY if is_default and has_no_thread else UNLIMITED,
        _lock_budget(traits) if is_default else UNLIMITED,
    )


def _lock_budget(traits: Traits) -> int:
    """Half of RLIMIT_MEMLOCK, if this registrar is held to that limit."""
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if not traits.flags & _core.LOCKS_PAGES or limit == resource.RLIM_INFINITY or _is_exempt():
        return UNLIMITED
    return limit // 2


def _is_exempt() -> bool:
    """Whether this process is exempt from the memlock limit. That takes CAP_IPC_LOCK, which counts
    only in the initial user namespace.
    """
    try:
        with open("/proc/self/status") as status, open("/proc/self/uid_map") as users:
            capabilities = next(line for line in status if line.startswith("CapEff:")).split()[1]
            everyone = users.read().split() == ["0", "0", str((1 << 32) - 1)]
    except OSError:
        return False
    return everyone and bool(int(capabilities, 16) >> _CAP_IPC_LOCK & 1)


def _limit(value: Any, name: str) -> int:
    if value is None:
        value = support.setting(f"REGISTRY_{name.upper()}")
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value < 0:
        raise ValueError(f"{name} must not be negative, but is {value}")
    return min(operator.index(value), UNLIMITED)
