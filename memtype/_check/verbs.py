"""Wraps pyverbs. Each memory region is an owner. A work request refers to a region by key."""

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from memtype._check import calls, ledger
from memtype._check.calls import Call
from memtype._check.owners import Owner, Row

_ON_DEMAND = 1 << 6  # IBV_ACCESS_ON_DEMAND: the region follows whatever pages are there
_IMMUTABLE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_FLAGS_OFFSET = 21 * ctypes.sizeof(ctypes.c_void_p)  # of tp_flags, in a PyTypeObject

_by_key: dict[int, "weakref.WeakSet[Owner]"] = {}
"""The regions that have each key.

There can be several, since two devices may hand out the same key.
"""
_Element = tuple[int, int, int]
"""A scatter-gather element's key, address and length."""
_elements: "weakref.WeakKeyDictionary[Any, list[_Element]]" = weakref.WeakKeyDictionary()
"""The arguments that each work request was made with. pyverbs cannot read them back."""
_Uses = list[tuple[Owner | None, list[tuple[int, int]]]]


@contextlib.contextmanager
def _mutable(kind: type) -> Iterator[None]:
    """Lets the methods of a Cython class be replaced.

    Putting a subclass in its place would change what `isinstance` says, in Python and in Cython.
    """
    flags = ctypes.c_ulong.from_address(id(kind) + _FLAGS_OFFSET)
    if flags.value != kind.__flags__:
        raise RuntimeError("this Python lays its types out in an unknown way")
    immutable = flags.value & _IMMUTABLE
    flags.value &= ~_IMMUTABLE
    try:
        yield
    finally:
        flags.value |= immutable


def wrap_regions(module: ModuleType) -> None:
    with _mutable(module.MR):
        calls.registers(module.MR, "__init__", _owner, _rows)
        for name in ("close", "rereg"):
            calls.deregisters(module.MR, name, lambda c: ledger.known(c.args[0]), lambda c: None)


def wrap_requests(module: ModuleType) -> None:
    assign = module.SendWR.sg_list.__set__

    def replace_elements(request: Any, element: Any) -> None:
        assign(request, element)
        _elements.pop(request, None)

    with _mutable(module.SendWR):
        calls.replace(module.SendWR, "__init__", functools.partial(_recording, 2, 4))
        module.SendWR.sg_list = property(None, replace_elements)
    with _mutable(module.RecvWR):
        calls.replace(module.RecvWR, "__init__", functools.partial(_recording, 1, 2))


def wrap_queues(module: ModuleType) -> None:
    with _mutable(module.QP):
        calls.uses(module.QP, "post_send", _posted)
        calls.uses(module.QP, "post_recv", _posted)
    with _mutable(module.QPEx):
        calls.uses(module.QPEx, "wr_set_sge", lambda call: _used(_copy([call.get(1, "sge")], 1)))


def _rows(call: Call) -> list[Row]:
    """The region's range.

    There is none if the call gives no address, since pyverbs then allocates the memory itself.
    """
    address, nbytes = call.get(4, "address"), call.get(2, "length", 0)
    follows = int(call.get(3, "access", 0)) & _ON_DEMAND or call.get(5, "implicit")
    return [(0, int(address), int(nbytes))] if address and not follows else []


def _owner(call: Call) -> Owner:
    region = call.args[0]
    owner = ledger.owner("pyverbs", region, ends_with_holder=True)
    _by_key.setdefault(region.lkey, weakref.WeakSet()).add(owner)
    weakref.finalize(owner, _forget, region.lkey).atexit = False
    return owner


def _forget(key: int) -> None:
    if not list(_by_key.get(key, ())):
        _by_key.pop(key, None)


def _copy(elements: Any, count: int) -> list[_Element]:
    return [(elements[i].lkey, elements[i].addr, elements[i].length) for i in range(count)]


def _recording(count_at: int, list_at: int, function: Any) -> Any:
    def init(request: Any, *args: Any, **kwargs: Any) -> None:
        function(request, *args, **kwargs)
        call = Call(args, kwargs)
        with ledger.never_failing("a work request"):
            _elements[request] = _copy(call.get(list_at, "sg"), call.get(count_at, "num_sge", 0))

    return init


def _posted(call: Call) -> _Uses:
    return _used(_elements.get(call.get(1, "wr"), []))


def _used(elements: list[_Element]) -> _Uses:
    found: _Uses = []
    for key, address, nbytes in elements:
        owners = [owner for owner in _by_key.get(key, ()) if owner.live]
        if len(owners) == 1:
            found.append((owners[0], [(address, nbytes)]))
    return found
