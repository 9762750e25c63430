"""Ready-made registrars. Each imports its optional package only when you instantiate it."""

from registry.registrars._gpu_host import GpuHost
from registry.registrars._io_uring import IoUring
from registry.registrars._mlock import Mlock
from registry.registrars._mooncake import Mooncake
from registry.registrars._nixl.peer import NixlPeer
from registry.registrars._nixl.registrar import Nixl
from registry.registrars._verbs import Verbs

__all__ = ["GpuHost", "IoUring", "Mlock", "Mooncake", "Nixl", "NixlPeer", "Verbs"]
