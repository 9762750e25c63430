"""Host events from hooks at the system-call sites of this process's libc and ld.so.

What each hooked call reports as freed:

- munmap, remap_file_pages and shmdt: their pages.
- mmap with MAP_FIXED, and shmat with SHM_REMAP: the pages that they replace.
- mremap: the tail of a shrink, all of a mapping that cannot grow in place, and a fixed target.
- brk: the pages above a lower break.
- madvise and process_madvise: their pages, unless the advice is known to leave pinned pages alone.
  For example, MADV_DONTNEED on a shared mapping reports nothing.
- mprotect and pkey_mprotect: nothing, but what was known about access is dropped.

A call on pages that no cache has depended on reports nothing. While a call is under way, an
`acquire` of its range waits a few milliseconds and then registers the range without caching it. A
hook preserves errno and the CPU's registers, and is safe in signal handlers and after vfork.
Backtraces pass through a hook, except when a signal interrupts the few instructions that jump into
the hook. All caches share the hooks, and a forked child inherits them. The hooks take two pages of
code, and 3 KiB for each 16 MiB guarded.

The source finds each site by its exact bytes, patches it, and tests itself through the process's
own functions and malloc. It refuses to run with:

- a libc other than glibc 2.28 or later, or a build with other bytes;
- AddressSanitizer and its relatives, or an allocator that unmaps with its own system call;
- valgrind, which goes on running the old code;
- PR_SET_MDWE and the like, which forbid changing code;
- no membarrier, without which other threads might run half a patch;
- libc's code left writable, since another library could then change it unnoticed;
- another copy of memtype in the process that has hooked libc first.

UCX, Open MPI and libfabric hook libc too, but make their calls through syscall(), which we hook.
UCX 1.13 makes brk's system call itself, so that site in libucm is patched too.

Three cases are safe but cost hits. Before Linux 5.12 a fork can move the parent off its pinned
pages, so a fork ends every host guard. shmat with SHM_REMAP at a multiple of 2 MiB reports whole
huge pages. After a signal handler has jumped out of a hooked call, that call's range is not cached
until the call's stack frame has been overwritten.
"""

import os
import time

from memtype import _core, _settings
from memtype._errors import UnavailableError
from memtype.sources import Events

__all__: list[str] = []

AUTOMATIC = os.uname().machine == "x86_64"
"""Whether the source starts by default. On aarch64 the hooks have run only under emulation."""

_START_SECONDS = 1.0
"""How long `start` waits for another library to finish patching libc. UCX 1.22 takes 0.4 s.

A fork in progress, or another thread's `start`, also holds up the patching. `start` waits twice as
long for those. If that wait runs out, `settled` installs the hooks later.
"""

_PATIENCE_SECONDS = 5.0
"""How long libc's code may stay writable before a running source gives up."""


class _Installer:
    """Installs the hooks. There is one installer, because the hooks belong to the process."""

    def __init__(self) -> None:
        self.refusal: str | None = None
        """Why the hooks were refused.

        A refusal is final: another try would take milliseconds and fail again.
        """
        self._writable_since: float | None = None

    def install(self, patience: float) -> bool:
        """Patches libc and tests the hooks, unless already done. False means: try again later."""
        if self.refusal:
            raise UnavailableError(self.refusal)
        try:
            done = _core.hooks_install()
        except RuntimeError as error:
            self.refusal = _cannot_hook(str(error))
            raise UnavailableError(self.refusal) from None
        except BlockingIOError as error:
            since = self._writable_since = self._writable_since or time.monotonic()
            if time.monotonic() - since >= patience:
                raise UnavailableError(_cannot_hook(str(error))) from None
            return False
        if done:
            self._writable_since = None
        return done


_installer = _Installer()


def _cannot_hook(why: str) -> str:
    return f"libc cannot be hooked: {why}. The userfaultfd source does not need these hooks."


class Libc:
    name = "libc"
    driver = "host"

    _events: Events

    @property
    def note(self) -> str:
        sites = _core.hooks_sites()
        state = f"{sites} are patched" if sites else "none is patched yet"
        return f"hooks at the memory system calls of libc ({state}); MEMTYPE_HOOKS=0 forbids them"

    def start(self, events: Events) -> None:
        deadline = time.monotonic() + 2 * _START_SECONDS
        while not _installer.install(_START_SECONDS) and time.monotonic() < deadline:
            time.sleep(0.001)
        self._events = events
        events.listen(_core.LIBC)

    def stop(self) -> None:
        """The hooks stay: other caches share them, and any thread may be inside one."""

    def settled(self) -> bool:
        """Repairs the hooks if another library has changed libc's code."""
        try:
            return _installer.install(_PATIENCE_SECONDS)
        except UnavailableError as error:
            self._events.failed(str(error))
            return False

    def covers(self, address: int, info: object) -> bool:
        """Always False. The cache's C code asks the hooks to watch pages, without this method."""
        return False


def automatic() -> str | None:
    """Why the source must not start unless it is named, or None if it may."""
    return None if AUTOMATIC else "On this architecture the libc source starts only when named."


def load() -> Libc:
    if not _settings.get("HOOKS"):
        raise UnavailableError("MEMTYPE_HOOKS=0 forbids hooks in libc: unset it to allow them")
    if _installer.refusal:
        raise UnavailableError(_installer.refusal)
    if objection := _core.hooks_objection():
        raise UnavailableError(_cannot_hook(objection))
    return Libc()
