"""Wraps NIXL's bindings, which `nixl_agent` and every other Python caller go through."""

import weakref
from collections.abc import Hashable
from types import ModuleType
from typing import Any

from memtype._check import calls, ledger
from memtype._check.calls import Call
from memtype._check.owners import Owner, Row

_LAST_MEMORY = 1  # DRAM_SEG and VRAM_SEG come first. The other segments are files and objects.
_HOLDS_NO_PAGES = "POSIX"  # this back end's registration does nothing, on any machine

_backends: "weakref.WeakKeyDictionary[Any, list[int]]" = weakref.WeakKeyDictionary()
"""For each agent, the handles of its back ends that pin pages, which is all but POSIX."""


def wrap(bindings: ModuleType) -> None:
    agent = getattr(bindings, "nixlAgent", None)
    if agent is None:
        return
    calls.registers(agent, "registerMem", lambda call: ledger.owner("NIXL", call.args[0]), _rows)
    calls.deregisters(agent, "deregisterMem", lambda call: ledger.known(call.args[0]), _keys)
    for name, wrapper in (
        ("createBackend", _noting_backends),
        ("prepXferDlist", _prepare),
        ("createXferReq", _create),
        ("makeXferReq", _make),
        ("postXferReq", _post),
        ("releaseXferReq", _release),
        ("releasedDlistH", _release),
    ):
        calls.replace(agent, name, wrapper)


def _noting_backends(function: Any) -> Any:
    def create(agent: Any, *args: Any, **kwargs: Any) -> Any:
        handle = function(agent, *args, **kwargs)
        with ledger.never_failing("createBackend"):
            if str([*args, *kwargs.values()][0]) != _HOLDS_NO_PAGES:
                _backends.setdefault(agent, []).append(handle)
        return handle

    return create


def _rows_by_backend(call: Call) -> list[list[Row]]:
    """The call's descriptors, once for each of its back ends that pins pages."""
    descs, chosen = call.get(1, "descs"), calls.numbers(call.get(2, "backends", []))
    if (segment := int(descs.getType())) > _LAST_MEMORY:
        return []
    rows = [descs[index][:3] for index in range(descs.descCount())]
    return [
        [((backend, segment, *row), row[0], row[1]) for row in rows]
        for backend in _backends.get(call.args[0], ())
        if backend in chosen or not chosen
    ]


def _rows(call: Call) -> list[Row]:
    # Take only the first back end's rows, so that a range is not counted once for each back end.
    return next(iter(_rows_by_backend(call)), [])


def _keys(call: Call) -> list[Hashable]:
    return [key for rows in _rows_by_backend(call) for key, _, _ in rows]


# A NIXL handle is a number. `Owner.handles` maps each handle to its local descriptors and, for a
# prepared transfer, their indices. The wrappers below run for every transfer, so they only store
# their arguments. The descriptors are read only if some registration has gone stale.


def _prepare(function: Any) -> Any:
    def prepare(agent: Any, *args: Any, **kwargs: Any) -> Any:
        handle = function(agent, *args, **kwargs)
        if owner := ledger.known(agent):
            # prepXferDlist's arguments can be (name, descs), (descs) and (name, segment, strided
            # rows).
            with ledger.never_failing("prepXferDlist"):
                given = [*args, *kwargs.values()]
                is_remote = any(isinstance(a, str) and a for a in given)
                is_storage = any(hasattr(a, "value") and a.value > _LAST_MEMORY for a in given)
                if not (is_remote or is_storage):
                    lists = (a for a in given if hasattr(a, "descCount") or hasattr(a, "ndim"))
                    owner.handles[handle] = next(lists), None
        return handle

    return prepare


def _create(function: Any) -> Any:
    def create(agent: Any, *args: Any, **kwargs: Any) -> Any:
        handle = function(agent, *args, **kwargs)
        if owner := owner_of(id(agent)):
            owner.handles[handle] = args[1] if len(args) > 1 else kwargs.get("local_descs"), None
        return handle

    owner_of = ledger.owners.get
    return create


def _make(function: Any) -> Any:
    def make(agent: Any, *args: Any, **kwargs: Any) -> Any:
        handle = function(agent, *args, **kwargs)
        if owner := ledger.known(agent):
            call = Call(args, kwargs)
            descs, _ = owner.handles.get(int(call.get(1, "local_side")), (None, None))
            owner.handles[handle] = descs, call.get(2, "local_indices")
        return handle

    return make


def _post(function: Any) -> Any:
    def post(agent: Any, *args: Any, **kwargs: Any) -> Any:
        if (owner := owner_of(id(agent))) and not owner.is_sound():
            try:
                _check(owner, *owner.handles.get(args[0] if args else kwargs["reqh"], (None, None)))
            except Exception as error:
                ledger.note_failure("postXferReq", error)
        return function(agent, *args, **kwargs)

    owner_of = ledger.owners.get
    return post


def _check(owner: Owner, descs: Any, indices: Any) -> None:
    if descs is None:
        return
    count = descs.descCount() if indices is None else len(indices)
    if count > 1 and owner.is_sound(count):
        return
    if is_list := hasattr(type(descs), "descCount"):
        chosen = range(count) if indices is None else calls.numbers(indices)
        doubtful = [span for i in chosen if not owner.was_sound(span := descs[i][:2])]
    else:
        doubtful = _strided(descs, calls.numbers(indices))
    if doubtful and not (is_list and int(descs.getType()) > _LAST_MEMORY):
        owner.use(doubtful, calls.stack)


def _release(function: Any) -> Any:
    def release(agent: Any, *args: Any, **kwargs: Any) -> Any:
        if args and type(args[0]) is int and (owner := owner_of(id(agent))):
            owner.handles.pop(args[0], None)
        return function(agent, *args, **kwargs)

    owner_of = ledger.owners.get  # bound now: finalizers call this while Python shuts down
    return release


def _strided(rows: Any, indices: list[int]) -> list[tuple[int, int]]:
    """The `(address, nbytes)` of the blocks at `indices`.

    Each row is (address, length, device, stride, count), and describes `count` blocks that start
    `stride` bytes apart. Blocks are numbered from 0, through the first row, then the second, and so
    on.
    """
    ends, found = rows[:, 4].astype("int64").cumsum(), []
    for index, row in zip(indices, ends.searchsorted(indices, "right"), strict=True):
        address, nbytes, _, stride, count = map(int, rows[row])
        found.append((address + (index - int(ends[row]) + count) * stride, nbytes))
    return found
