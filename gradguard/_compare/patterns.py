"""The form of a gap: a factor, an offset, or a few rows."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from .._jax.meshes import shard_map_axes
from .._jaxpr.sites import all_sites
from .._report import Frame
from .._report.evidence.compare import CommonFactor, ValueGap
from .program import Program
from .summary import norm


def mesh_axes(program: Program) -> dict[str, int]:
    """The size of each axis that the program's `shard_map`s and `pmap`s run over."""
    maps = [site.eqn for site in all_sites(program.subject.traced.jaxpr) if site.name == "shard_map"]
    return {str(axis): eqn.params["mesh"].shape[axis] for eqn in maps for axis in shard_map_axes(eqn)}


def known_counts(program: Program) -> dict[int, str]:
    """Whole numbers that a program has a reason to multiply or divide by, with what each is."""
    traced = program.subject.traced
    counts = {}
    for name, value in zip(traced.names[traced.closed :], traced.values[traced.closed :]):
        if name and "[" not in name and "." not in name and np.ndim(value):
            counts[np.shape(value)[0]] = f"the length of {name}"
    for site in all_sites(traced.jaxpr):
        if site.name == "scan":
            counts[site.eqn.params["length"]] = "the length of a scan"
    axes = mesh_axes(program)
    counts |= {size: f"the size of mesh axis {axis!r}" for axis, size in axes.items()}
    counts[math.prod(axes.values())] = "the number of devices"
    return {count: meaning for count, meaning in counts.items() if count > 1}


def factor_between(own: np.ndarray, right: np.ndarray, tolerance: float, counts: dict[int, str]) -> CommonFactor | None:
    """The factor that turns `right` into `own`. Any two scalars have one, so theirs counts only if it is simple."""
    if not norm(right) or np.iscomplexobj(own):
        return None
    factor = float(np.vdot(right / norm(right), own) / norm(right))
    if not abs(factor - 1) > tolerance or norm(own - factor * right) > tolerance * norm(own):
        return None
    for count, meaning in counts.items():
        for exact in (count, 1 / count):
            if math.isclose(factor, exact, rel_tol=tolerance):
                return CommonFactor(float(exact), meaning)
    simple = Fraction(factor).limit_denominator(16)
    if math.isclose(factor, simple, rel_tol=tolerance):
        return CommonFactor(float(simple))
    return CommonFactor(factor) if np.unique(right[right != 0]).size > 1 else None


def value_gap(own: Any, right: Any, frame: Frame | None, tolerance: float, counts: dict[int, str]) -> ValueGap | None:
    """How a value differs from what it should be, or None if it doesn't."""
    own, right = np.asarray(own), np.asarray(right)
    a, b = (
        np.nan_to_num(x.astype(np.result_type(x, float)), nan=1e200, posinf=1e100, neginf=-1e100) for x in (own, right)
    )
    off = np.abs(a - b)
    is_off = off > tolerance * np.maximum(np.abs(b), np.median(np.abs(b)) if b.size else 0)
    if not is_off.any():
        return None
    element = tuple(map(int, np.unravel_index(np.argmax(np.where(is_off, off, 0)), off.shape)))
    is_offset = own.dtype.kind in "if" and off.size > 1 and np.ptp(a - b) <= tolerance * off.max() and np.ptp(b) > 0
    return ValueGap(
        frame=frame,
        element=element,
        own=own[element],
        right=right[element],
        rows=_rows(is_off, (a != 0) | (b != 0)),
        factor=factor_between(a.ravel(), b.ravel(), tolerance, counts) if own.dtype.kind == "f" else None,
        offset=float((a - b)[element]) if is_offset else None,
    )


def _rows(is_off: np.ndarray, is_used: np.ndarray) -> tuple[int, Sequence[int]] | None:
    """The axis along which the smallest share of the indices differs, if they don't all. Rows of zeros don't count."""
    options = []
    for axis in range(is_off.ndim):
        others = tuple(i for i in range(is_off.ndim) if i != axis)
        rows = np.flatnonzero(is_off.any(others))
        if rows.size < is_used.any(others).sum():
            options.append((rows.size / is_off.shape[axis], axis, rows.tolist()))
    return min(options)[1:] if options else None
