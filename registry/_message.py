"""The envelope of the bytes that processes exchange: manifests, and NIXL's updates.

A message is a tag, its fields, and a CRC-32 of all that. Every field except the last is preceded by
its size. The tag's last character is the format's version. Numbers have 64 bits and are
little-endian, as on every machine that memtype runs on.
"""

import struct
import zlib
from collections.abc import Collection
from typing import NamedTuple

MOST_BYTES = 1 << 30  # a manifest takes about 100 bytes for each row


class Head(NamedTuple):
    """A message without its last field. One Head can be reused for many messages."""

    data: bytes
    checksum: int

    def finish(self, last: bytes) -> bytes:
        data, checksum = self
        if len(data) + len(last) + 4 > MOST_BYTES:
            raise ValueError("This message would take over 1 GiB. Use smaller batches.")
        return b"".join((data, last, zlib.crc32(last, checksum).to_bytes(4, "little")))


class Format:
    """One kind of message. `maker` names the API call that produces it, for error messages."""

    def __init__(self, tag: bytes, maker: str, fields: int) -> None:
        self._tag, self._maker, self._fields = tag, maker, fields

    def begin(self, *fields: bytes) -> Head:
        data = b"".join(
            [self._tag, *[len(field).to_bytes(8, "little") + field for field in fields]]
        )
        return Head(data, zlib.crc32(data))

    def pack(self, *fields: bytes) -> bytes:
        return self.begin(*fields[:-1]).finish(fields[-1])

    def unpack(self, message: object) -> list[bytes]:
        if not isinstance(message, (bytes, bytearray, memoryview)):
            raise TypeError(f"Expected the bytes from {self._maker}, not {type(message).__name__}.")
        if (size := memoryview(message).nbytes) > MOST_BYTES:
            raise ValueError(f"These {size:,} bytes are too many: {self._maker} gives up to 1 GiB.")
        data = bytes(message)
        if not self._tag.startswith(data[:3]):
            raise ValueError(f"These bytes did not come from {self._maker}.")
        if not self._tag.startswith(data[:4]):
            raise ValueError(
                f"These bytes from {self._maker} say that they have format {data[:4]!r}, and this "
                f"memtype reads {self._tag!r}. Use the same version of memtype on both sides."
            )
        if zlib.crc32(memoryview(data)[:-4]) != int.from_bytes(data[-4:], "little"):
            raise self.damaged()
        fields, position = [], 4
        for _ in range(self._fields - 1):
            start = position + 8
            position = start + int.from_bytes(data[position:start], "little")
            fields.append(data[start:position])
        if position > size - 4:
            raise self.damaged()
        return [*fields, data[position:-4]]

    def numbers(self, field: bytes) -> list[int]:
        """The inverse of `pack_numbers`."""
        if len(field) % 8:
            raise self.damaged()
        return memoryview(field).cast("Q").tolist()

    def damaged(self) -> ValueError:
        return ValueError(
            f"The bytes from {self._maker} were truncated or damaged on the way. Nothing has "
            "changed: send them again."
        )


def pack_numbers(numbers: Collection[int]) -> bytes:
    return struct.pack(f"<{len(numbers)}Q", *numbers)
