STAMP: object
"""The stamp function for the cache to call: a capsule named "memtype.stamp"."""

def stamp(address: int, /) -> tuple[int, int]:
    """A HIP or HSA status, and the stamp, whose top bit is set if only HSA knows the memory."""

def started() -> tuple[int, int] | None:
    """The dlopen handles of HIP and HSA, or None until HSA starts. HIP's is 0 if HSA runs alone."""

def loaded() -> bool:
    """Whether ROCm's libraries are in this process, started or not."""
