def calls(library: int, /) -> object | str | None:
    """A capsule of the HIP functions that gpu_work.c calls. None if the dlopen handle is 0.

    If HIP lacks one of the functions, returns its name instead.
    """
