"""Mooncake's transfer engine, and the calls of its store that take registered buffers."""

import functools
from collections.abc import Hashable
from types import ModuleType
from typing import Any

from memtype._check import calls, ledger
from memtype._check.calls import Call
from memtype._check.owners import Owner, Row

# The position and keyword of a call's address argument, then those of its length argument.
_Place = tuple[int, str, int, str]

_ENGINE_USES: dict[_Place, str] = {
    (2, "buffer", 4, "length"): "transfer_sync transfer_sync_read transfer_sync_write "
    "transfer_submit_write transfer_read_on_cuda transfer_write_on_cuda",
    (2, "buffers", 4, "lengths"): "batch_transfer_sync batch_transfer_sync_read "
    "batch_transfer_sync_write batch_transfer_async batch_transfer_async_read "
    "batch_transfer_async_write batch_transfer_read_on_cuda batch_transfer_write_on_cuda",
}
_STORE_USES: dict[_Place, str] = {
    (2, "buffer_ptr", 3, "size"): "get_into put_from upsert_from get_tensor_into put_tensor_from "
    "upsert_tensor_from",
    (2, "buffer_ptrs", 3, "sizes"): "batch_get_into batch_put_from batch_upsert_from "
    "batch_get_tensor_into batch_put_tensor_from batch_upsert_tensor_from",
    (2, "all_buffer_ptrs", 3, "all_sizes"): "batch_get_into_multi_buffers "
    "batch_put_from_multi_buffers",
}


def wrap_engine(module: ModuleType) -> None:
    engine = module.TransferEngine
    _wrap_registering(engine, "register_memory", (1, "buffer_addr", 2, "capacity"))
    _wrap_registering(engine, "batch_register_memory", (1, "buffer_addresses", 2, "capacities"))
    calls.deregisters(engine, "unregister_memory", _known, _keys)
    calls.deregisters(engine, "batch_unregister_memory", _known, _keys)
    _wrap_uses(engine, _ENGINE_USES)


def wrap_store(module: ModuleType) -> None:
    store = module.MooncakeDistributedStore
    _wrap_registering(store, "register_buffer", (1, "buffer_ptr", 2, "size"))
    calls.deregisters(store, "unregister_buffer", _known, _keys)
    calls.deregisters(store, "close", _known, lambda call: None)
    _wrap_uses(store, _STORE_USES)


def _known(call: Call) -> Owner | None:
    return ledger.known(call.args[0])


def _flat(value: Any) -> list[int]:
    """The numbers in a number, a list, or a list of lists."""
    if not hasattr(value, "__len__"):
        return [int(value)]
    return [number for index in range(len(value)) for number in _flat(value[index])]


def _ranges(place: _Place, call: Call) -> list[tuple[int, int]]:
    return list(zip(_flat(call.get(*place[:2])), _flat(call.get(*place[2:])), strict=True))


def _keys(call: Call) -> list[Hashable]:
    return [*_flat(call.get(1, "buffer_ptr"))]


def _wrap_registering(kind: type, name: str, place: _Place) -> None:
    def rows(call: Call) -> list[Row]:
        return [(address, address, nbytes) for address, nbytes in _ranges(place, call)]

    def owner(call: Call) -> Owner:
        return ledger.owner("Mooncake", call.args[0])

    calls.registers(kind, name, owner, rows, lambda status: status == 0)


def _wrap_uses(kind: type, table: dict[_Place, str]) -> None:
    for place, names in table.items():
        for name in names.split():
            calls.uses(kind, name, functools.partial(_used, place))


def _used(place: _Place, call: Call) -> list[tuple[Owner, list[tuple[int, int]]]]:
    owner = _known(call)
    return [(owner, _ranges(place, call))] if owner and not owner.is_sound() else []
