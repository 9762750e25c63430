import pytest

from registry import Registry
from tests.buffers.sending import Accepting


@pytest.fixture
def reg():
    with Registry(Accepting()) as reg:
        yield reg
