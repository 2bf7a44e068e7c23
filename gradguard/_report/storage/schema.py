"""Checks of JSON data that was read from a file, with errors that say where the damage is.

A schema is a function of a value and its place in the file. It raises `Damaged` if the value doesn't fit:

    point = fields({"name": TEXT, "position": list_of(NUMBER)})
    point({"name": "a", "position": [1, None]}, "point")   # Damaged: point.position[1] should be a number, ...
"""

import json
import math
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

Schema = Callable[[Any, str], None]

# For a report, a capture's manifest or a line of a history. A table of 100,000 leaves takes a third of this, and
# parsing can take 20 times as much memory.
MAX_JSON_BYTES = 64 << 20


class Damaged(ValueError):
    """Stored data is not what its format says. The reader of each format adds which file it is."""


def check_version(what: Any, found: int, supported: int) -> None:
    if found > supported:
        raise ValueError(
            f"{what} has format version {found}, and this gradguard reads up to {supported}. Upgrade gradguard."
        )


def check_size(what: Any, size: int) -> None:
    if size > MAX_JSON_BYTES:
        raise ValueError(f"{what} is too large: the limit is {MAX_JSON_BYTES >> 20} MiB.")


def parse(text: str | bytes) -> Any:
    """`json.loads`, with one kind of error."""
    try:
        return json.loads(text)
    except RecursionError:
        raise Damaged("it is nested too deeply") from None
    except ValueError as error:
        raise Damaged(f"it is not valid JSON ({error})") from error


def satisfies(test: Callable[[Any], bool], expected: str) -> Schema:
    def check(value: Any, place: str) -> None:
        if not test(value):
            raise Damaged(f"{place} should be {expected}, but is {reprlib.repr(value)}")

    return check


def is_integer(value: Any) -> bool:
    """JSON's integers have no bound, and a longer one than 64 bits breaks NumPy and matplotlib."""
    return isinstance(value, int) and not isinstance(value, bool) and -(2**63) <= value < 2**64


def is_number(value: Any) -> bool:
    return isinstance(value, float) or is_integer(value)


TEXT = satisfies(lambda value: isinstance(value, str), "text")
INTEGER = satisfies(is_integer, "an integer")
POSITIVE = satisfies(lambda value: is_integer(value) and value > 0, "a positive integer")
NUMBER = satisfies(lambda value: is_number(value) or value in ("nan", "inf", "-inf"), "a number")
SCALAR = satisfies(lambda value: value is None or isinstance(value, str | int | float), "a number, text or null")
LIST = satisfies(lambda value: isinstance(value, list | tuple), "a list")
OBJECT = satisfies(lambda value: isinstance(value, dict), "an object")


def nullable(schema: Schema) -> Schema:
    def check(value: Any, place: str) -> None:
        if value is not None:
            schema(value, place)

    return check


def list_of(item: Schema, length: int | None = None) -> Schema:
    def check(value: Any, place: str) -> None:
        LIST(value, place)
        if length is not None and len(value) != length:
            raise Damaged(f"{place} should have {length} items, but has {len(value)}")
        for i, entry in enumerate(value):
            item(entry, f"{place}[{i}]")

    return check


def dict_of(item: Schema) -> Schema:
    def check(value: Any, place: str) -> None:
        OBJECT(value, place)
        for key, entry in value.items():
            item(entry, f"{place}[{reprlib.repr(key)}]")

    return check


def fields(required: Mapping[str, Schema], optional: Mapping[str, Schema] | None = None) -> Schema:
    """An object with these keys. It may have others, since a later release may add some within a version."""
    known = {**required, **(optional or {})}

    def check(value: Any, place: str) -> None:
        OBJECT(value, place)
        for key, schema in known.items():
            if key in value:
                schema(value[key], f"{place}.{key}")
            elif key in required:
                raise Damaged(f"{place} has no {key!r}")

    return check


def check_storable(value: Any, depth: int) -> None:
    """Check that data of any form can be written as JSON again, and has at most `depth` levels."""
    if isinstance(value, float) and not math.isfinite(value):
        raise Damaged(f"it has the number {value}, which JSON holds only as text")
    if isinstance(value, dict | list | tuple):
        if depth == 0:
            raise Damaged("it is nested too deeply")
        for item in value.values() if isinstance(value, dict) else value:
            check_storable(item, depth - 1)
