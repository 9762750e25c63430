"""What is registered with an agent: the handles, their entries, and the keys for peers."""

import contextlib
import errno
import functools
import itertools
import threading
import time
from typing import Any

from memtype import Guard
from registry import RegistrationError
from registry.registrars._nixl.handles import Bundle, Member, Registration
from registry.registrars._nixl.ranges import Entry, Ranges
from registry.registrars._shared import size_text

GRACE_SECONDS = 0.05  # how long to wait for another thread to deregister a dead region


class Book:
    """Hold `lock` for every method but `on_gpu`, and for every other call to the agent."""

    def __init__(self, agent: Any, backends: list[str] | None) -> None:
        self._agent = agent
        self._options = {"backends": list(backends)} if backends else {}
        self._register_memory = self.method("register_memory")
        self._deregister_memory = self.method("deregister_memory")

        self.lock = threading.Lock()
        self._removed = threading.Condition(self.lock)
        self.host = Ranges("DRAM", 0)
        self._gpus: dict[int, Ranges] = {}
        self._spare_devices = itertools.count()
        # For each handle: its key, or 0 if it has no remote access, and the entries that it holds.
        # The first entry is the one that the handle's `device` names.
        self._handles: dict[Registration, tuple[int, tuple[Entry, ...]]] = {}
        self._bundle: Bundle | None = None  # the latest, until it is closed or unbundled

        self.keys: dict[int, Entry | Bundle] = {}
        # For a bundle's key that was withdrawn: the keys that its members have in its place.
        self._heirs: dict[int, list[int]] = {}
        self.version = 0  # grows whenever `keys` changes
        self.closings = 0  # grows whenever a handle is closed

    def method(self, name: str) -> Any:
        """The agent's method of that name, for our backends."""
        method = getattr(self._agent, name)
        return functools.partial(method, **self._options) if self._options else method

    def on_gpu(self, device: int) -> Ranges:
        return self._gpus.get(device) or self._gpus.setdefault(device, Ranges("VRAM", device))

    def keys_of(self, handles: list[Registration]) -> tuple[set[int], set[Ranges]]:
        """The keys that open these handles and no others, with 0 for one that is not remote. Also
        the `Ranges` that they are in: one for each memory type and device.

        Raises KeyError for a handle that is not open.
        """
        bundle, others = self._bundle, self._take_bundle_or_unbundle(handles)
        keys, places = set(), set()
        if bundle and others is not None:
            keys, places = {bundle.key}, {bundle.ranges}
        for handle in handles if others is None else others:
            key, entries = self._handles[handle]
            keys.add(key)
            places.add(entries[0].ranges)
        return keys, places

    def heirs(self) -> dict[int, list[int]]:
        """For each withdrawn key of a bundle that is partly open, the keys to the open part."""
        if self._heirs:
            live = {old: [x for x in new if x in self.keys] for old, new in self._heirs.items()}
            self._heirs = {old: new for old, new in live.items() if new}
        return self._heirs

    # One range at a time

    def open(self, new: Entry, remote: int) -> Registration:
        near = self._overlapping(new)
        entries = self._hold_among(new, near) if near else (self._add(new),)
        entry, mem_type = entries[0], new.ranges.mem_type
        descriptors = entry.descriptors
        if len(entries) > 1:
            descriptors = self._agent.get_reg_descs(entry.rows + entries[1].rows, mem_type)
        handle = Registration(mem_type, entry.ranges.device, descriptors)
        if remote:
            if not entry.remote_handles:
                self._give_key(entry)
            entry.remote_handles += 1
        self._handles[handle] = entry.key if remote else 0, entries
        return handle

    def close(self, handle: Registration) -> None:
        entries: list[Entry] = []
        try:
            self._let_go(handle, entries)
            self._end_unused(*entries)
        except BaseException as error:
            if not _is_from_nixl(error):  # perhaps a signal handler's, so finish the work
                with contextlib.suppress(Exception):
                    if not entries:
                        self._let_go(handle, entries)
                    self._end_unused(*entries)
            raise

    def _let_go(self, handle: Registration, held: list[Entry]) -> None:
        """Forgets the handle, and puts its entries in `held`. Until then it can be repeated."""
        if isinstance(handle, Member) and handle.bundle is self._bundle:
            self._unbundle()
        if handle not in self._handles:
            raise ValueError("This handle is not registered.")
        self.closings += 1
        if isinstance(handle, Member) and handle.bundle.key in self.keys:
            self._heirs = self.heirs() | {handle.bundle.key: handle.bundle.member_keys}
            self._withdraw(handle.bundle.key)
        key, entries = self._handles[handle]
        first, last = entries[0], entries[-1]
        # These five lines make no call, so no signal handler can run between them.
        del self._handles[handle]
        first.remote_handles -= key != 0
        first.handles -= 1
        last.handles -= last is not first
        held += entries

    def _overlapping(self, new: Entry) -> list[Entry]:
        bundle = self._bundle
        if bundle and bundle.ranges is new.ranges and bundle.overlaps(new.start, new.end):
            self._unbundle()
        return new.ranges.overlapping(new.start, new.end)

    def _hold_among(self, new: Entry, near: list[Entry]) -> tuple[Entry, ...]:
        """The entries for a range that overlaps others."""
        while dead := next((old for old in near if _is_dead(old.guard)), None):
            # One deadline for all calls: the registry asks again after every eviction.
            dead.deadline = dead.deadline or time.monotonic() + GRACE_SECONDS
            if not self._removed.wait(dead.deadline - time.monotonic()):
                raise OSError(
                    errno.EAGAIN,
                    f"NIXL would serve {size_text(new.end - new.start)} at {new.start:#x} from a "
                    "registration whose memory was freed. Release the leases that are no longer "
                    "valid.",
                )
            near = self._overlapping(new)
        entry = next((old for old in near if old.start <= new.start and new.end <= old.end), None)
        if entry:
            entry.handles += 1
        else:
            new.bridge(near)
            entry = self._add(new)
        if new.ranges is not self.host or all(old.guard is not None for old in near):
            return (entry,)
        # An old registration has no guard, as in shared memory, so it may hold pages that the file
        # has lost. NIXL keeps devices apart and gives DRAM's device number no other meaning, so the
        # range is registered afresh under a number of its own. Descriptors that say 0 still work.
        spare = Ranges("DRAM", 1 + next(self._spare_devices) % (2**31 - 1))
        try:
            return self._add(Entry(spare, new.start, new.end, None)), entry
        except BaseException:
            entry.handles -= 1
            self._end_unused(entry)
            raise

    def _add(self, entry: Entry) -> Entry:
        mem_type = entry.ranges.mem_type
        try:
            entry.descriptors = self._register_memory(entry.rows, mem_type)
        except MemoryError:
            raise
        except Exception as error:
            raise RegistrationError(
                f"NIXL refused {size_text(entry.end - entry.start)} of {mem_type} at "
                f"{entry.start:#x} ({error!r}). Check that a backend of the agent takes "
                f"{mem_type}, and see NIXL's log."
            ) from error
        entry.ranges.add(entry)
        return entry

    def _end_unused(self, *entries: Entry) -> None:
        """Withdraws the keys and ends the entries that no handle needs. It can be repeated."""
        for entry in entries:
            if not entry.remote_handles:
                self._withdraw(entry.key)
            if not entry.handles and not entry.ended:
                entry.ranges.remove(entry)
                if entry.deadline:
                    self._removed.notify_all()
                self._deregister_memory(entry.descriptors)
                entry.ended = True

    def _give_key(self, entry: Entry | Bundle) -> None:
        entry.key = self.version = self.version + 1
        self.keys[entry.key] = entry

    def _withdraw(self, key: int) -> None:
        if key in self.keys:
            self.version += 1
            del self.keys[key]

    # Bundles

    def open_bundle(self, new: Bundle) -> list[Registration] | None:
        """None, with nothing registered, if it overlaps what is there or NIXL refuses it."""
        self._unbundle()
        if new.overlaps_an_entry():
            return None
        new.descriptors = self._agent.get_reg_descs(new.table, new.ranges.mem_type)
        try:
            self._register_memory(new.descriptors, new.ranges.mem_type)
            self._give_key(new)
            self._bundle = new
        except BaseException as error:
            if _is_from_nixl(error):  # it has undone the part that it did
                return None
            self._end_in_doubt(new)
            raise
        return new.members

    def close_many(self, handles: list[Registration]) -> None:
        """Closes those that are open, even if some raise."""
        bundle, others = self._bundle, self._take_bundle_or_unbundle(handles)
        try:
            if bundle and others is not None:
                self._close_bundle(bundle)
        finally:
            if rest := handles if others is None else others:
                with contextlib.ExitStack() as calls:
                    for handle in filter(self._handles.__contains__, rest):
                        calls.callback(self.close, handle)

    def _close_bundle(self, bundle: Bundle) -> None:
        try:
            self._forget(bundle)
            self._deregister_memory(bundle.descriptors)
        except BaseException as error:
            if not _is_from_nixl(error):
                self._end_in_doubt(bundle)
            raise

    def _end_in_doubt(self, bundle: Bundle) -> None:
        """For when a signal handler has raised, before or after a call reached the agent."""
        self._forget(bundle)
        with contextlib.suppress(Exception):
            self._deregister_memory(bundle.descriptors)

    def _forget(self, bundle: Bundle) -> None:
        self._bundle = None
        self.closings += 1
        self._withdraw(bundle.key)
        bundle.dissolve()

    def _unbundle(self) -> None:
        """Gives each member of the bundle an entry and a key. The bundle's own key lasts until the
        first of them ends. If this is interrupted, the next call finishes it."""
        if not (bundle := self._bundle):
            return
        bundle.is_whole = False
        for index, member in enumerate(bundle.members):
            if member not in self._handles:
                entry = bundle.entry_of(index)
                if not entry.remote_handles:
                    self._give_key(entry)
                    entry.remote_handles = 1
                self._handles[member] = entry.key, (entry,)
        bundle.member_keys = [self._handles[member][0] for member in bundle.members]
        self._bundle = None
        bundle.dissolve()

    def _take_bundle_or_unbundle(self, handles: list[Registration]) -> set[Registration] | None:
        """The other handles, if these include all of the bundle. Otherwise None, and the
        bundle is unbundled if they include some of it.

        The bundle may keep `handles`, so the caller must not change that list afterwards.
        """
        if self._bundle and not self._bundle.is_whole:
            self._unbundle()
        if self._bundle:
            if handles == self._bundle.as_offered:  # a batch's update, then its release
                return set()
            others = set(handles)
            count = len(others)
            others.difference_update(self._bundle.members)
            if count - len(others) == len(self._bundle.members):
                self._bundle.as_offered = None if others else handles
                return others
            if count != len(others):
                self._unbundle()
        return None


def _is_from_nixl(error: BaseException) -> bool:
    return type(error).__module__.startswith("nixl")


def _is_dead(guard: Guard | None) -> bool:
    return guard is not None and not guard.valid
