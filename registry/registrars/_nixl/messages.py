"""The bytes that an owner and a peer exchange, and the rows of a transfer list.

An owner is one `Nixl`, and a peer is one `NixlPeer`. Each has a random identity. A key is a remote
registration, known by a number that its process never reuses. A key is "withdrawn" once its
registration has ended.

There are two messages. In a `heard`, a peer tells an owner which keys it holds. The owner replies
with an "update", which has the keys that the peer lacks and, optionally, the rows of a batch.
"""

import struct
from collections.abc import Set
from itertools import islice
from typing import Any, NamedTuple

from registry._message import Format, pack_numbers

HEARD = Format(b"mtH2", "NixlPeer.heard", 3)
UPDATE = Format(b"mtU2", "Nixl.update", 15)
FORMS = struct.Struct("<7q")  # the trailer of packed rows
MOST_ROWS = 1 << 26  # needed besides the size limit, because equal rows take no bytes in a message


class Heard(NamedTuple):
    """What a peer knows of an owner."""

    peer: bytes = b""
    owner: bytes = b""
    version: int = 0  # of the newest update that the peer has applied
    keys: Set[int] = frozenset()  # the keys that the peer holds, or that a transfer may still use

    def encode(self) -> bytes:
        return HEARD.pack(self.peer, self.owner, pack_numbers([self.version, *self.keys]))

    @classmethod
    def decode(cls, message: bytes) -> "Heard":
        peer, owner, packed = HEARD.unpack(message)
        if not (numbers := HEARD.numbers(packed)):
            raise HEARD.damaged()
        return cls(peer, owner, numbers[0], set(numbers[1:]))


class Metadata(NamedTuple):
    """Some keys, in the form that an agent loads."""

    keys: list[int]
    data: bytes


class News(NamedTuple):
    """The part of an update that tells a peer which keys to load, and which are still live.
    Consecutive updates often have the same News.
    """

    owner: bytes
    answers: bytes  # a copy of `Heard.owner`, from the message that this update replies to
    agent_name: str
    connection: bytes
    version: int  # grows whenever `live` changes
    dead_key_limit: int  # see Backends
    live: Set[int]  # every key that is not withdrawn
    needed: Set[int]  # the keys that the peer must hold after applying this update
    new: list[Metadata]  # the metadata of the needed keys that the peer lacks

    def fields(self) -> tuple[bytes, ...]:
        sizes = [size for keys, data in self.new for size in (len(keys), len(data))]
        return (
            self.owner,
            self.answers,
            self.agent_name.encode(),
            self.connection,
            pack_numbers((self.version, self.dead_key_limit)),
            pack_numbers(self.live),
            pack_numbers(self.needed),
            pack_numbers(sizes),
            pack_numbers([key for each in self.new for key in each.keys]),
            b"".join(each.data for each in self.new),
        )

    @classmethod
    def of(cls, fields: list[bytes]) -> "News":
        owner, answers, name, connection, *numbers, data = fields
        (version, limit), live, needed, sizes, keys = map(UPDATE.numbers, numbers)
        new, numbered, position = [], iter(keys), 0
        for count, size in zip(sizes[::2], sizes[1::2], strict=True):
            new.append(Metadata(list(islice(numbered, count)), data[position : position + size]))
            position += size
        return cls(
            owner, answers, name.decode(), connection, version, limit, {*live}, {*needed}, new
        )


class Rows(NamedTuple):
    """The part of an update that describes its batch. Without a batch, every field is empty."""

    mem_type: bytes = b""
    run_starts: bytes = b""  # the first row of each run of rows that are on one registration
    devices: bytes = b""  # the device number of each run
    manifest: bytes = b""  # empty unless the rows have names
    packed: bytes = b""  # the addresses and lengths: see _core/python/packed_rows.c

    def table(self) -> Any:
        """An N x 3 array of address, nbytes and device."""
        import numpy  # NIXL has imported it already

        *forms, count = FORMS.unpack_from(self.packed, len(self.packed) - FORMS.size)
        if not 0 <= count <= MOST_ROWS:
            raise ValueError(f"An update has up to {MOST_ROWS:,} rows, not {count:,}.")
        table, position = numpy.empty((count, 3), numpy.int64), 0
        for column, (first, shift, width) in enumerate((forms[:3], forms[3:])):
            if width:
                steps = numpy.frombuffer(self.packed, f"<i{width}", count, position)
                table[:, column] = (steps.astype(numpy.int64) << shift) + first
                position += count * width
            else:
                table[:, column] = first
        starts, devices = (numpy.frombuffer(x, numpy.int64) for x in self[1:3])
        # Give each row its run's device number. An empty row is in no run, and may get any number.
        if len(devices) > 1:
            devices = devices[numpy.searchsorted(starts, numpy.arange(count), "right") - 1]
        table[:, 2] = devices if len(devices) else 0
        return table.view(numpy.uint64)

    def transfer_list(self, agent: Any, table: Any) -> Any:
        """NIXL's list of the rows that are not empty, or None: NIXL refuses an empty list."""
        if not table[:, 1].all():
            table = table[table[:, 1] != 0]
        return agent.get_xfer_descs(table, self.mem_type.decode()) if len(table) else None


def decode_update(message: bytes) -> tuple[News, Rows, Any]:
    """An update's two parts, and its `Rows.table`, or None if it has no batch."""
    fields = UPDATE.unpack(message)
    rows = Rows(*fields[10:])
    try:
        if rows.mem_type not in (b"DRAM", b"VRAM") and any(rows):
            raise ValueError(f"{rows.mem_type[:16]!r} is no memory type")
        return News.of(fields[:10]), rows, rows.table() if any(rows) else None
    except (ValueError, TypeError, IndexError, OverflowError, struct.error) as error:
        raise UPDATE.damaged() from error
