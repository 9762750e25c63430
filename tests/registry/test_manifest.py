"""Pairing two batches by name."""

import json
import zlib

import numpy as np
import pytest

from registry import Access, Registry, _manifest, _message
from registry._manifest import MANIFEST


class Anything:
    def register(self, *_):
        return 1

    def deregister(self, _):
        pass


@pytest.fixture
def reg():
    with Registry(Anything()) as reg:
        yield reg


def manifest_of(reg, buffers):
    with reg.acquire_many(buffers) as batch:
        return batch.manifest()


def match(reg, buffers, manifest):
    with reg.acquire_many(buffers) as batch:
        return batch.match(manifest)


def model():
    return {
        "k": np.zeros((2, 3), np.float32),
        "v": np.zeros((2, 3), np.float32),
        "by columns": np.zeros((2, 3), np.int16, order="F"),
        "empty": np.zeros((0, 4)),
        "scalar é\n\ud800": np.zeros(()),
        "bytes": bytearray(5),
    }


@pytest.mark.parametrize("order", [list, reversed])
def test_rows_are_paired_by_name_and_come_in_the_local_order(reg, order):
    theirs, ours = model(), dict(order(model().items()))
    with reg.acquire_many(theirs) as offered, reg.acquire_many(ours) as inbox:
        local, remote, sizes = inbox.match(offered.manifest())
        assert local == list(inbox.addresses)
        assert remote == list(order(list(offered.addresses)))
        assert sizes == list(order([24, 24, 12, 0, 8, 5]))


def test_a_bare_range_is_a_row_of_bytes(reg):
    array = np.zeros(8, np.uint8)
    manifest = manifest_of(reg, {"a": (array.ctypes.data, 8)})
    assert match(reg, {"a": bytearray(8)}, manifest)[1:] == ([array.ctypes.data], [8])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": np.zeros((2, 3), np.int32)}, "'k' has dtype 'int32' here, and 'float32' in"),
        ({"k": np.zeros((2, 3), ">f4")}, "'k' has dtype"),
        ({"k": np.zeros((3, 2), np.float32)}, r"'k' has shape \[3, 2\] here, and \[2, 3\] in"),
        ({"v": np.zeros((2, 3), np.float32, order="F")}, r"'v' has byte strides \[4, 8\] here"),
        ({"q\x1b": np.zeros(1)}, r"'q\\x1b' is here but not in the manifest"),
        ({"v": None}, "'v' is in the manifest but not here"),
        ({f"x{number}": bytearray(1) for number in range(50)}, "'x2' is here.*and 47 more"),
    ],
)
def test_a_mismatch_names_its_row(reg, change, message):
    ours = {name: value for name, value in (model() | change).items() if value is not None}
    with pytest.raises(ValueError, match=message):
        match(reg, ours, manifest_of(reg, model()))


def test_tensors_match_arrays_and_a_changed_layout_is_not_taken_from_the_last_manifest(reg):
    torch = pytest.importorskip("torch")
    square, ours = torch.zeros(3, 3), {"k": np.zeros((3, 3), np.float32)}
    assert match(reg, ours, manifest_of(reg, {"k": square}))[1] == [square.data_ptr()]
    for other in ({"k": square.T}, {"k": square.view(9)}, {"k": square.int()}, {"v": square}):
        with pytest.raises(ValueError, match="do not match"):
            match(reg, ours, manifest_of(reg, other))


def test_dtypes_that_dlpack_confuses_do_not_match(reg):
    torch = pytest.importorskip("torch")
    manifest = manifest_of(reg, {"k": torch.empty(4, dtype=torch.uint8)})
    with pytest.raises(ValueError, match="dtype 'uint4' here"):
        match(reg, {"k": torch.empty(4, dtype=torch.uint4)}, manifest)


def test_a_batch_without_names_has_no_manifest(reg):
    with pytest.raises(ValueError, match="no names"):
        manifest_of(reg, [bytearray(1)])
    with pytest.raises(ValueError, match="no names"):
        match(reg, [bytearray(1)], manifest_of(reg, {"a": bytearray(1)}))


def test_every_truncation_and_every_flipped_byte_is_refused(reg):
    manifest = manifest_of(reg, model())
    with reg.acquire_many(model()) as inbox:
        for index in range(len(manifest)):
            with pytest.raises(ValueError, match="truncated"):
                inbox.match(manifest[:index])
            with pytest.raises(ValueError, match=r"damaged|did not come from|same version"):
                inbox.match(manifest[:index] + bytes([manifest[index] ^ 1]) + manifest[index + 1 :])
        assert inbox.match(memoryview(manifest)) == inbox.match(manifest)


def test_another_version_too_many_bytes_and_text_are_refused(reg):
    manifest = manifest_of(reg, model())
    later = b"mtM2" + manifest[4:-4]
    with pytest.raises(ValueError, match=r"mtM2.*same version of memtype"):
        match(reg, model(), later + zlib.crc32(later).to_bytes(4, "little"))
    with pytest.raises(ValueError, match="too many"):
        match(reg, model(), memoryview(np.empty(_message.MOST_BYTES + 1, np.uint8)))
    with pytest.raises(TypeError, match=r"Leases\.manifest, not str"):
        match(reg, model(), manifest.hex())


ROW = ["a", "uint8", [8], [1]]
EIGHT = (8).to_bytes(8, "little")


@pytest.mark.parametrize(
    "fields",
    [
        (b"\xff", EIGHT, EIGHT),
        (b"[" * 100_000, EIGHT, EIGHT),
        (b"7", EIGHT, EIGHT),
        (json.dumps([[[], 1, 2, 3]]).encode(), EIGHT, EIGHT),
        (json.dumps([ROW, ROW]).encode(), EIGHT * 2, EIGHT * 2),
        (json.dumps([ROW]).encode(), b"", EIGHT),
        (json.dumps([ROW]).encode(), EIGHT[1:], EIGHT),
        (json.dumps([ROW]).encode(), EIGHT, bytes(8)),
    ],
    ids=range(8),
)
def test_nonsense_under_a_right_checksum_is_refused(reg, fields):
    with pytest.raises(ValueError, match=r"damaged|8 bytes here, and 0"):
        match(reg, {"a": bytearray(8)}, MANIFEST.pack(*fields))


def test_a_refresh_during_a_match_does_not_mix_the_old_rows_with_the_new(reg, monkeypatch):
    arrays = {"k": np.zeros(8), "v": np.zeros(8)}
    theirs = {name: np.zeros(8) for name in arrays}
    manifest, real = manifest_of(reg, theirs), _manifest.pair

    def pair_and_refresh(*arguments):
        paired = real(*arguments)
        weights.refresh(dict(reversed(arrays.items())))
        return paired

    monkeypatch.setattr(_manifest, "pair", pair_and_refresh)
    with reg.publish_many(arrays, access=Access.REMOTE_WRITE) as weights:
        here, there, _ = weights.match(manifest)
    expected = {arrays[name].ctypes.data: theirs[name].ctypes.data for name in arrays}
    assert dict(zip(here, there, strict=True)) == expected
