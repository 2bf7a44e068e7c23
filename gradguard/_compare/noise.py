"""How far two 64-bit runs of one formula can be apart. It is measured, so that nobody has to choose a tolerance.

Three things keep them apart. 64 bits round too, which chaos or cancellation can magnify. A constant may have been
rounded before JAX saw it, as a table from NumPy is. And a kernel or a callback runs only in its own dtype.

So both programs are run again, with their arguments moved alike in the ninth digit, and such constants and kernels
moved by their rounding. A gap between two formulas stays as it was. A gap from those causes becomes another.
"""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend import core

from .._float64.noise import signed
from .._jax.arrays import is_floating, is_inexact
from .._jaxpr.compile.constants import as_written
from .._jaxpr.flat import lower
from .._jaxpr.identify.kernels import ORDINARY
from .._jaxpr.interpreter import Interpreter, Rule
from .._jaxpr.sites import Site, all_sites, binders, bodies
from .._verify.rounding import unit_roundoff
from .program import Program
from .summary import Summary

STREAMS = 3  # runs with other noise; a single one may happen to move a scalar very little
FOLDED = 64  # the length of a result's move
_OF_ARGUMENTS = 2.0**-30  # enough to change how every later operation rounds
_FLOAT32 = unit_roundoff(np.float32)
_TYPED_DIGITS = range(6, 13)  # such a number, like 0.7978846, is short for another. Python's own have 15 digits or more
_MULTIPLIERS = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64)


def has_few_bits(x: np.ndarray, bits: int) -> np.ndarray:
    """Where 64-bit floats have at most so many significant bits, as 0, 3 and 0.5 do. Those are taken to be exact."""
    return x.view(np.uint64) & np.uint64((1 << 53 - bits) - 1) == 0


def _looks_exact(x: np.ndarray) -> np.ndarray:
    """Where entries may be labels, indices or masks, which would mean something else if they were moved."""
    return ((x == np.round(x)) & (np.abs(x) <= 1 << 16)) | has_few_bits(x, 4)


def moved(x: Any, share: float, stream: int, even_if_exact: bool = False) -> np.ndarray:
    """A 64-bit array with each entry changed by up to `share` of itself. Equal entries stay equal, and so ties stay."""
    if np.iscomplexobj(x):
        return moved(x.real, share, stream, even_if_exact) + 1j * moved(x.imag, share, stream, even_if_exact)
    flat = np.array(x, np.float64).reshape(-1)
    for start in range(0, flat.size, 1 << 16):  # in chunks, to hold no further copy
        chunk = flat[start : start + (1 << 16)]
        hashed = (np.abs(chunk).view(np.uint64) * _MULTIPLIERS[stream]).view(np.int64) / 2.0**64
        change = share * (hashed + np.sign(hashed) / 2)
        chunk *= 1 + (change if even_if_exact else np.where(_looks_exact(chunk), 0, change))
    return flat.reshape(np.shape(x))


def moved_arguments(arguments: Sequence[Any], stream: int) -> list[Any]:
    """A program's 64-bit arguments for a run with noise. The moves depend only on the entries, and not on layouts."""
    all_look_exact = all(_looks_exact(np.array(x.real, float, ndmin=1)).all() for x in filter(is_inexact, arguments))
    return [moved(x, _OF_ARGUMENTS, stream, all_look_exact) if is_inexact(x) else x for x in arguments]


def moved_by_rounding(x: Any, dtype: Any, stream: int) -> np.ndarray:
    """A constant that was rounded to `dtype`, as a run with noise has it."""
    return moved(x, _share_for(unit_roundoff(dtype), x.dtype), stream).astype(x.dtype)


def checksum(array: Any) -> float:
    """The number by which two programs are seen to have the same constant array."""
    return float(f"{np.abs(np.asarray(array)).sum(dtype=np.float64):.12g}")


def _share_for(rounding: float, held_in: Any) -> float:
    """How far to move a constant. One in float32 may come from several steps, and a generous guess hides little.

    In 16 bits that would hide slips of several percent. But an array that isn't held in 64 bits takes no smaller move.
    """
    return rounding / 3 if rounding > _FLOAT32 and jnp.finfo(held_in).bits == 64 else 2 * rounding


def _digits(x: float) -> int:
    """How many significant decimal digits it takes to write a number."""
    return len(np.format_float_scientific(abs(x)).split("e")[0].replace(".", ""))


def _if_rounded(literal: Any, dtype: Any) -> dict[float, float]:
    """A literal's value in the 64-bit program with its rounding, if it seems to stand for another number."""
    info, written = jnp.finfo(dtype), as_written(literal)
    value = float(literal) if written is None else written.real
    if info.bits == 64 or has_few_bits(np.array(value), info.nmant // 2) or _digits(value) < _TYPED_DIGITS.start:
        return {}
    if written is None:
        return {value: unit_roundoff(dtype)}
    return {value: _FLOAT32} if _digits(value) in _TYPED_DIGITS or np.float32(value).item() == value else {}


class Noise:
    """Measures how far the results of a program's 64-bit run can move for reasons that are no part of its formula."""

    def __init__(self, program: Program) -> None:
        self._program = program

    @cached_property
    def _rounded_literals(self) -> dict[float, float]:
        """The scalars that may have been rounded before the program got them, each with that relative rounding."""
        found = {}
        for site in all_sites(self._program.opened.jaxpr):
            for atom in site.eqn.invars:
                aval: Any = atom.aval
                if not isinstance(atom, core.Literal) or aval.shape or not is_floating(aval):
                    continue
                found |= _if_rounded(atom.val, aval.dtype)
        return found

    @cached_property
    def _rounded_arrays(self) -> dict[int, tuple[float, Any]]:
        """For each array of the 64-bit program that is no argument, by its position: its checksum and its dtype."""
        program = self._program
        _, constants = program.wide
        replay = program.opened
        closed = replay.values[: len(replay.constants) + program.subject.traced.closed]
        found = {}
        for i, value in enumerate([*constants, *closed]):
            if is_inexact(value) and jnp.finfo(value.dtype).bits < 64:
                found[i] = checksum(value), value.dtype
        return found

    @property
    def constants(self) -> set[float]:
        """A number for each constant that may have been rounded. One that both programs have can't part them."""
        return {*self._rounded_literals, *(total for total, _ in self._rounded_arrays.values())}

    def measure(self, stream: int, shared: Collection[float]) -> np.ndarray:
        """How each result moves in one run with noise, as `moves` gives it. `shared` constants stay as they are."""
        program = self._program
        jaxpr, _ = program.wide
        inputs = program.wide_inputs()
        for i, (total, dtype) in self._rounded_arrays.items():
            if total not in shared:
                inputs[i] = moved_by_rounding(inputs[i], dtype, stream)
        first_argument = len(inputs) - len(program.arguments)
        inputs[first_argument:] = moved_arguments(inputs[first_argument:], stream)

        literals = {
            x: moved(x, _share_for(rounding, float), stream)
            for x, rounding in self._rounded_literals.items()
            if x not in shared
        }
        runner = None
        if literals or any(map(_stays_narrow, all_sites(jaxpr))):
            with program.in_64_bits():
                noisy, constants = lower(_Noisy(jaxpr, literals, stream), [var.aval for var in binders(jaxpr)])
            runner, inputs = program.runner_for(noisy), [*constants, *inputs]
        return moves(program.run_wide(inputs, runner), program.exact)


def moves(after: Sequence[Summary], before: Sequence[Summary]) -> np.ndarray:
    """For each result, the change in the sketches of its values and of their compression, folded to a fixed length."""
    return np.array(list(map(_move, after, before))).reshape(-1, 2, FOLDED)


def _move(after: Summary, before: Summary) -> np.ndarray:
    changes = np.array([after.values - before.values, after.compressed - before.compressed])
    return np.pad(changes, [(0, 0), (0, -changes.shape[1] % FOLDED)]).reshape(2, -1, FOLDED).sum(axis=1)


def _stays_narrow(site: Site) -> bool:
    """Whether an operation of a 64-bit program is a kernel that gives fewer bits. A sampler's are the same anywhere."""
    if site.name in ORDINARY or site.name.startswith("random_") or bodies(site.eqn):
        return False
    avals: list[Any] = [var.aval for var in site.eqn.outvars]
    return any(is_inexact(aval) and jnp.finfo(aval.dtype).bits < 64 for aval in avals)


class _Noisy(Interpreter):
    """A 64-bit program with other `literals`, and with noise in the results of its kernels."""

    def __init__(self, jaxpr: core.Jaxpr, literals: dict[float, np.ndarray], stream: int) -> None:
        super().__init__(jaxpr, self._choose, inline=True)
        self._literals, self._stream = literals, stream

    def _choose(self, site: Site) -> Rule:
        return self._with_noise if _stays_narrow(site) else Interpreter.default

    def _with_noise(self, interpreter: Interpreter, site: Site, operands: list[Any]) -> Sequence[Any]:
        def noisy(x: Any) -> Any:
            return (x * (1 + 4 * unit_roundoff(x.dtype) * signed(0, self._stream, x.shape))).astype(x.dtype)

        return [noisy(x) if is_inexact(x) else x for x in self.default(site, operands)]

    def literal(self, atom: core.Literal) -> Any:
        aval: Any = atom.aval
        if is_floating(aval) and not aval.shape and float(atom.val) in self._literals:
            return self._literals[float(atom.val)].astype(aval.dtype)
        return super().literal(atom)
