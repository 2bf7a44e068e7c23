"""The file format of a history: JSON Lines, with one record of `gg.monitor` or `gg.probe` on each line."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from ..scalars import number
from .files import append_line
from .reading import MAX_JSON_BYTES, Damaged, Int64, Number, Version, check_size, check_version, parse, validate

VERSION = 1
# What a monitor measures for each leaf, under keys such as "grad_norm/w", and the heading for each.
LEAF_STATISTICS = {"grad_norm": "gradient norm", "update_ratio": "update / parameter", "grad_zeros": "share of zeros"}
_LINE_START = '{"version": '
_AnyValue = str | int | float | bool


class _StoredHistogram(msgspec.Struct):
    min: Number
    max: Number
    mean: Number
    std: Number
    counts: list[Int64]


def append_record(path: str | os.PathLike[str], record: Mapping[str, Any]) -> None:
    values = {key: value if isinstance(value, str) else number(value) for key, value in record.items()}
    line = json.dumps({"version": VERSION, **values, "histograms": getattr(record, "histograms", {})}, allow_nan=False)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    append_line(path, line)


def read_records(path: str | os.PathLike[str]) -> list[dict[str, Any]]:
    records = []
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        lines = iter(lambda: file.readline(MAX_JSON_BYTES + 1), "")
        for count, line in enumerate(lines, 1):
            where = f"Line {count} of {path}"
            check_size(where, len(line))
            try:
                if "\N{REPLACEMENT CHARACTER}" in line:
                    raise Damaged("it is not UTF-8 text")
                records.append(_checked_record(parse(line), where))
            except Damaged as error:
                if not _is_unfinished(line):
                    raise ValueError(f"{where} is not a gradguard record, or is damaged: {error}.") from error
    return records


def _checked_record(record: Any, where: str) -> dict[str, Any]:
    """Validate a parsed line, and turn its "nan", "inf" and "-inf" into floats again."""
    validate(record, dict, "record")
    check_version(where, validate(record.get("version"), Version, "record.version"), VERSION)
    from_monitor = "grad_norm" in record
    for key, value in record.items():
        place = f"record[{key!r}]"
        if key == "histograms":
            for leaf, histogram in validate(value, dict, place).items():
                validate(histogram, _StoredHistogram, f"{place}[{leaf!r}]")
        elif from_monitor and (key == "step" or key.partition("/")[0] in LEAF_STATISTICS):
            validate(value, Number, place)
        else:
            validate(value, _AnyValue, place)
        if value in ("nan", "inf", "-inf") and key != "name":  # a probe may be named "nan"
            record[key] = float(value)
    return record


def _is_unfinished(line: str) -> bool:
    """Whether a line is blank, or a record that is sound up to where it breaks off."""
    line = line.rstrip("\n\0 \t")  # after a power cut, what never reached the disk reads as zeros
    if not _LINE_START.startswith(line[: len(_LINE_START)]):
        return False
    try:
        json.loads(line)
    except json.JSONDecodeError as error:
        # The parser stops at the end, or at the last word if that is half a string, an escape or a number.
        return re.fullmatch(r'"([^"\\]|\\.)*+\\?|[\w.+\\-]*', line[error.pos :]) is not None
    except (RecursionError, ValueError):
        return False
    return False
