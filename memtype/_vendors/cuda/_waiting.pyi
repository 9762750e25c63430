def calls() -> object | str | None:
    """A capsule of the driver functions that gpu_work.c calls. None until CUDA has started.

    If the driver lacks one of the functions, returns its name instead.
    """
