"""What tests of real back ends ask of the machine."""

import os

import pytest

from tests.standins.cuda import has_real_gpu

# Keeps UCX off every real network.
LOOPBACK = {"UCX_TLS": "self,sm,tcp", "UCX_NET_DEVICES": "lo", "UCX_MODULES": "cma"}
if has_real_gpu():  # beside a GPU, NIXL refuses to start without a CUDA transport
    LOOPBACK |= {"UCX_TLS": "self,sm,tcp,cuda_copy,cuda_ipc", "UCX_MODULES": "cma,cuda"}

# Lets Open MPI run as root, with more ranks than cores, and keeps it on this host.
OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
}


def lacking(reason):
    """Skips the test, or fails it if MEMTYPE_TEST_REQUIRE_ALL=1."""
    if os.environ.get("MEMTYPE_TEST_REQUIRE_ALL") == "1":
        pytest.fail(f"{reason}, and MEMTYPE_TEST_REQUIRE_ALL=1")
    pytest.skip(reason)
