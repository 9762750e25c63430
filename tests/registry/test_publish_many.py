"""A model in few regions, across sleep, wake and reload."""

import gc
import itertools
import sys
import weakref

import numpy as np
import pytest

import memtype
from memtype import Origin
from registry import Access, RegistrationError
from tests.fakes import FAR, MiB
from tests.helpers import PAGE
from tests.registry.test_regions import GPU, use

READ = {"access": Access.REMOTE_READ}


@pytest.fixture(autouse=True)
def exact_to_the_byte(registrar):
    registrar.alignment = 1


class OnGpu:
    """An array in a block of its own, as torch's allocator hands out."""

    def __init__(self, address, nbytes):
        self.__cuda_array_interface__ = {
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 3,
        }


def live(registrar):
    return sorted(registrar.live.values())


def test_buffers_that_touch_share_a_region_and_others_do_not(reg, registrar):
    flat = np.zeros(1000, np.uint8)
    at = flat.ctypes.data
    model = {"b": flat[100:300], "none": flat[:0], "c": flat[301:], "a": flat[:100]}
    model["tied"] = flat[50:150]
    with reg.publish_many(model, **READ) as weights:
        assert live(registrar) == [(at, 300), (at + 301, 699)]
        assert weights.names == tuple(model) and weights.valid
        assert list(weights.offsets) == [100, 0, 0, 0, 50] and len(weights.regions) == 2
        assert use(reg, flat[7:9], **READ) == weights[0].region_id
        assert all(lease.valid for lease in weights) and not weights.refresh()
    assert registrar.live == {} and not weights.valid and not weights[0].valid
    with pytest.raises(RegistrationError, match="released"):
        weights.refresh()


@pytest.mark.parametrize(("origin", "regions"), [(Origin.PLAIN, 3), (Origin.VMM, 2)])
def test_only_an_allocators_padding_is_bridged(
    reg, registrar, driver, monkeypatch, origin, regions
):
    for at in (GPU, GPU + 2048):
        driver.allocate(at, 2048, origin=origin)
    spans = {0: 300, 512: 500, 1024: 1024, 2048: 10, 2560: 8}
    model = {str(at): OnGpu(GPU + at, nbytes) for at, nbytes in spans.items()}
    whole = {id(array): memtype.extent(array) for array in model.values()}
    whole[id(model["2048"])] = GPU + 2048, 512  # a view: the rest of its block is somebody's data
    monkeypatch.setattr(
        "registry._owners.bounds", lambda array: (whole[id(array)][0], sum(whole[id(array)]))
    )
    with reg.publish_many(model, wait=False, **READ):
        assert len(registrar.live) == regions and live(registrar)[-1] == (GPU + 2560, 8)


def test_a_gap_that_could_hold_another_block_is_not_bridged(reg, registrar, driver, monkeypatch):
    driver.allocate(GPU, 2048)
    monkeypatch.setattr("registry._owners.bounds", lambda _: (GPU, GPU + 256))
    with reg.publish_many([OnGpu(GPU, 256), OnGpu(GPU + 512, 256)], wait=False, **READ):
        assert live(registrar) == [(GPU, 256), (GPU + 512, 256)]


def test_segments_are_refused(reg):
    with pytest.raises(TypeError, match="whole array"):
        reg.publish_many(memtype.segments(np.zeros((8, 2, 8))[:, 1]), **READ)


def test_a_refresh_that_failed_is_finished_by_the_next(reg, cache):
    with reg.publish_many({"a": (FAR, 8)}, **READ) as weights:
        with pytest.raises(RegistrationError, match="'b'"):
            weights.refresh({"a": (FAR, 8), "b": (GPU, 8)})
        cache.record(GPU, 8, memtype.MemType.HOST)
        assert weights.refresh() and weights.names == ("a", "b")


def test_a_release_in_the_middle_of_a_refresh_leaves_no_key_open(make, registrar):
    weights = make(on_drop=lambda _: weights.__exit__()).publish_many([(FAR, 8)], **READ)
    weights.refresh([(FAR + MiB, 8)])
    assert not registrar.live and not weights.valid


def test_without_overlaps_a_large_buffer_is_cut_between_pages(make, registrar):
    registrar.alignment, registrar.max_size, registrar.overlaps = PAGE, 4 * PAGE, False
    with make().publish_many([(FAR + 5, 10 * PAGE)], **READ) as weights:
        assert sum(weights.nbytes) == 10 * PAGE
        assert sum(nbytes for _, nbytes in live(registrar)) == 11 * PAGE


def test_a_registrar_that_refuses_a_joined_range_gets_the_parts(reg, registrar):
    registrar.before_register = lambda _, nbytes: 1 / (nbytes == PAGE)
    with reg.publish_many([(FAR, PAGE), (FAR + PAGE, PAGE)], **READ) as weights:
        assert weights.valid and live(registrar) == [(FAR, PAGE), (FAR + PAGE, PAGE)]


def test_sleep_gives_the_memory_back_and_refresh_mends_only_what_went(make, registrar, driver):
    dropped = []
    reg = make(on_drop=dropped.append)
    rows = {name: (driver.allocate(GPU + n * 2 * MiB, MiB), MiB) for n, name in enumerate("abc")}
    with reg.publish_many(rows, wait=False, **READ) as weights:
        before, row = list(weights.region_ids), weights[1]
        driver.free(rows["b"][0])
        assert reg.stats().regions == 2 and [one.region_id for one in dropped] == [before[1]]
        assert not weights.valid and not row.valid and weights[0].valid
        with pytest.raises(RegistrationError, match="not valid"):
            weights.manifest()
        with pytest.raises(RegistrationError, match=r"'b' \(row 1\).*UNKNOWN"):
            weights.refresh(wait=False)
        driver.allocate(*rows["b"])
        assert weights.refresh(wait=False) and weights.valid and not weights.refresh(wait=False)
        assert [new == old for new, old in zip(weights.region_ids, before, strict=True)] == [
            1,
            0,
            1,
        ]
    assert len(registrar.log) == 4


def test_a_refresh_checks_each_chunk_once_in_any_order_of_the_rows(reg, cache, driver):
    chunks = [driver.allocate(GPU + n * MiB, MiB, origin=Origin.VMM) for n in (0, 1, 2, 8, 9, 10)]
    rows = [(chunks[n], MiB) for n in (0, 3, 1, 4, 2, 5)]
    with reg.publish_many(rows, wait=False, **READ) as weights:
        before = cache.stats().checks
        assert len(weights.regions) == 2 and not weights.refresh(wait=False)
        assert cache.stats().checks - before == len(chunks)
        driver.free(chunks[5])
        assert not weights.valid


def test_a_reload_lets_the_old_buffers_go_after_their_keys(reg, registrar):
    model = {"kept": np.zeros(MiB), "old": np.zeros(MiB)}
    old, seen = weakref.ref(model["old"]), []
    registrar.before_deregister = lambda _: seen.append(old() is not None)
    with reg.publish_many(model, **READ) as weights:
        with pytest.raises(TypeError, match="'bad'"):
            weights.refresh({"bad": "text"})
        assert weights.valid and not weights.refresh(dict(model))
        model["old"] = np.zeros(MiB)
        assert weights.refresh(model) and seen == [True] and old() is None
        assert weights.addresses[1] == model["old"].ctypes.data and len(registrar.log) == 3


def test_new_views_of_the_same_bytes_keep_their_keys_and_are_held(reg, registrar):
    square = np.zeros((8, 8))
    with reg.publish_many({"w": square}, **READ) as weights:
        manifest, view = weights.manifest(), square[:]
        assert not weights.refresh({"w": view}) and weights.manifest() == manifest
        view, alive = None, weakref.ref(view)
        assert alive() is not None
        assert weights.refresh({"w": square.T}) and not weights.refresh({"w": square.T})
        assert weights.manifest() != manifest and weights.valid
    assert len(registrar.log) == 1


def test_the_callers_list_is_not_the_one_that_a_refresh_follows(reg, cache):
    with reg.publish_many(rows := [(FAR, 8)], **READ) as weights:
        rows.clear()
        reg.invalidate(FAR, 8)
        assert weights.refresh() and list(weights.addresses) == [FAR]


def test_an_error_in_refresh_is_raised_and_the_change_is_not_forgotten(reg, registrar):
    with reg.publish_many([(FAR, 8)], **READ) as weights:
        reg.invalidate(FAR, 8)
        with pytest.raises(TypeError, match="wait"):
            weights.refresh(wait="soon")
        assert weights.refresh() and not weights.refresh()
        registrar.raise_in_next_deregister(OSError("busy"))
        with pytest.raises(RegistrationError, match="busy"):
            weights.refresh([(FAR + MiB, 8)])
        assert not weights.valid and weights.refresh() and list(weights.addresses) == [FAR + MiB]


def test_refresh_follows_a_tensor(reg):
    torch = pytest.importorskip("torch")
    weight = torch.nn.Parameter(torch.zeros(4, 8).T)
    with reg.publish_many({"w": weight}, **READ) as weights:
        weight.data = torch.ones(4, 8)
        assert not weights.valid and weights.refresh()
        assert weights.valid and weights.addresses[0] == weight.data_ptr()


@pytest.mark.parametrize("max_size", [None, 128])
@pytest.mark.parametrize("change", ["t_", "resize_"])
def test_a_tensor_that_is_changed_in_place_gets_a_new_manifest(make, registrar, max_size, change):
    torch = pytest.importorskip("torch")
    registrar.max_size = max_size
    reg, weight = make(), torch.zeros(16, 8)[:8]
    with reg.publish_many({"w": weight}, **READ) as weights:
        weights.manifest()
        assert all(row.valid for row in weights)
        weight.t_() if change == "t_" else weight.resize_(16, 8)
        assert weights.refresh() and not weights.refresh()
        assert sum(weights.nbytes) == weight.nbytes
        with reg.publish_many({"w": torch.zeros_like(weight)}, **READ) as inbox:
            assert inbox.match(weights.manifest())[1] == list(weights.addresses)


def test_a_manifest_for_one_peer_does_not_hide_a_change_from_the_others(reg):
    square = np.zeros((8, 8))
    with reg.publish_many({"w": square}, **READ) as weights:
        first = weights.manifest()
        square.resize(4, 16)
        assert weights.manifest() != first
        assert weights.refresh() and not weights.refresh()


def interleaved(number, outer, inner):
    """Runs `inner` at the nth point in `outer` where another thread could. Returns both results."""
    points, results = itertools.count(), []

    def profile(frame, event, _):
        if event in ("call", "c_return") and next(points) == number:
            results.append(inner())

    sys.setprofile(profile)
    try:
        results.insert(0, outer())
    finally:
        sys.setprofile(None)
    return results


@pytest.mark.parametrize("refresh_is_outer", [True, False])
def test_a_manifest_beside_a_refresh_is_the_old_one_or_the_new(reg, refresh_is_outer):
    models = {"a": (FAR, 8), "b": (FAR + 8, 8)}, {"b": (FAR, 4), "a": (FAR + 4, 12)}
    manifests = [None]
    for model in models:
        with reg.publish_many(model, **READ) as weights:
            manifests.append(weights.manifest())

    def serve():
        try:
            return weights.manifest() if weights.addresses else None
        except RegistrationError:  # its rows were replaced while it tested them
            return None

    for number in itertools.count():
        with reg.publish_many(models[0], **READ) as weights:
            work = [lambda: weights.refresh(models[1]), serve]
            results = interleaved(number, *(work if refresh_is_outer else work[::-1]))
            if len(results) == 1:
                break
            assert results[refresh_is_outer] in manifests
            assert list(weights.addresses) == [FAR, FAR + 4]
    assert number > 5


@pytest.mark.parametrize("alignment", [1, PAGE])
def test_a_buffer_over_max_size_is_cut_between_its_rows(make, registrar, alignment):
    registrar.alignment, registrar.max_size = alignment, MiB
    reg, pool, other = make(), np.zeros((100, 30_000), np.uint8), np.zeros((100, 30_000), np.uint8)
    with reg.publish_many({"kv": pool}, **READ) as ours:
        assert len(ours) == len(registrar.live) == 3 and sum(ours.nbytes) == pool.nbytes
        assert {use(reg, block, **READ) for block in pool} == set(ours.regions)
        with reg.publish_many({"kv": other}, **READ) as theirs:
            local, remote, _ = ours.match(theirs.manifest())
            assert {b - a for a, b in zip(local, remote, strict=True)} == {
                other.ctypes.data - pool.ctypes.data
            }
        with (
            reg.publish_many({"kv": other.view(np.int8)}, **READ) as theirs,
            pytest.raises(ValueError, match="dtype"),
        ):
            ours.match(theirs.manifest())


def test_a_length_that_would_make_too_many_pieces_is_refused(make, registrar):
    registrar.max_size = MiB
    with make().publish_many([(FAR, 8)], **READ) as pool:
        with pytest.raises(ValueError, match=r"row 1: .* more than 4,194,304 pieces"):
            pool.refresh([(FAR, 8), (FAR, 1 << 62)])
        assert pool.valid and not pool.refresh()


def test_a_failure_leaves_nothing_and_names_the_row(reg, registrar):
    with pytest.raises(RegistrationError, match=r"'gone' \(row 1\)"):
        reg.publish_many({"here": (FAR, 8), "gone": (GPU, 8)}, **READ)
    with pytest.raises(ValueError, match="remote access"):
        reg.publish_many([(FAR, 8)], access=Access.READ)
    with pytest.raises(TypeError, match="wait"):
        reg.publish_many([(FAR, 8)], wait="soon", **READ)
    assert registrar.live == {}
    with reg.acquire_many([]) as batch, pytest.raises(RegistrationError, match="publish_many"):
        batch.refresh()


def test_a_dropped_one_holds_its_buffers_until_their_keys_close(reg, registrar):
    array = np.zeros(MiB)
    alive, seen = weakref.ref(array), []
    registrar.before_deregister = lambda _: seen.append(alive() is not None)
    with pytest.warns(ResourceWarning):
        reg.publish_many([array], **READ)
        del array
        gc.collect()
    assert reg.stats().regions == 0 and seen == [True] and alive() is None


def test_a_transposed_array_needs_a_name_so_that_a_manifest_can_carry_its_layout(reg):
    transposed = np.zeros((8, 16)).T
    with pytest.raises(RegistrationError, match=r"row 0.*span=True"):
        reg.publish_many([transposed], access=Access.REMOTE_READ)
    with reg.publish_many({"w": transposed}, access=Access.REMOTE_READ) as weights:
        assert weights.valid
