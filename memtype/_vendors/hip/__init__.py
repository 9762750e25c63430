"""Calls into AMD's ROCm. Importing this package loads nothing.

None of this has run on AMD hardware. To test it on an AMD GPU, with ROCm 7.1 or later:

    pip install -e '.[test,hip]'
    python -m pytest tests/drivers tests/heap tests/registrars -k hip

What each ROCm release can do:

- From 5: detection, `alloc` and `GpuHost`.
- From 5.6: sharing hipMalloc memory, and its dma-buf. Both also work for hipMallocAsync memory, but
  only before ROCm 7.
- From 6.2: `Heap("hip")`, sharing it, and a chunk's dma-buf. Receiving is refused on 7.0.
- From 7.0: a dma-buf of another library's mapped chunks. From 7.1: sending such chunks.
- From 7.2, memtype exports no dma-buf of hipMalloc memory on the MI350 series, because that export
  is reported to crash ROCm. `Verbs` then needs peer memory, and `send` needs a heap's buffer.

Types and origins are those of the matching CUDA calls, except for these:

- hipMallocAsync memory is PLAIN before ROCm 7, VMM on 7.0, and POOL after that.
- hipIpcOpenMemHandle memory is IPC, and an imported dma-buf is EXTERNAL. HIP reports device 0 for
  every imported dma-buf, so `device` comes from memtype's own import or from HSA, the layer under
  HIP.
- HSA's own memory, as from OpenMP offload, has no origin and no allocation id. A registry caches it
  only under `keep`.

Other differences from CUDA:

- Before 7.15 a heap grows by whole chunks. From 7.2 until 7.15, unmapped chunks are reported to
  keep their VRAM, so `trim()` returns 0. ROCm 6.4.0 is reported never to free a chunk's VRAM; 6.4.2
  does free it.
- A heap takes no `numa_node`.
- No dma-buf spans two chunks. For `Verbs`, use `exclusive=True` and a large enough `chunk_size`.
- A dma-buf covers the whole block that ROCm cut the allocation from.
- A failed hipHostRegister gives no cause. On writable memory, a registry ends idle pins and
  retries.
"""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from memtype._vendors import protocols
    from memtype._vendors.hip import pinning

    _checked: protocols.Pinning = pinning


def has_build_of(package: str) -> bool:
    """Whether the loaded torch or CuPy was built for ROCm. Those builds call themselves CUDA."""
    if (module := sys.modules.get(package)) is None:
        return False
    if package == "torch":
        return bool(module.version.hip)
    return package == "cupy" and bool(module.cuda.runtime.is_hip)
