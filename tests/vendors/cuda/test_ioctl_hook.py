"""The hook in a library's import slot, and which frees are known to pass through it."""

import mmap
from pathlib import Path

import pytest

from memtype import Cache, Origin, UnavailableError
from memtype._vendors.cuda import _ioctl, ioctl
from tests.drivers.rigs import cuda as rig
from tests.drivers.rigs.cuda import CHUNK
from tests.helpers import run_python
from tests.standins import cuda as standin

pytest.importorskip("cuda.bindings")

LAZY = "-Wl,-z,lazy"


def run(scenario, *args, flags=(LAZY,)):
    source = Path(__file__).with_name("importer.c")
    path = standin.build("libimporter.so", [source], "-fvisibility=default", *flags)
    run_python(f"from tests.vendors.cuda.hook_scenarios import *\n{scenario}('{path}', *{args!r})")


@pytest.mark.parametrize(
    ("flags", "writable", "called_before"),
    [
        pytest.param([LAZY], True, False, id="unbound"),
        pytest.param([LAZY], True, True, id="bound"),
        pytest.param(["-Wl,-z,now,-z,relro"], False, False, id="relro"),
        pytest.param(["-fno-plt", "-Wl,-z,now,-z,relro"], False, False, id="no_plt"),
    ],
)
def test_calls_are_counted_and_unharmed(flags, writable, called_before):
    run("calls_are_counted_and_unharmed", writable, called_before, flags=flags)


@pytest.mark.parametrize(
    "scenario",
    [
        "an_earlier_hook_is_still_called",
        "the_probe_waits_for_the_driver_to_start",
        "a_probe_that_is_not_counted_is_final",
        "losing_the_slot_voids_the_count_until_it_is_given_back",
        "a_forked_child_forgets_calls_in_the_kernel",
    ],
)
def test_scenario(scenario):
    run(scenario)


def test_loading_starts_nothing():
    run_python("""
    from memtype._vendors.cuda import api, ioctl
    source = ioctl.load()
    assert "once CUDA has started" in source.note and not api.started()
    api.start()
    assert "calls are counted" in source.note
    assert not api.call("cuDevicePrimaryCtxGetState", api.call("cuDeviceGet", 0))[1]
    """)


def test_a_library_without_the_slot_is_refused(monkeypatch):
    monkeypatch.setattr(ioctl.api, "LIBRARY", "libm.so.6")
    with pytest.raises(UnavailableError, match="does not import ioctl"):
        ioctl._install()


@pytest.fixture
def counts_free(session):
    with Cache(drivers=["cuda"], sources=[]) as cache:
        yield lambda address, **changes: ioctl.load().counts_free(
            address, cache.detect(address, 1).replace(**changes)
        )


@pytest.mark.parametrize("nbytes", [1000, CHUNK - mmap.PAGESIZE, CHUNK])
@pytest.mark.parametrize("kind", rig.KINDS)
def test_a_free_is_relied_on_only_if_it_enters_the_kernel(session, counts_free, kind, nbytes):
    neighbour, buffer = session.allocate(kind, 1000), session.allocate(kind, nbytes)
    relied_on = counts_free(buffer.address)
    before = _ioctl.calls()
    buffer.free()
    entered = _ioctl.calls() != before
    neighbour.free()
    always = kind in ("managed", "registered") or kind.startswith("vmm")
    large = kind in ("plain", "pitched", "pinned") and buffer.nbytes >= CHUNK
    assert relied_on == (always or large)
    assert entered or not relied_on


def test_a_chunk_is_relied_on_once_it_has_access(session, counts_free):
    address = session.map(rig.create()).address
    assert not counts_free(address)
    rig.grant(address, rig.ON_DEVICE)
    assert counts_free(address)


@pytest.mark.parametrize("nbytes", [1000, CHUNK - 512])
def test_a_small_pinned_block_that_is_taken_for_registered_stays_checked(
    session, counts_free, nbytes
):
    buffer = session.allocate("pinned", nbytes)
    assert not counts_free(buffer.address, origin=Origin.REGISTERED)
    buffer.free()
