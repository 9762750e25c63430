"""Facts about the memory that memtype has mapped, which ROCm has no query for."""

from typing import Any, NamedTuple


class Chunk(NamedTuple):
    handle: Any
    nbytes: int


chunks: dict[int, Chunk] = {}
"""By address: the chunks of heaps, and those received from other processes."""

external_devices: dict[int, int] = {}
"""By address: the device that each dma-buf was imported on."""
