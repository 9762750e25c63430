"""An agent's back ends, used as one: a range is registered with all of them or with none."""

import contextlib
import errno
from typing import Any

from memtype import MemInfo
from registry import RegistrationError
from registry.registrars._nixl.ucx import Ucx

Row = tuple[int, int, int, str]
"""NIXL's registration descriptor: address, nbytes, device, and a text that only storage uses."""

DEAD_KEY_LIMIT = 16_384
"""How many withdrawn keys a UCX peer keeps loaded, at about 300 bytes each.

The limit is high because NIXL can drop keys only by disconnecting, and UCX never closes the old
socket or queue pair.
"""


class BackendError(OSError):
    """Raised for any failure of a back end, because NIXL does not tell causes apart. The cause may
    be the memlock limit, so the errno is ENOMEM, which makes a registry evict and retry.
    """


class Backends:
    """An agent's back ends. The methods are not thread safe, but any thread may read attributes."""

    def __init__(self, agent: Any, names: list[str] | None) -> None:
        names = list(dict.fromkeys(names or agent.backends))
        if not names or not set(names) <= set(agent.backends):
            raise ValueError(
                f"backends must name some of the agent's, which are {list(agent.backends)}, "
                f"not {names}. Create them before making a Nixl."
            )
        self._agent, self._names = agent, names
        self._taking = {
            mem_type: [name for name in names if f"{mem_type}_SEG" in agent.backend_mems[name]]
            for mem_type in ("DRAM", "VRAM")
        }
        self._ucx = Ucx(agent) if "UCX" in names else None
        self.overlaps = names == ["UCX"]
        """Whether ranges may overlap. Back ends other than UCX find a registration by its start."""
        self.numbered = set(names) <= {"UCX", "LIBFABRIC"}
        """Whether the back ends leave the upper 32 bits of a device number free. If so, we put a
        serial number there, to tell apart registrations of the same address (see registrar.py).
        """
        self.dead_key_limit = DEAD_KEY_LIMIT if self.numbered else 0
        """How many withdrawn keys a peer may keep loaded. It is 0 unless `numbered`, because NIXL
        could then choose a withdrawn key in place of a new key for the same address.
        """
        # A peer drops withdrawn keys by reconnecting. With libfabric the owner refuses a second
        # connection, so the peer must keep them all.
        if self.numbered and "LIBFABRIC" in names:
            self.dead_key_limit = 1 << 63

    def check(self, ranges: list[tuple[int, int]], info: MemInfo) -> None:
        if self._ucx:
            self._ucx.check(ranges, info)

    def register(self, rows: list[Row], mem_type: str) -> None:
        """Registers the rows. After BackendError, no row is registered. After any other error, the
        caller must call `deregister`.
        """
        if not self._taking[mem_type]:
            raise RegistrationError(f"None of the back ends {self._names} takes {mem_type}.")
        listed, ucx, done = self._agent.get_reg_descs(rows, mem_type), self._ucx, []
        if ucx:
            ucx.uncache(rows)
        try:
            # Use one back end at a time. Given several, NIXL reports success if any one succeeds.
            for name in self._taking[mem_type]:
                if ucx and (name, mem_type) == ("UCX", "DRAM"):
                    ucx.register_host_memory(listed)
                else:
                    self._agent.register_memory(listed, mem_type, [name])
                done.append(name)
            if ucx:
                ucx.uncache_now(rows)
        except BaseException as error:
            if ucx:
                with contextlib.suppress(Exception):
                    ucx.uncache_now(rows)
            if not is_from_nixl(error):
                raise
            if done:
                self._agent.deregister_memory(listed, done)
            raise BackendError(
                errno.ENOMEM,
                f"NIXL's {name} back end refused the {mem_type} ({error}). NIXL's log has the "
                "cause, which may be the memlock limit (ulimit -l).",
            ) from error

    def deregister(self, rows: list[Row], mem_type: str) -> None:
        if names := self._taking[mem_type]:
            self._agent.deregister_memory(self._agent.get_reg_descs(rows, mem_type), names)

    def metadata(self, rows: list[Row], mem_type: str) -> bytes:
        """The bytes that a peer's agent loads to get access to these registered rows."""
        listed = self._agent.get_reg_descs(rows, mem_type)
        keys: bytes = self._agent.get_partial_agent_metadata(listed, False, self._taking[mem_type])
        return keys

    def connection(self) -> bytes:
        """NIXL's metadata with no key in it."""
        nothing = self._agent.get_reg_descs([(0, 0, 0, "")], "DRAM")
        nothing.clear()  # NIXL cannot make an empty list
        connection: bytes = self._agent.get_partial_agent_metadata(nothing, True, self._names)
        return connection


def is_from_nixl(error: BaseException) -> bool:
    """Whether NIXL raised the error, and not a signal handler (as with a TimeoutError)."""
    return type(error).__module__.startswith("nixl")
