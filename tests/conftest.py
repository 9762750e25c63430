import compileall
import gc
import os
import signal
import threading

import pytest
from hypothesis import HealthCheck, settings

from tests.helpers import FULL, ROOT
from tests.standins import cuda as standin

ON_STANDIN = standin.install()

# A job that a shell has put in the background starts with SIGINT ignored, and passes that on.
signal.signal(signal.SIGINT, signal.default_int_handler)

os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
os.environ.setdefault("PYTHONFAULTHANDLER", "1")  # a child that crashes says where
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin after each import
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# These start first, so that no worker is left with a long file when the others have finished.
LONGEST_FILES = [
    "tests/stress/test_c.py",
    "tests/registrars/test_verbs.py",
    "tests/heap/test_symmetric.py",
    "tests/sources/test_userfaultfd.py",
    "tests/sources/test_over_rdma.py",
    "tests/sources/test_guest.py",
]


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would sort the files by their number of tests
    if not hasattr(config, "workerinput"):
        # Where Python writes no bytecode, as in many containers, hundreds of children and the
        # emulated guests would each compile these sources again.
        for package in ("memtype", "registry", "tests"):
            compileall.compile_dir(ROOT / package, quiet=2)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        places = {ROOT / path: place for place, path in enumerate(LONGEST_FILES)}
        items.sort(key=lambda item: places.get(item.path, len(places)))


def pytest_runtest_setup(item):
    if not FULL and item.get_closest_marker("full"):
        pytest.skip("it takes long: set MEMTYPE_TEST_FULL=1")
    if ON_STANDIN and item.get_closest_marker("gpu"):
        pytest.skip("needs a real NVIDIA GPU")
    if not ON_STANDIN and item.get_closest_marker("standin"):
        pytest.skip("needs the stand-in CUDA driver")


@pytest.fixture(scope="module", autouse=True)
def _no_garbage_from_other_files():
    """Collects earlier files' garbage, whose finalizers could close fds or unmap memory mid-test.

    Freezing the survivors also saves later collections from walking through torch and JAX.
    """
    gc.collect()
    gc.freeze()


@pytest.fixture
def bare():
    from memtype import Cache

    with Cache(drivers=[], sources=[]) as cache:
        yield cache


@pytest.fixture
def userfaultfd():
    """Skips where the kernel or a container refuses userfaultfd."""
    from memtype import UnavailableError
    from memtype.sources import userfaultfd

    try:
        userfaultfd.load()
    except UnavailableError as error:
        pytest.skip(str(error))


@pytest.fixture
def tries_userfaultfd():
    """Skips if NVIDIA's driver has HMM on. There memtype uses userfaultfd only on request."""
    from memtype.sources import userfaultfd

    if objection := userfaultfd.automatic():
        pytest.skip(objection)


@pytest.fixture
def fall_back(tries_userfaultfd, userfaultfd):
    """Skips unless userfaultfd takes over by itself when the hooks cannot work."""


@pytest.fixture
def alone(monkeypatch):
    """Hides from GpuHost the threads of pytest, and those that earlier tests have left."""
    from registry.registrars import _threads

    listed, real = set(threading.enumerate()) - {threading.current_thread()}, threading.enumerate
    monkeypatch.setattr(threading, "enumerate", lambda: [t for t in real() if t not in listed])
    numbers, real_numbers = _threads._numbers(), _threads._numbers
    monkeypatch.setattr(_threads, "_numbers", lambda: real_numbers() - numbers)
