"""A lease follows a buffer that changes in place: one that grows, or is transposed or negated."""

import ctypes
import warnings

import numpy as np
import pytest

import memtype
from registry import Access, RegistrationError, Registry
from tests.buffers.sending import Accepting
from tests.buffers.test_owners import arrow_buffer, itself, tensor


def square():
    return tensor().view(32, 32).cfloat()


def assign(name, value):
    def change(array):
        with warnings.catch_warnings(action="ignore"):  # numpy deprecates assigning strides
            setattr(array, name, value(array))

    return change


# The object keeps its bytes, which stop being its values in C order.
REREAD = {
    "t_": (square, lambda t: t.t_()),
    "gaps": (square, lambda t: t.as_strided_((2,), (1023,))),
    "conjugate": (square, assign("data", lambda t: t.data.conj())),
    "strides": (lambda: np.ones((8, 8)), assign("strides", lambda a: a.strides[::-1])),
    "broadcast": (lambda: np.ones((8, 8)), assign("strides", lambda a: (0, 8))),
    "mask": (lambda: np.ma.ones(8), assign("mask", lambda a: True)),
}


@pytest.mark.parametrize("way", REREAD)
def test_a_buffer_that_would_now_be_refused_is_not_valid(reg, way):
    make, change = REREAD[way]
    array, read = make(), Access.REMOTE_READ
    pieces = memtype.segments(array)
    published = reg.publish_many([array], access=read)
    in_c_order = [reg.acquire(array), reg.acquire_many([array])[0], reg.acquire_many(pieces)]
    in_any_order = [reg.publish(array, access=read), reg.acquire_many({"w": array})]
    assert all(each.valid for each in (published, *in_c_order, *in_any_order))
    change(array)
    assert not any(each.valid for each in (published, *in_c_order))
    assert [each.valid for each in in_any_order] == [way in ("t_", "strides")] * 2
    with published, pytest.raises(RegistrationError, match="span=True"):
        published.refresh()
    with pytest.raises(ValueError, match="segments again"):
        reg.acquire_many(pieces)
    assert reg.acquire(array, span=True).valid


# The object keeps its span and its density, but lists other pieces, or lists them in another order.
REORDERED = {
    "t_": (lambda: square()[:4, :4], REREAD["t_"][1]),
    "strides": (lambda: np.ones((8, 8))[:4, :4], REREAD["strides"][1]),
    "other gaps": (lambda: tensor()[:13:2], lambda t: t.as_strided_((5,), (3,))),
    "permuted again": (lambda: tensor().view(8, 8, 16).mT, lambda t: t.transpose_(0, 1)),
    "put in order": (lambda: square().T, REREAD["t_"][1]),
}


@pytest.mark.parametrize("way", REORDERED)
def test_segments_end_when_their_buffer_would_list_others(reg, way):
    make, change = REORDERED[way]
    array = make()
    span, pieces = memtype.extent(array), memtype.segments(array)
    batch, row = reg.acquire_many(pieces), reg.acquire_many(pieces)[0]
    assert batch.valid and row.valid
    change(array)
    assert memtype.extent(array) == span and memtype.segments(array).tolist() != pieces.tolist()
    assert not batch.valid and not row.valid
    with pytest.raises(ValueError, match="segments again"):
        reg.acquire_many(pieces)
    assert reg.acquire_many(memtype.segments(array)).valid


def test_segments_outlast_a_reshape_that_leaves_them_as_they_are(reg):
    whole, gapped, spaced = square(), square()[:4, :4], tensor()[:64:2]
    batches = [reg.acquire_many(memtype.segments(each)) for each in (whole, gapped, spaced)]
    spaced.data = spaced.view(4, 8)
    whole.resize_(8, 128)
    gapped.unsqueeze_(1)
    assert all(batch.valid and batch[0].valid for batch in batches)


@pytest.mark.parametrize("length", [0, 512])
def test_a_tensor_that_grows_in_its_storage_has_left_its_row(reg, length):
    grown = tensor()[:length]
    leases = [reg.acquire_many({"w": grown}), reg.acquire_many([grown])[0]]
    leases += [reg.acquire(grown)] if length else []
    segments = reg.acquire_many(memtype.segments(tensor()[::2]))
    assert all(each.valid for each in (*leases, segments, segments[3]))
    grown.resize_(1024)
    assert not any(each.valid for each in leases)


@pytest.mark.parametrize(
    ("make", "grow"),
    [
        (lambda: np.zeros(2001, np.uint8), lambda array: array.resize(2002, refcheck=False)),
        (lambda: np.zeros(0, np.uint8), lambda array: array.resize(1, refcheck=False)),
        (lambda: (ctypes.c_char * 2001)(), lambda array: ctypes.resize(array, 2002)),
        (lambda: arrow_buffer(1), lambda buffer: buffer.resize(2)),
    ],
    ids=["numpy", "empty", "ctypes", "arrow"],
)
def test_an_array_that_grows_where_it_stands_is_published_again(reg, make, grow):
    array = make()
    with reg.publish_many([array], access=Access.REMOTE_READ) as published:
        grow(array)
        assert not published.valid and published.refresh() and published.valid
        assert (published.addresses[0], published.nbytes[0]) == memtype.extent(array)


def test_a_storage_that_moves_down_and_covers_its_old_bytes_is_published_again(reg):
    memory = np.zeros(4096, np.uint8)

    class Storage(pytest.importorskip("torch").UntypedStorage):
        """Moves as resize_(0) and a larger resize_() do if the block before it is free."""

        part = memory[1024:2048]

        def data_ptr(self):
            return self.part.ctypes.data

        def nbytes(self):
            return self.part.nbytes

    with reg.publish_many([storage := Storage()], access=Access.REMOTE_READ) as published:
        assert published.valid
        storage.part = memory
        assert not published.valid and published.refresh() and published.valid
        assert (published.addresses[0], published.nbytes[0]) == memtype.extent(memory)


def test_the_pieces_of_an_oversized_buffer_follow_it():
    registrar, ones = Accepting(), tensor()
    registrar.alignment, registrar.max_size = 1, 1024
    with Registry(registrar) as reg, reg.publish_many([ones], access=Access.REMOTE_READ) as pieces:
        assert len(pieces) > 2 and pieces[0].valid and pieces.valid
        ones.data = tensor()
        assert not any(piece.valid for piece in pieces)
        assert pieces.refresh() and all(piece.valid for piece in pieces)


@pytest.mark.parametrize("nbytes", [16, 100_000])
@pytest.mark.parametrize("view", [itself, memoryview])
def test_a_resized_arrow_buffer_is_leased_at_its_new_size(reg, view, nbytes):
    buffer = arrow_buffer()
    buffer.resize(nbytes, shrink_to_fit=True)
    with reg.acquire(view(buffer)) as lease:
        assert (lease.address, lease.nbytes) == memtype.extent(buffer) == (buffer.address, nbytes)


def test_an_imaginary_part_that_is_negated_where_it_lies_is_no_longer_valid(reg):
    number = pytest.importorskip("torch").tensor([1 + 2j])
    part = number.imag
    with reg.acquire(part) as lease:
        assert lease.valid
        part.data = number.conj().imag
        assert part.item() == -2 and not lease.valid


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_dense_tensor_that_is_negated_where_it_lies_is_no_longer_valid(reg, dtype):
    torch = pytest.importorskip("torch")
    ones = torch.ones(8, 2, dtype=getattr(torch, dtype))
    with reg.acquire(ones) as lease:
        ones.data = torch.view_as_complex(ones).conj().imag.as_strided((8, 2), (2, 1), 0)
        assert ones.sum() == -16 and not lease.valid


def test_the_segments_of_an_imaginary_part_that_is_negated_are_no_longer_valid(reg):
    numbers = pytest.importorskip("torch").full((8,), 1 + 2j)
    parts = numbers.imag
    with reg.acquire_many(pieces := memtype.segments(parts)) as leases:
        assert leases.valid and leases[0].valid
        parts.data = numbers.conj().imag
        assert parts[0] == -2 and not leases.valid and not leases[0].valid
    with pytest.raises(ValueError, match="segments again"):
        reg.acquire_many(pieces)


@pytest.mark.parametrize("change", ["paste", "thumbnail"])
def test_an_image_that_changes_is_published_again(reg, change):
    image = pytest.importorskip("PIL.Image").new("L", (64, 64), 1)
    with reg.publish_many([image], access=Access.REMOTE_READ) as published:
        assert published.valid and not published.refresh()
        image.paste(7, (0, 0, 9, 9)) if change == "paste" else image.thumbnail((8, 8))
        assert not published.valid and published.refresh() and published.valid
        assert ctypes.string_at(published.addresses[0], published.nbytes[0]) == image.tobytes()
