"""A stand-in libcuda.so.1 for machines with no NVIDIA GPU, loaded through the real cuda-python.

It has two devices and behaves as driver 580 was seen to on an H100 and an H200. It runs no
kernels, and a host registration does not hold on to the pages that it was made on. Every C file
in this folder is part of it, and `API(...)` in standin.h adds a driver function.
"""

import contextlib
import ctypes
import fcntl
import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
SONAME = "libcuda.so.1"


def build(name, sources, *flags):
    """Compiles a library once for each version of its sources, into a folder of its own."""
    inputs = b"".join(path.read_bytes() for path in [*sources, *sorted(HERE.glob("*.h"))])
    digest = hashlib.sha256(inputs + repr(flags).encode()).hexdigest()[:16]
    folder = Path(tempfile.gettempdir(), f"memtype-standin-{os.getuid()}-{digest}")
    folder.mkdir(exist_ok=True)
    target = folder / name
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            command = [os.environ.get("CC", "cc"), "-std=c11", "-D_GNU_SOURCE", "-Wall", "-Wextra"]
            command += ["-shared", "-fPIC", "-pthread", "-fvisibility=hidden", "-Wl,-Bsymbolic"]
            command += [f"-Wl,-soname,{name}", "-o", folder / "partial", *sources, *flags]
            subprocess.run(command, check=True)
            (folder / "partial").rename(target)
    return target


@functools.cache
def path():
    return build(SONAME, sorted(HERE.glob("*.c")))


@functools.cache
def library():
    return ctypes.CDLL(str(path()))


def has_real_gpu():
    return any(map(os.path.exists, ["/dev/nvidiactl", "/dev/dxg"]))


@functools.cache
def install():
    """Unless there is a real GPU, makes this process and its children use the stand-in."""
    if has_real_gpu():
        return False
    library()  # from now on, dlopen finds it by its soname
    folder, search = str(path().parent), os.environ.get("LD_LIBRARY_PATH", "")
    if folder not in search.split(":"):
        os.environ["LD_LIBRARY_PATH"] = f"{folder}:{search}".rstrip(":")
    return True


def calls(name):
    """How often a driver function has been called in this process."""
    count = library().standin_calls(name.encode())
    assert count >= 0, f"the stand-in has no {name}"
    return count


@contextlib.contextmanager
def failing(name, code, times=1 << 30, after=0):
    """Lets `after` calls of a driver function through, then fails `times` calls with `code`."""
    missing = library().standin_fail(name.encode(), code, times, after)
    assert not missing, f"the stand-in has no {name}"
    try:
        yield
    finally:
        library().standin_fail(name.encode(), 0, 0, 0)


def hold(stream):
    """Puts unfinished work on a stream. Returns the function that finishes it."""
    library().standin_hold.restype = ctypes.c_uint64
    gate = library().standin_hold(ctypes.c_uint64(int(stream)))
    assert gate, "no such stream, or 64 are held already"
    return functools.cache(lambda: library().standin_open(ctypes.c_uint64(gate)))


@contextlib.contextmanager
def device_attribute(attribute, value):
    """Changes a CUdevice_attribute of both devices for a while."""
    old = library().standin_set_attribute(int(attribute), value)
    try:
        yield
    finally:
        library().standin_set_attribute(int(attribute), old)


@contextlib.contextmanager
def after_last_ioctl(function):
    """Calls `function` in cuMemUnmap and cuMemHostRegister, before the driver's answer changes."""
    callback = ctypes.CFUNCTYPE(None)(function)
    library().standin_after_last_ioctl(callback)
    try:
        yield
    finally:
        library().standin_after_last_ioctl(None)


@contextlib.contextmanager
def linked():
    """Gives the two devices peer access to each other for a while."""
    library().standin_link_devices(1)
    try:
        yield
    finally:
        library().standin_link_devices(0)


def place_next(address):
    """The next allocation or reservation lands at this address, if nothing is mapped there."""
    library().standin_place_next(ctypes.c_uint64(address))


def live():
    """How many driver objects exist, for finding leaks."""
    names = ("regions", "handles", "reservations", "events")
    return {name: getattr(library(), f"standin_{name}")() for name in names}
