from typing import final

@final
class MemoryRegion:
    """A region's keys. A work request refers to a lease's bytes by `lease.address`, unchanged."""

    @property
    def lkey(self) -> int: ...
    @property
    def rkey(self) -> int: ...
    @property
    def address(self) -> int: ...
    @property
    def mr(self) -> int:
        """The address of the `struct ibv_mr`, or 0 once it is deregistered."""

    def close(self) -> None:
        """Deregisters the region, unless it is already deregistered."""

@final
class Domain:
    """A protection domain, and the regions that we have registered with it."""

    def __new__(
        cls, owner: object, pd: int, reg_mr_iova2: int, reg_dmabuf_mr: int, dereg_mr: int, /
    ) -> Domain:
        """Holds `owner`. The other arguments are addresses, and `reg_dmabuf_mr` may be 0."""

    def register(
        self, address: int, nbytes: int, flags: int, fd: int, offset: int, inherit: bool, /
    ) -> MemoryRegion:
        """Registers memory, or a part of a dma-buf if `fd` is not -1. Raises OSError.

        With `inherit`, clears the MADV_DONTFORK that libibverbs sets.
        """

    def close(self) -> None:
        """Deregisters every region, and refuses new ones."""
