"""The registrar contract, for GpuHost on HIP: an AMD GPU where there is one, else the stand-in."""

import pytest

from memtype._vendors.hip.api import call
from registry.registrars import GpuHost
from tests.helpers import PAGE
from tests.registrars.contract import Contract
from tests.standins import hip as standin
from tests.vendors.hip.helpers import allocated, copy, read


def is_pinned(address):
    return call("hipPointerGetAttributes", address).type.name == "hipMemoryTypeHost"


class HipWire:
    def __init__(self):
        self.registrar = GpuHost("hip")

    def send(self, lease):
        assert is_pinned(lease.address) and is_pinned(lease.address + lease.nbytes - 1)
        with allocated("hipMalloc", lease.nbytes) as on_gpu:
            copy(on_gpu, lease.address, lease.nbytes)
            return read(on_gpu, lease.nbytes)

    def holds(self, address, nbytes):
        return any(map(is_pinned, range(address, address + nbytes, PAGE)))


@pytest.fixture
def wire():
    pytest.importorskip("rocm.bindings.hip")
    standing_in = standin.install()
    yield HipWire()
    assert not (standing_in and standin.take_violation())


@pytest.mark.usefixtures("alone")
class TestContract(Contract):
    pass
