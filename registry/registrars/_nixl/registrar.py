"""The NIXL registrar, and the owner's end of the updates.

A NIXL transfer names no registration: the agent looks one up by device number and address. So each
registration gets a device number of its own, with a serial number in the upper 32 bits and the GPU
in the lower. An overlapping, dead or withdrawn registration can then never be chosen by mistake,
here or on a peer. A peer also need not drop its old keys before loading new ones.
"""

import contextlib
import glob
import itertools
import operator
import os
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from memtype import MemInfo, MemType
from registry import Access, Leases, RegistrationError, Registry, _manifest
from registry._message import Head, pack_numbers
from registry.registrars._locking import locked, locked_or_postponed
from registry.registrars._nixl.backends import BackendError, Backends, Row, is_from_nixl
from registry.registrars._nixl.messages import UPDATE, Heard, Metadata, News, Rows
from registry.registrars._nixl.write_holds import WriteHolds
from registry.registrars._shared import CPU_TYPES, located

REMOTE = (Access.REMOTE_READ | Access.REMOTE_WRITE).value
REMOTE_WRITE = Access.REMOTE_WRITE.value
HOST_TYPES = tuple(CPU_TYPES)  # not a set: hashing an enum member runs Python code, which is slow

# One sequence of keys for the whole process, because registrars may share an agent. The sequence
# starts at a random number, so that a restarted process uses different keys.
_keys = itertools.count(int.from_bytes(os.urandom(4)))


class Registration:
    """What NIXL's descriptors need: `mem_type` ("DRAM" or "VRAM") and `device`."""

    __slots__ = ("_agent", "_key", "_remote", "_row", "mem_type")

    def __init__(self, agent: Any, mem_type: str, remote: int, key: int, row: Row) -> None:
        self._agent = agent
        self.mem_type = mem_type
        self._remote = remote
        self._key = key
        self._row = row

    @property
    def device(self) -> int:
        """The device number by which NIXL finds this registration. The low 32 bits name the GPU."""
        return self._row[2]

    @property
    def descriptors(self) -> Any:
        """The registered list, for the agent's `get_partial_agent_metadata`."""
        return self._agent.get_reg_descs([self._row], self.mem_type)


class Nixl:
    """Registers memory with a `nixl_agent`, as DRAM or as VRAM of its GPU.

    `backends` names the agent's back ends to use (default: all that it has now). Pass the
    `sync_mode` from the agent's configuration, because an agent does not expose its mode. Unless
    the mode is STRICT or RW, memtype's own threads never call the agent.
    """

    types = CPU_TYPES | {MemType.DEVICE, MemType.MANAGED}
    alignment = 1

    def __init__(
        self, agent: Any, *, backends: list[str] | None = None, sync_mode: Any = None
    ) -> None:
        if not hasattr(agent, "register_memory"):
            raise TypeError(f"agent must be a nixl_agent, not {type(agent).__name__}")
        mode = getattr(sync_mode, "name", "")
        if sync_mode is not None and not mode.startswith("NIXL_THREAD_SYNC_"):
            raise TypeError(f"sync_mode must be a nixl_thread_sync_t, not {sync_mode!r}")
        self.thread_safe = mode in ("NIXL_THREAD_SYNC_STRICT", "NIXL_THREAD_SYNC_RW")
        self._agent, self._backends = agent, Backends(agent, backends)
        self.overlaps = self._backends.overlaps
        # With an RDMA device, UCX pins pages. On an old kernel, a forked child lacks those pages.
        self.locks_pages = self.hides_pages_from_fork = bool(glob.glob("/dev/infiniband/uverbs*"))
        self._identity = os.urandom(16)
        self._registries: list[weakref.ref[Registry]] = []

        self._lock = threading.Lock()  # protects calls to the agent, and the fields below
        self._open: set[Registration] = set()
        self._live: set[int] = set()  # the keys of the open remote registrations
        self._version = 0  # incremented before each change to `_live`
        self._holds = WriteHolds(self._lock)
        self._write_holds = self._holds.buffers  # Registry looks this attribute up by name
        self._connection = b""
        # The arguments and result of the latest `update`, cached because a connector (an inference
        # engine's transfer code) repeats the same call at every step.
        self._answered: tuple[object, Head] = None, UPDATE.begin()

    def _serve(self, registry: Registry) -> None:
        """Called by each Registry that is created with this registrar."""
        self._registries.append(weakref.ref(registry, self._registries.remove))

    def register(self, address: int, nbytes: int, info: MemInfo, access: Access) -> Registration:
        return self.register_many([(address, nbytes)], info, access)[0]

    def deregister(self, handle: Registration) -> None:
        self.deregister_many([handle])

    def register_many(
        self, ranges: list[tuple[int, int]], info: MemInfo, access: Access
    ) -> list[Registration]:
        self._backends.check(ranges, info)
        agent, remote = self._agent, access._value_ & REMOTE
        keys = list(itertools.islice(_keys, len(ranges)))
        number = (keys[0] % 0x7FFF_FFFF + 1) << 32 if self._backends.numbered else 0
        if info.type in HOST_TYPES:
            mem_type, rows = "DRAM", [(start, size, number, "") for start, size in ranges]
        else:
            mem_type = "VRAM"
            rows = [(*span, number | (located(*span, info).device or 0), "") for span in ranges]
        each = zip(keys, rows, strict=True)
        handles = [Registration(agent, mem_type, remote, key, row) for key, row in each]
        try:
            locked(self._lock, self._add, handles, rows, keys if remote else [])
            return handles
        except BaseException:  # for example from a signal handler, before or after the agent's call
            with contextlib.suppress(Exception):
                self.deregister_many(handles)
            raise

    def deregister_many(self, handles: list[Registration]) -> None:
        try:
            locked_or_postponed(self._lock, self._remove, handles)
        except BaseException:  # finish what a signal handler has interrupted
            with contextlib.suppress(Exception):
                locked_or_postponed(self._lock, self._remove, handles)
            raise

    def _add(self, handles: list[Registration], rows: list[Row], keys: list[int]) -> None:
        self._open.update(handles)
        try:
            self._backends.register(rows, handles[0].mem_type)
        except BackendError:
            self._open.difference_update(handles)
            raise
        if keys:
            self._version += 1
            self._live.update(keys)

    def _remove(self, handles: list[Registration]) -> None:
        """Deregisters the handles. Skips any that have already ended, so it is safe to repeat."""
        handles = list(filter(self._open.__contains__, handles))
        if keys := [handle._key for handle in handles if handle._remote]:
            self._version += 1
            self._live.difference_update(keys)
            self._holds.end(handles, self._version)
        for group in _by_type(handles):
            try:
                self._backends.deregister([handle._row for handle in group], group[0].mem_type)
            except Exception as error:
                if is_from_nixl(error):  # NIXL itself failed, so a retry would not help
                    self._open.difference_update(group)
                raise
            self._open.difference_update(group)

    def transfer_list(self, batch: Leases) -> Any:
        """NIXL's transfer list for the result of `acquire_many`, without its empty rows.

        None if no row is left.
        """
        require_valid(batch, "batch")
        held = batch._batch
        handles = held.handles()
        self._require_open(handles)
        rows = Rows(*_places(handles, held.run_starts()), packed=held.packed())
        return rows.transfer_list(self._agent, rows.table())

    def update(self, heard: bytes | None = None, batch: Leases | None = None) -> bytes:
        """What a peer needs to catch up, as bytes for its `NixlPeer.apply`.

        `heard` is that peer's `NixlPeer.heard`. With None, any peer can apply the update, in any
        order. With a `batch` that has remote access, the update carries the batch's rows and their
        keys. Without a batch, the update carries the keys of all valid remote regions.
        """
        if batch is None:
            # Outside the lock: a registry may wait for a thread that is in `deregister`.
            valid = []
            for registry in filter(None, [known() for known in tuple(self._registries)]):
                if not registry._closed:
                    valid += registry._remote_handles()
                    # End the invalid regions now, so that this update withdraws their keys.
                    registry._end_dead(True)
            return UPDATE.pack(*locked(self._lock, self._news, heard, valid, REMOTE), *Rows())
        require_valid(batch, "batch")
        (layouts, rows), (question, head) = batch._describe(), self._answered
        packed = rows.packed()
        about = rows.remote_access, rows.run_starts(), rows.handles(), layouts, layouts and packed
        if question != (self._version, heard, about):
            manifest = layouts and _manifest.encode(layouts, rows)
            head = locked(self._lock, self._head, heard, about, manifest)
        return head.finish(packed)

    def _head(self, heard: bytes | None, about: tuple[Any, ...], manifest: bytes) -> Head:
        """Builds every part of an update except its packed rows."""
        access, run_starts, handles, *_ = about
        self._require_open(handles)
        if handles and not access:
            raise ValueError(
                "This batch is not open to peers: acquire it with Access.REMOTE_READ or "
                "Access.REMOTE_WRITE."
            )
        news = self._news(heard, handles, access)
        head = UPDATE.begin(*news, *_places(handles, run_starts), manifest)
        self._answered = (self._version, heard and bytes(heard), about), head
        return head

    def _news(
        self, message: bytes | None, handles: list[Registration], access: int
    ) -> tuple[bytes, ...]:
        heard = Heard() if message is None else Heard.decode(message)
        offered = {handle._key: handle for handle in handles if handle in self._open}
        held = heard.keys
        if heard.owner == self._identity:
            self._holds.hear(heard)
        else:
            held = frozenset()
        for key, handle in offered.items() if access & REMOTE_WRITE else ():
            if handle._remote & REMOTE_WRITE:
                self._holds.offer(handle, key, heard.peer)
        # Sort by key, to match the order in which NIXL stores the registrations.
        lacking = [offered[key] for key in sorted(offered) if key not in held]
        # Keys that share a piece of metadata are always loaded together, even those that have been
        # withdrawn since. Without serial numbers (see `numbered`), NIXL could choose such a key
        # in place of a newer one at the same address, so each key then gets its own metadata.
        groups = _by_type(lacking) if self._backends.numbered else zip(lacking)
        new = [self._metadata(group) for group in groups]
        self._connection = self._connection or self._backends.connection()
        news = News(
            self._identity,
            heard.owner,
            self._agent.name,
            self._connection,
            self._version,
            self._backends.dead_key_limit,
            self._live,
            offered.keys(),
            new,
        )
        return news.fields()

    def _metadata(self, group: Sequence[Registration]) -> Metadata:
        data = self._backends.metadata([handle._row for handle in group], group[0].mem_type)
        return Metadata([handle._key for handle in group], data)

    def _require_open(self, handles: Iterable[Any]) -> None:
        with contextlib.suppress(TypeError):  # another registrar's handles may have no hash
            if self._open.issuperset(handles):
                return
        raise ValueError("This batch has been released, or belongs to another registrar.")


def _by_type(handles: list[Registration]) -> list[list[Registration]]:
    mem_type = operator.attrgetter("mem_type")
    return [list(run) for _, run in itertools.groupby(sorted(handles, key=mem_type), mem_type)]


def require_valid(batch: Leases, name: str) -> None:
    if not isinstance(batch, Leases):
        raise TypeError(
            f"{name} must come from Registry.acquire_many or publish_many, not be a "
            f"{type(batch).__name__}"
        )
    if not batch.valid:
        if batch._released:
            raise ValueError("This batch has been released.")
        raise RegistrationError(
            "Some of this batch's memory has been freed, moved or released, so its keys are dead. "
            "Call refresh() on a publication, or acquire the buffers again."
        )


def _places(handles: list[Registration], run_starts: bytes) -> tuple[bytes, bytes, bytes]:
    """The first three fields of `Rows`."""
    types = {handle.mem_type for handle in handles} or {"DRAM"}
    if len(types) > 1:
        raise ValueError(
            "A NIXL transfer list is all host memory or all GPU memory, and this batch has both: "
            "acquire one batch for each."
        )
    devices = pack_numbers([handle._row[2] for handle in handles])
    return types.pop().encode(), run_starts, devices
