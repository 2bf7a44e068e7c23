"""A side of a comparison in a file: gzipped JSON, whose checksum shows any damage. It holds data, and no code."""

import gzip
import json
import os
import zlib
from collections.abc import Collection
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from .._report import check_version
from .._report.storage.files import write_atomically
from .._report.storage.reading import Damaged, Version, parse, validate
from .fingerprints import Trace
from .noise import FOLDED, STREAMS
from .program import Program
from .side import ComparedSide, LiveSide
from .summary import Summary, gap

FORMAT, VERSION = "gradguard fingerprints", 1
MAX_BYTES = 256 << 20  # once unpacked; a trace has about 2 million entries, and a result 24 kB
_SAME_ARGUMENT = 1e-12  # another machine may add a sketch's terms in another order

_Floats = bytes  # little-endian, 64 bits each


class _StoredSummary(Struct, array_like=True):
    shape: tuple[int, ...]
    is_float: bool
    has_nan: bool
    sketches: _Floats

    def __post_init__(self) -> None:
        if len(self.sketches) % 24:
            raise ValueError("the three sketches should be equally long")

    @staticmethod
    def of(summary: Summary) -> "_StoredSummary":
        return _StoredSummary(summary.shape, summary.is_float, summary.has_nan, _packed(summary[3:]))

    def summary(self) -> Summary:
        return Summary(self.shape, self.is_float, self.has_nan, *np.frombuffer(self.sketches, "<f8").reshape(3, -1))


class _StoredSide(Struct, kw_only=True):
    """`noise` has the results' moves for each stream with all constants held, and then with all of them moved."""

    format: str
    version: Version
    differentiated: list[int]
    arguments: list[_StoredSummary]
    plain_arguments: list[str]
    names: list[str]
    keys: list[str]
    plain_results: dict[str, Any]
    exact: list[_StoredSummary]
    own: list[_StoredSummary]
    rounding: float
    constants: list[float]
    noise: _Floats
    trace: Trace

    def __post_init__(self) -> None:
        count, trace = len(self.names), self.trace
        lengths = [
            len(self.keys),
            len(self.exact),
            len(trace.results),
            len(self.own),
            len(self.noise) / (2 * STREAMS * 2 * FOLDED * 8),
        ]
        if any(length != count for length in lengths):
            raise ValueError(f"each list should have an entry for each of the {count} results")
        slots = [*trace.results, *trace.constants, *(slot for step in trace.steps for slot in step.ins + step.outs)]
        references = [
            (slots, trace.values),
            ([step.operation for step in trace.steps], trace.operations),
            ([frame for operation in trace.operations for frame in operation.frames], trace.frames),
        ]
        if any(not 0 <= number < len(table) for numbers, table in references for number in numbers):
            raise ValueError("the trace refers to a value, an operation or a frame that it doesn't have")
        if any(len(value.new) % 8 for value in trace.values) or not 0 < trace.rate <= 1:
            raise ValueError("the trace's samples are malformed")


def _packed(floats: Any) -> bytes:
    return np.asarray(floats, "<f8").tobytes()


def _differentiated(program: Program) -> list[int]:
    return [i - program.subject.traced.closed for i in program.subject.wrt]


def _plain_arguments(program: Program) -> list[str]:
    """Python's own numbers and strings among the arguments, as text."""
    call = program.subject.traced.call
    assert call is not None
    leaves = [leaf for i, leaf in enumerate(call.leaves) if i not in call.positions]
    return [repr(leaf) for leaf in leaves if isinstance(leaf, int | float | complex | str)]


def write_side(path: str | os.PathLike[str], side: LiveSide) -> None:
    noise = [side.noise(stream, side.constants) for stream in range(STREAMS)]
    noise += [side.noise(stream, ()) for stream in range(STREAMS)] if side.constants else noise
    data = _StoredSide(
        format=FORMAT,
        version=VERSION,
        differentiated=_differentiated(side.program),
        arguments=list(map(_StoredSummary.of, side.program.arguments)),
        plain_arguments=_plain_arguments(side.program),
        names=side.names,
        keys=side.keys,
        plain_results=side.plain_results,
        exact=list(map(_StoredSummary.of, side.exact)),
        own=list(map(_StoredSummary.of, side.own)),
        rounding=side.rounding,
        constants=sorted(side.constants),
        noise=_packed(noise),
        trace=side.trace,
    )
    text = json.dumps(msgspec.to_builtins(data, str_keys=True), separators=(",", ":")).encode()
    if len(text) > MAX_BYTES:
        raise ValueError(f"The fingerprints would take over {MAX_BYTES >> 20} MiB. Save those of a smaller program.")
    with write_atomically(path) as file:
        file.write(gzip.compress(text, compresslevel=1, mtime=0))


def _read(path: str | os.PathLike[str]) -> _StoredSide:
    name = os.fspath(path)
    try:
        with gzip.open(path) as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise Damaged(f"it unpacks to over {MAX_BYTES >> 20} MiB")
        data = parse(text)
        if not isinstance(data, dict) or data.get("format") != FORMAT:
            raise Damaged("it holds something else")
        if isinstance(data.get("version"), int):
            check_version(name, data["version"], VERSION)
        return validate(data, _StoredSide, "fingerprints", str_keys=True)
    except (Damaged, gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise ValueError(f"{name} is damaged, or is not from gg.save_fingerprints: {error}.") from error


class StoredSide(ComparedSide):
    """A reference that has been read from a file. It answers as the `LiveSide` that was saved would."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path, self._data = os.fspath(path), _read(path)
        data = self._data
        self.names, self.keys, self.plain_results = data.names, data.keys, data.plain_results
        self._exact, self._own = ([each.summary() for each in results] for results in (data.exact, data.own))

    @property
    def exact(self) -> list[Summary]:
        return self._exact

    @property
    def own(self) -> list[Summary]:
        return self._own

    @property
    def rounding(self) -> float:
        return self._data.rounding

    @property
    def constants(self) -> set[float]:
        return set(self._data.constants)

    @property
    def trace(self) -> Trace:
        return self._data.trace

    def noise(self, stream: int, shared: Collection[float]) -> np.ndarray:
        noise = np.frombuffer(self._data.noise, "<f8").reshape(2, STREAMS, len(self.names), 2, FOLDED)
        return noise[int(not self.constants.issubset(shared)), stream]

    def check_call(self, candidate: Program) -> None:
        """Raise ValueError unless the candidate has the arguments that the file was saved for."""
        traced, saved = candidate.subject.traced, [each.summary() for each in self._data.arguments]
        problem = None
        if len(saved) != len(candidate.arguments):
            problem = f"it has {len(saved)} arrays as arguments, and this call has {len(candidate.arguments)}"
        elif self._data.differentiated != _differentiated(candidate):
            problem = "it has the gradients of other arguments. Pass the `argnums` that it was saved with"
        elif _plain_arguments(candidate) != self._data.plain_arguments:
            problem = f"it has the plain arguments ({', '.join(self._data.plain_arguments):.200}), and this call others"
        for name, then, now in [] if problem else zip(traced.names[traced.closed :], saved, candidate.arguments):
            if then.shape != now.shape:
                problem = problem or f"{name} had shape {then.shape}, and now has {now.shape}"
            elif then.values.shape != now.values.shape or gap(now, then, finely=True) > _SAME_ARGUMENT:
                problem = problem or (
                    f"{name} has other entries. Store the arguments with the file: a seed may give others after an "
                    "upgrade or on other hardware"
                )
        if problem:
            raise ValueError(f"{self._path} was saved for another call: {problem}.")
