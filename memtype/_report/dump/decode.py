"""Checks plain JSON values against the schema's annotations, and builds its records."""

import dataclasses
import functools
import reprlib
import typing
from collections.abc import Callable
from types import UnionType
from typing import Any, TypeVar

T = TypeVar("T")
_Decoder = Callable[[Any], Any]

# Counters are 64 bits wide. The bound also keeps every sum and ratio of them finite.
_LARGEST = 1 << 64


class Mismatch(ValueError):
    """A value that the schema does not allow. Each enclosing list or object adds to `path`."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.problem = problem
        self.path = ""

    def __str__(self) -> str:
        return f"{self.path.lstrip('.')} {self.problem}"


def decode(kind: type[T], value: object) -> T:
    """Unknown keys are dropped, and absent ones take their defaults."""
    return typing.cast(T, _decoder(typing.cast(Any, kind))(value))


def _wrong(value: object, wanted: str) -> Mismatch:
    return Mismatch(f"is {reprlib.repr(value)}, not {wanted}")


def _count(value: Any) -> int:
    if type(value) is int and 0 <= value <= _LARGEST:
        return value
    # Tools that store JSON numbers as doubles write 12 as 12.0.
    if type(value) is float and value.is_integer():
        return _count(int(value))
    raise _wrong(value, "a whole number from 0 to 2**64")


def _seconds(value: Any) -> float:
    if type(value) in (float, int) and 0 <= value <= _LARGEST:
        return float(value)
    raise _wrong(value, "a number of seconds")


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise _wrong(value, "text")
    # File names may hold lone surrogates, which no page, terminal or metric can encode.
    return value if value.isascii() else value.encode(errors="backslashreplace").decode()


def _flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise _wrong(value, "true or false")
    return value


def _part(item: _Decoder, value: Any, key: int | str) -> Any:
    """Decodes one element of a list or an object. An error says which element was wrong."""
    try:
        return item(value)
    except Mismatch as error:
        error.path = f"[{reprlib.repr(key)}]{error.path}"
        raise


def _list_of(item: _Decoder, value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise _wrong(value, "a list")
    return [_part(item, element, index) for index, element in enumerate(value)]


def _dict_of(item: _Decoder, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise _wrong(value, "an object")
    return {_text(str(key)): _part(item, element, key) for key, element in value.items()}


def _record(kind: Any) -> _Decoder:
    fields: Any = dataclasses.fields(kind)
    decoders = [(f.name, _decoder(f.type)) for f in fields]
    absent = dataclasses.MISSING
    required = {f.name for f in fields if f.default is absent and f.default_factory is absent}

    def run(value: Any) -> Any:
        if not isinstance(value, dict):
            raise _wrong(value, "an object")
        arguments = {}
        try:
            for name, item in decoders:
                if name in value:
                    arguments[name] = item(value[name])
                elif name in required:
                    raise Mismatch("is missing")
        except Mismatch as error:
            error.path = f".{name}{error.path}"
            raise
        return kind(**arguments)

    return run


_SCALARS: dict[Any, _Decoder] = {int: _count, float: _seconds, str: _text, bool: _flag}


@functools.cache
def _decoder(kind: Any) -> _Decoder:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is list:
        return functools.partial(_list_of, _decoder(arguments[0]))
    if origin is dict:
        return functools.partial(_dict_of, _decoder(arguments[1]))
    if origin in (UnionType, typing.Union):
        present = _decoder(arguments[0])
        return lambda value: None if value is None else present(value)
    return _SCALARS.get(kind) or _record(kind)
