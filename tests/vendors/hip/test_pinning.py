import ctypes
import mmap
import os

import numpy as np
import pytest

from memtype import Capability, MemType, extent
from memtype._vendors.hip import pinning
from memtype._vendors.hip.api import HipError, call
from memtype.heap import Heap
from registry import RegistrationError, Registry
from registry.registrars import GpuHost
from tests.standins import hip as standin
from tests.vendors.hip.helpers import MIB, allocated, foreign_chunk, write

PAGE = mmap.PAGESIZE


def test_gpu_host_pins_overlapping_arrays_and_unpins_them(release, cache, alone):
    array = np.zeros(MIB, np.uint8)
    registry = Registry(GpuHost("hip"), cache=cache)
    with registry, registry.acquire(array[:5000]), registry.acquire(array[3000:9000]):
        info = cache.detect(array[:9000])
        assert (info.type, info.backend) == (MemType.PINNED, "hip")
        assert cache.detect(array[9000:]).type is MemType.HOST
    assert cache.detect(array[:9000]).type is MemType.HOST


@pytest.mark.parametrize(
    "theirs", [(0, 8 * PAGE), (0, 10), (2 * PAGE, 4 * PAGE), (8 * PAGE - 9, 9)]
)
def test_a_foreign_pin_is_never_undone(cache, theirs):
    array = np.zeros(8 * PAGE, np.uint8)
    start = extent(array)[0] + theirs[0]
    call("hipHostRegister", start, theirs[1], 0)
    with Registry(GpuHost("hip"), cache=cache) as registry:
        registry.acquire(array).release()
    assert cache.detect(start, theirs[1]).type is MemType.PINNED
    call("hipHostUnregister", start)


def test_unpinning_what_is_not_a_pin_frees_nothing(cache):
    with allocated("hipHostMalloc", PAGE, 0) as address:
        assert not pinning.pin(address, PAGE, 0)
        pinning.unpin(address, 0)
        assert cache.detect(address, PAGE).type is MemType.PINNED


def test_a_refused_pin_says_why(cache):
    with (
        Registry(GpuHost("hip"), cache=cache) as registry,
        standin.failing("hipHostRegister", 999),
        pytest.raises(RegistrationError, match="hipHostRegister failed with hipErrorUnknown"),
    ):
        registry.acquire(np.zeros(100))


def test_idle_pins_make_way_though_hip_calls_a_full_host_an_invalid_value(cache):
    arrays = [np.zeros(MIB, np.uint8) for _ in range(2)]
    with standin.pin_limit(MIB + PAGE), Registry(GpuHost("hip"), cache=cache) as registry:
        registry.keep(arrays[0])  # with no source, only a kept buffer stays pinned
        registry.acquire(arrays[0]).release()
        assert cache.detect(arrays[0]).type is MemType.PINNED
        with registry.acquire(arrays[1]):
            assert [cache.detect(array).type for array in arrays] == [MemType.HOST, MemType.PINNED]


def test_a_full_host_is_a_memory_error(hip):
    array = np.zeros(MIB, np.uint8)
    with standin.pin_limit(PAGE), pytest.raises(MemoryError, match="too much host memory"):
        pinning.pin(*extent(array), 0)


def test_a_range_that_is_not_mapped_is_not_taken_for_a_full_host(hip):
    with pytest.raises(HipError, match="not all mapped and writable"):
        pinning.pin(PAGE, PAGE, 0)


def exported_bytes(address, nbytes):
    exported = pinning.export_dma_buf(address, nbytes, 0)
    if exported is None:
        return None
    try:
        return os.pread(exported[0], 5, exported[1])
    finally:
        os.close(exported[0])


def test_a_dma_buf_comes_with_the_offset_of_the_range(release):
    with allocated("hipMalloc", PAGE + 100) as address:
        write(address + PAGE, b"hello")
        assert exported_bytes(address + PAGE, PAGE) == b"hello"
        assert exported_bytes(address, 3 * PAGE) is None
    with allocated("hipMallocManaged", PAGE, 1) as address:
        assert exported_bytes(address, PAGE) is None


@pytest.mark.parametrize("release", standin.RELEASES[1:], indirect=True, ids=str)
def test_exporting_a_heap_chunk_leaks_nothing(release, cache):
    before = standin.live()
    with Heap("hip", cache=cache) as heap:
        buffer = heap.alloc(4 * PAGE)
        assert Capability.DMA_BUF in cache.detect(buffer).capabilities
        write(buffer.address + PAGE, b"hello")
        assert exported_bytes(buffer.address + PAGE, PAGE) == b"hello"
    assert standin.live() == before


@pytest.mark.parametrize("release", standin.RELEASES[1:], indirect=True, ids=str)
def test_exporting_someone_elses_chunk_leaks_nothing(release):
    before = standin.live()
    with foreign_chunk(2 * MIB) as address:
        write(address + PAGE, b"hello")
        assert exported_bytes(address + PAGE, PAGE) == (b"hello" if release >= (7, 0) else None)
    assert standin.live() == before


def test_pool_memory_is_exported_only_where_it_is_plain(release):
    with allocated("hipMallocAsync", MIB, 0) as address:
        write(address, b"hello")
        assert exported_bytes(address, MIB) == (b"hello" if release < (7, 0) else None)


def test_another_hsa_clients_import_is_not_exported(release, cache):
    address = standin.attach_through_hsa(MIB)
    info, exported = cache.detect(address, MIB), exported_bytes(address, MIB)
    assert not standin.library().hsa_amd_memory_pool_free(ctypes.c_void_p(address))
    assert (info.imported, info.capabilities, exported) == (True, Capability.RDMA, None)


def test_the_advice_for_a_nic_names_the_cause_and_no_other_vendor(cache):
    def advice(address, nbytes):
        return pinning.rdma_advice(address, nbytes, cache.detect(address, nbytes))

    with Heap("hip", chunk_size=2 * MIB, cache=cache) as heap:
        buffer = heap.alloc(4 * MIB)
        assert exported_bytes(buffer.address, 4 * MIB) is None
        assert "more than one chunk" in advice(buffer.address, 4 * MIB)
        assert "amdgpu-dkms" in advice(buffer.address, 2 * MIB)
    with allocated("hipMallocAsync", MIB, 0) as address:
        assert "pool memory" in advice(address, MIB)


def test_copies_are_made_synchronous(hip):
    flag = ctypes.c_bool()
    attribute = hip.hipPointer_attribute.HIP_POINTER_ATTRIBUTE_SYNC_MEMOPS
    with allocated("hipMalloc", 1000) as address:
        pinning.sync_memops(address, PAGE, 0)
        call("hipPointerGetAttribute", ctypes.addressof(flag), attribute, address)
    assert flag.value
