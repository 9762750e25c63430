import pytest

from memtype import Cache
from tests.drivers.rigs import cuda as rig


@pytest.fixture
def session():
    with rig.session() as made:
        yield made


@pytest.fixture
def cache(session):
    """Without HIP: once another test has started its stand-in, each host hit would ask it."""
    with Cache(drivers=["cuda", "host"]) as made:
        yield made
