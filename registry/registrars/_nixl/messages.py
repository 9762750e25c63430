"""The bytes that an owner and a peer exchange, and the rows of a transfer list.

An owner is one `Nixl` object, named by a random identity. A key is NIXL's metadata for one
registration; the owner gives each key a number that it never reuses.

A message is a head, a last field, and a CRC of both. The head is a tag, a count of the other
fields, their sizes, and those fields. An update's last field is its rows, so its head often serves
for many steps. Numbers are 64 bits and little-endian, as on every machine that NIXL runs on.
"""

import struct
import zlib
from collections.abc import Collection
from typing import Any, NamedTuple

HEARD, UPDATE = b"mtH1", b"mtU1"  # the digit is the format's version
FORMS = struct.Struct("<7q")  # what packed rows end with


Head = tuple[bytes, int]
"""A message without its last field, and the CRC so far."""


def finish(head: Head, last: bytes) -> bytes:
    data, crc = head
    return b"".join((data, last, zlib.crc32(last, crc).to_bytes(4, "little")))


def _head(tag: bytes, sizes: list[int], *parts: bytes) -> Head:
    """`sizes` has a number for each field. One of the `parts` may hold several fields."""
    data = b"".join((tag, pack_numbers([len(sizes), *sizes]), *parts))
    return data, zlib.crc32(data)


class Rows(NamedTuple):
    """A batch. `devices` has a number for each row, or one for all."""

    mem_type: str
    devices: bytes | memoryview
    packed: bytes | memoryview  # the addresses and lengths: see _core/python/packed_rows.c

    def transfer_list(self, agent: Any) -> Any:
        """NIXL's list of the rows that are not empty, or None: NIXL refuses an empty list."""
        import numpy  # NIXL has imported it already

        if not self.packed:
            return None
        *forms, count = FORMS.unpack_from(self.packed, len(self.packed) - FORMS.size)
        table, position = numpy.empty((count, 3), numpy.int64), 0
        for column, (first, shift, width) in enumerate((forms[:3], forms[3:])):
            if width:
                steps = numpy.frombuffer(self.packed, f"<i{width}", count, position)
                table[:, column] = (steps.astype(numpy.int64) << shift) + first
                position += count * width
            else:
                table[:, column] = first
        table[:, 2] = numpy.frombuffer(self.devices, numpy.int64)
        if not table[:, 1].all():
            table = table[table[:, 1] != 0]
        return agent.get_xfer_descs(table.view(numpy.uint64), self.mem_type) if len(table) else None


def encode_heard(owner: bytes, keys: Collection[int]) -> bytes:
    """The message in which a peer says which owner it knows, and which keys it holds."""
    return finish(_head(HEARD, [len(owner), 8 * len(keys)], owner, pack_numbers(keys)), b"")


def decode_heard(message: bytes) -> tuple[bytes, list[int]]:
    fields = _unpack(HEARD, message, "NixlPeer.heard", 2)
    return fields[0].tobytes(), _unpack_numbers(fields[1])


class Update(NamedTuple):
    """An owner's answer to a peer's `heard`."""

    owner: bytes
    answers: bytes  # the owner that the peer knew when it asked
    agent_name: str
    connection: bytes  # NIXL's metadata with no key in it
    version: int  # grows whenever `live` changes
    live: Collection[int]  # every key that is not withdrawn
    split: Collection[int]  # withdrawn keys that others replace, where `new` lacks those others
    needed: Collection[int]  # the keys that the peer must hold afterwards
    new: dict[int, bytes]  # those that it lacked when it asked, and replacements for its own
    rows: Rows

    @classmethod
    def decode(cls, message: bytes) -> "Update":
        fields = _unpack(UPDATE, message, "Nixl.update", 11)
        owner, answers, agent_name, connection = map(bytes, fields[:4])
        (version,), live, split, needed, numbers = map(_unpack_numbers, fields[4:9])
        rows = Rows(str(fields[-3], "ascii"), *fields[-2:])
        new = dict(zip(numbers, map(bytes, fields[9:-3]), strict=True))
        return cls(
            owner, answers, agent_name.decode(), connection, version, live, split, needed, new, rows
        )


def update_head(
    parties: tuple[bytes, bytes, bytes, bytes],
    version: int,
    live: Collection[int],
    split: Collection[int],
    needed: Collection[int],
    new: dict[int, bytes],
    mem_type: str,
    devices: bytes,
) -> Head:
    """An `Update` without its packed rows.

    `parties` holds its `owner`, `answers`, `agent_name` and `connection`.
    """
    numbers = pack_numbers([version, *live, *split, *needed, *new])  # five fields in one call
    number_sizes = 8, 8 * len(live), 8 * len(split), 8 * len(needed), 8 * len(new)
    rest = *new.values(), mem_type.encode(), devices
    sizes = [*map(len, parties), *number_sizes, *map(len, rest)]
    return _head(UPDATE, sizes, *parties, numbers, *rest)


def pack_numbers(numbers: Collection[int]) -> bytes:
    return struct.pack(f"<{len(numbers)}Q", *numbers) if numbers else b""


def _unpack_numbers(field: memoryview) -> list[int]:
    return field[: len(field) // 8 * 8].cast("Q").tolist()


def _unpack(tag: bytes, message: bytes, maker: str, least: int) -> list[memoryview]:
    if not isinstance(message, (bytes, bytearray, memoryview)):
        raise TypeError(f"Expected the bytes from {maker}, not {type(message).__name__}.")
    view = memoryview(message).cast("B")
    if not tag.startswith(view[:4]):
        raise ValueError(
            f"These bytes did not come from {maker}, or came from a memtype with another format."
        )
    if len(view) >= 16 and zlib.crc32(view[:-4]) == int.from_bytes(view[-4:], "little"):
        count = int.from_bytes(view[4:12], "little")
        fields, position = [], 12 + 8 * count
        for size in _unpack_numbers(view[12:position]):
            fields.append(view[position : position + size])
            position += size
        if count >= least and position <= len(view) - 4:
            return [*fields, view[position:-4]]
    raise ValueError(
        f"The {len(view)} bytes from {maker} were truncated or damaged on the way. "
        "Nothing has changed: send them again."
    )
