"""What memtype records about the memory that it maps, because ROCm cannot be asked for it."""

from typing import Any, NamedTuple


class Chunk(NamedTuple):
    handle: Any
    nbytes: int


chunks: dict[int, Chunk] = {}
"""By address: the chunks of heaps, and those received from other processes."""

external_devices: dict[int, int] = {}
"""By address: the device that each dma-buf was imported on."""
