"""Finds the `struct ibv_pd` behind what the user passed, and the libibverbs that made it."""

import ctypes
import gc
import os
import sys
import weakref
from typing import Any

from memtype import UnavailableError, support
from registry.registrars._ibverbs import Domain
from registry.registrars._shared import libc

WORD = ctypes.sizeof(ctypes.c_void_p)
POLL_CQ = 12 * WORD  # the offset of ops.poll_cq in struct ibv_context, which is part of the ABI


def open_domain(pd: Any) -> tuple[Domain, ctypes.CDLL]:
    """`pd` is a pyverbs PD, or the address of a `struct ibv_pd` as an int or a `c_void_p`."""
    pyverbs = sys.modules.get("pyverbs.pd")
    dependents: list[weakref.WeakSet[Any]] = []
    if pyverbs and isinstance(pd, pyverbs.PD):
        address, dependents = _inside_pyverbs(pd, pyverbs.PD)
    elif isinstance(pd, ctypes.c_void_p):
        address = pd.value or 0
    elif isinstance(pd, int) and not isinstance(pd, bool):
        address = pd
    else:
        raise TypeError(
            "pd must be a pyverbs.pd.PD, or the address of a struct ibv_pd as an int or a "
            f"ctypes.c_void_p; not {type(pd).__name__}"
        )
    library = _library_of(address)
    names = ("ibv_reg_mr_iova2", "ibv_reg_dmabuf_mr", "ibv_dereg_mr")
    functions = (ctypes.cast(getattr(library, name, 0), ctypes.c_void_p) for name in names)
    domain = Domain(pd, address, *(function.value or 0 for function in functions))
    for members in dependents:
        members.add(domain)
    return domain, library


def _inside_pyverbs(pd: Any, kind: Any) -> tuple[int, list[weakref.WeakSet[Any]]]:
    """A pyverbs PD's C pointer, and the sets of objects that `PD.close` closes first.

    pyverbs exposes neither safely: older releases' `PD.pd` treats the pointer as a Python object.
    So the pointer is read from memory, as the first field that PD adds to its base class.
    """
    address = _word(id(pd) + kind.__base__.__basicsize__)
    if not address:
        raise ValueError("The protection domain has been closed.")
    dependents = [part for part in gc.get_referents(pd) if isinstance(part, weakref.WeakSet)]
    handle = _word(address + WORD) & 0xFFFFFFFF  # `handle` follows `context` in struct ibv_pd
    if not dependents or handle != getattr(pd, "handle", handle):
        raise UnavailableError(
            "This pyverbs lays out its PD in a new way. Pass the address of the struct ibv_pd."
        )
    return address, dependents


def _library_of(pd: int) -> ctypes.CDLL:
    """Returns the device's provider library, such as libmlx5. A symbol lookup in that library also
    searches its dependencies, and so finds the copy of libibverbs that made `pd`.

    Wheels bundle copies of libibverbs, and the private structures differ between releases. So the
    system's libibverbs.so.1 may not be the copy that made `pd`.
    """
    context = _word(pd)
    place = (ctypes.c_char_p * 4)()  # a Dl_info, which begins with the file's name
    if not context or not libc.dladdr(ctypes.c_void_p(_word(context + POLL_CQ)), place):
        raise ValueError(f"{pd:#x} is not the address of a struct ibv_pd.")
    path = os.fsdecode(place[0] or b"")
    try:
        library = ctypes.CDLL(path, os.RTLD_NOLOAD)
        library.ibv_reg_mr_iova2  # noqa: B018
    except (OSError, AttributeError):
        raise UnavailableError(
            f"The protection domain comes from {path}, which does not use a shared libibverbs of "
            "rdma-core 28 or later."
        ) from None
    return library


def _word(address: int) -> int:
    """The word at an address, or 0 if none can be read there."""
    if 0 < address < 1 << 63 and address % WORD == 0:
        for part in support.mappings(address, WORD):
            if part.readable:
                return ctypes.c_size_t.from_address(address).value
    return 0
