"""Allocates memory that needs no driver query to detect, and that processes can share."""

from memtype.heap._buffer import Buffer
from memtype.heap._errors import HeapError, ShareError
from memtype.heap._heap import Heap
from memtype.heap._lifetime.holds import Hold
from memtype.heap._plain import alloc, free
from memtype.heap._sharing.receive import import_external, receive
from memtype.heap._sharing.send import send
from memtype.heap._stats import HeapStats
from memtype.heap._symmetric.heap import SymmetricHeap

__all__ = [
    "Buffer",
    "Heap",
    "HeapError",
    "HeapStats",
    "Hold",
    "ShareError",
    "SymmetricHeap",
    "alloc",
    "free",
    "import_external",
    "receive",
    "send",
]
