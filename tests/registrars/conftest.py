from concurrent.futures import ThreadPoolExecutor

import pytest

from memtype import Cache
from memtype._vendors.cuda import api
from tests.registrars.memory import Pages
from tests.registrars.needs import lacking


@pytest.fixture
def cache():
    with Cache() as cache:
        yield cache


@pytest.fixture
def pages():
    pages = Pages(8)
    yield pages
    pages.close()


@pytest.fixture
def watched(cache, pages):
    """For tests that count hits on host memory, which needs a host source."""
    if cache.guard(*pages.range) is None:
        lacking("nothing can watch host memory here")


@pytest.fixture
def context():
    pytest.importorskip("cuda.bindings")
    with api.primary_context(0):
        yield


@pytest.fixture
def other_thread():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield pool


pytest.register_assert_rewrite("tests.registrars.contract")
