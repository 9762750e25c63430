"""One name for each element type, whichever framework or protocol describes it.

The names are numpy's and torch's: "float32", "bfloat16", "float8_e4m3fn". A type that has no such
name is named by its type string (such as ">i4") or its struct format.
"""

import functools
import struct
import sys

_KINDS = {"i": "int", "u": "uint", "f": "float", "c": "complex"}
_NATIVE = "<|=" if sys.byteorder == "little" else ">|="
_STRUCT_KINDS = {"?": "b", **dict.fromkeys("bhilqn", "i"), **dict.fromkeys("BHILQNc", "u")}
_STRUCT_KINDS |= dict.fromkeys("efd", "f")
_DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_DLPACK_NAMES = {
    6: "bool",
    7: "float8_e3m4",
    8: "float8_e4m3",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
    15: "float6_e2m3fn",
    16: "float6_e3m2fn",
    17: "float4_e2m1fn",
}
_ARROW_NAMES = {"halffloat": "float16", "float": "float32", "double": "float64"}


def name(dtype: object) -> str:
    """The name of an element type.

    `dtype` is a framework's dtype, a type string, a struct format as bytes, or DLPack's (code,
    bits, lanes).
    """
    if isinstance(dtype, tuple):
        return _of_dlpack(*dtype)
    if isinstance(dtype, bytes):
        return _of_struct(dtype.decode(errors="replace"))
    text = str(dtype).removeprefix("torch.")
    return _ARROW_NAMES.get(text) or _of_type_string(text)


def _of_type_string(text: str) -> str:
    order, kind, size = text[:1], text[1:2], text[2:]
    if not size.isdecimal() or not (order in _NATIVE or (order, size) == (">", "1")):
        return text
    if kind == "b":
        return "bool"
    return f"{_KINDS[kind]}{8 * int(size)}" if kind in _KINDS else text


@functools.lru_cache(maxsize=64)
def _of_struct(text: str) -> str:
    code = text.lstrip("@=<>!")
    prefix, letter = text.removesuffix(code), code.removeprefix("Z")
    if letter not in _STRUCT_KINDS:
        return text
    kind, size = _STRUCT_KINDS[letter], struct.calcsize(prefix + letter)
    if letter != code:
        kind, size = "c", 2 * size
    order = {"<": "<", ">": ">", "!": ">"}.get(prefix, "=")
    return _of_type_string(f"{order}{kind}{size}")


def _of_dlpack(code: int, bits: int, lanes: int) -> str:
    scalar = _DLPACK_NAMES.get(code) or f"{_DLPACK_KINDS.get(code, f'dlpack{code}_')}{bits}"
    return scalar if lanes == 1 else f"{scalar}_x{lanes}"
