"""Host events from the kernel: munmap, MAP_FIXED, mremap, brk and madvise.

It needs userfaultfd's write-protect mode, which arm64 lacks in Linux 6.1, and takes one thread and
eight descriptors. A whole mapping is watched, from when its first guard or region is made until the
last one is released. If the user names this source and the hooks are not running, `detect` starts
watches too, so that subscribers hear of those frees. Such watches last until the cache is closed,
and make reading shared memory take more page faults.

- A hit tests for unmaps in progress with UFFDIO_WRITEPROTECT, which fails while an unmap is under
  way. The hit waits at most about a millisecond for the unmaps, and then registers without caching.
  With more than eight watched mappings, some share a descriptor, so frees in one mapping can delay
  hits on another.
- A watch and its guards end once new mappings placed over the watched range have added about 512 to
  the process's mappings. No new watch starts while the process has more than half of
  vm.max_map_count mappings.
- The kernel reports an madvise before it frees the pages, and does not report when it has finished.
  So for a second after an madvise, no cached region is widened over those pages.
- If the program closes our descriptors, the source's guards end and the source restarts.
"""

import errno
import os
from pathlib import Path

from memtype import _core
from memtype._errors import UnavailableError
from memtype._locks import RLock
from memtype._types import MemInfo
from memtype.sources import Events

__all__: list[str] = []

_LOSS = "Host memory that the libc hooks do not watch is then cached only under Registry.keep."
_HMM_DISABLED = Path("/sys/module/nvidia_uvm/parameters/uvm_disable_hmm")
_NVIDIA_VERSION = Path("/proc/driver/nvidia/version")

_covering: set["Userfaultfd"] = set()
"""The running sources that `detect` has asked to watch a mapping.

They share those watches, which all end when the last source in this set stops.
"""
_lock = RLock()


def _unavailable(error: OSError) -> UnavailableError:
    if error.errno in (errno.EPERM, errno.EACCES, errno.ENOSYS):
        way_out = "Allow the system call (Docker's default seccomp profile blocks it)."
    elif error.errno in (errno.EMFILE, errno.ENFILE):
        way_out = "It needs eight descriptors: raise ulimit -n."
    else:
        way_out = "It needs a kernel with userfaultfd's write-protect mode."
    return UnavailableError(f"userfaultfd is refused ({error.strerror}). {_LOSS} {way_out}")


def _start_reader() -> None:
    try:
        _core.userfaultfd_start()
    except OSError as error:
        raise _unavailable(error) from None


class Userfaultfd:
    name = "userfaultfd"
    driver = "host"
    note = "the kernel reports unmaps to a thread of ours; a hit makes one system call"

    def __init__(self) -> None:
        self.refusal = ""
        """Why the last mapping was not covered."""

    def start(self, events: Events) -> None:
        _start_reader()
        events.listen(_core.USERFAULTFD)

    def stop(self) -> None:
        """Leaves the thread that reads events running.

        Other caches share that thread, and an unmap of a watched mapping blocks until its event is
        read.
        """
        with _lock:
            _covering.discard(self)
            if not _covering:
                _core.userfaultfd_uncover()

    def settled(self) -> bool:
        """Restarts the source if the program has closed our descriptors, which ends all watches."""
        if not _core.userfaultfd_running():
            _start_reader()
        return True

    def covers(self, address: int, info: MemInfo) -> bool:
        with _lock:
            _covering.add(self)
        refusal = _core.userfaultfd_cover(address)
        self.refusal = refusal or self.refusal
        return refusal is None


def automatic() -> str | None:
    """Why the source must not start unless it is named, or None if it may.

    HMM (heterogeneous memory management) lets a GPU kernel use any host memory. NVIDIA's open
    kernel module supports HMM, but not on a mapping that a userfaultfd watches.
    """
    try:
        has_hmm = _HMM_DISABLED.read_text().strip() == "N" and "Open" in _NVIDIA_VERSION.read_text()
    except OSError:
        return None
    if not has_hmm:
        return None
    return (
        "NVIDIA's driver has HMM on, and a GPU kernel that uses malloc'd memory faults if "
        "userfaultfd watches it. If yours use none, set MEMTYPE_SOURCES=auto,userfaultfd."
    )


def load() -> Userfaultfd:
    major, minor = (int(part) for part in os.uname().release.replace("-", ".").split(".")[:2])
    # Older kernels track unmaps in progress with one flag, not a count. The first unmap to finish
    # clears the flag, so a hit could overlook another that is still under way.
    if (major, minor) < (5, 15):
        raise UnavailableError(f"the userfaultfd source needs Linux 5.15 or later. {_LOSS}")
    try:
        _core.userfaultfd_probe()
    except OSError as error:
        raise _unavailable(error) from None
    return Userfaultfd()


def _in_child() -> None:
    global _lock
    _lock = RLock()
    _covering.clear()


os.register_at_fork(after_in_child=_in_child)
