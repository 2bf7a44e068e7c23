"""Reading JSON that may be damaged or too new: a report, a capture's manifest, or a line of a history.

The standard library parses it, and msgspec then validates the result. msgspec's own parser refuses the lone surrogates
that Python gives for a file name which isn't UTF-8, and a report may hold such a name.
"""

import json
from typing import Annotated, Any, Literal

import msgspec

# A table of 100,000 leaves takes a third of this limit, and parsing can take 20 times as much memory as the text.
MAX_JSON_BYTES = 64 << 20
_MAX_MESSAGE = 200  # msgspec quotes a wrong value in full

Version = Annotated[int, msgspec.Meta(ge=1)]
# JSON's integers have no bound, and one that is longer than 64 bits breaks NumPy and matplotlib.
Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
Number = Int64 | float | Literal["nan", "inf", "-inf"]
JsonScalar = str | int | float | bool | None


class Damaged(ValueError):
    """Stored data is not what its format says. The reader of each format catches this, and adds which file it is."""


def check_version(what: Any, found: int, supported: int) -> None:
    if found > supported:
        raise ValueError(
            f"{what} has format version {found}, and this gradguard reads up to {supported}. Upgrade gradguard."
        )


def check_size(what: str, size: int) -> None:
    if size > MAX_JSON_BYTES:
        raise ValueError(f"{what} is too large: the limit is {MAX_JSON_BYTES >> 20} MiB.")


def parse(text: str | bytes) -> Any:
    """`json.loads`, but every failure is raised as `Damaged`."""
    try:
        return json.loads(text)
    except RecursionError:
        raise Damaged("it is nested too deeply") from None
    except ValueError as error:
        raise Damaged(f"it is not valid JSON ({error})") from error


def validate(data: Any, schema: Any, name: str, str_keys: bool = False) -> Any:
    """Convert parsed JSON to the type `schema`, or raise `Damaged` with the place that doesn't fit.

    `name` is what the error calls the data, as in "at report.findings[0].cause, expected `str`, got `null`". With
    `str_keys`, a dict's keys may be numbers that JSON holds as text.
    """
    try:
        return msgspec.convert(data, schema, str_keys=str_keys)
    except RecursionError:
        raise Damaged("it is nested too deeply") from None
    except UnicodeEncodeError as error:
        raise Damaged(f"{name} has {error.object[:_MAX_MESSAGE]!r}, which is not valid Unicode") from error
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$")
        raise Damaged(f"at {name}{path.removesuffix('`')}, {problem[0].lower()}{problem[1:_MAX_MESSAGE]}") from error
