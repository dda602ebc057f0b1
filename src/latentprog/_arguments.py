"""Refusing an argument of the wrong kind at the call, where the message can name it."""

import os
import re
import reprlib
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any, TypeVar

Item = TypeVar("Item")


def check_type(name: str, value: object, kind: Any, wanted: str) -> None:
    """Refuse a value that is no instance of `kind`. `wanted` describes one that is."""
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be {wanted}, not {_described(value)}.")


def check_number(name: str, value: object) -> None:
    check_type(name, value, Real, "a number")


def as_int(name: str, value: object, least: int) -> int:
    """A whole number of at least `least`, which may be NumPy's or be written as 1e3."""
    number: Any = value
    is_whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if not is_whole or number < least:
        raise ValueError(f"{name} must be an int of at least {least}, not {value!r}.")
    return int(number)


def as_tuple(name: str, values: Iterable[Item], kind: Any, wanted: str) -> tuple[Item, ...]:
    """The items of a collection, each an instance of `kind`. `wanted` describes the collection."""
    if isinstance(values, kind):
        raise TypeError(f"{name} must be {wanted}, not one alone. Put it in a list.")
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be {wanted}, not {_described(values)}.")
    items = tuple(values)
    for item in items:
        if not isinstance(item, kind):
            raise TypeError(f"{name} must be {wanted}, but one of them is {_described(item)}.")
    return items


def _described(value: object) -> str:
    if isinstance(value, type):
        return f"the class {value.__name__} itself"
    if isinstance(value, str | os.PathLike | Real | None):
        return reprlib.repr(value)
    return f"of type {type(value).__name__}"


def check_id(kind: str, id: str | None) -> None:
    """Refuse an id that no file name or table can hold."""
    if id and not id.isascii() and re.search("[\ud800-\udfff]", id):
        raise ValueError(
            f"The {kind} id {id!a} holds a lone surrogate, as text does that was cut inside an "
            "emoji or read from a file name that is not UTF-8. Rename the file, or give another id."
        )
