"""Hashes that are equal for two values if they are computed alike, even where `vmap` has laid them out differently.

`jax_calls.py` compares them to tell which function a jaxpr came from. Unlike the keys of `compile/contents.py`, they
ignore how calls are nested, at which point an array is transposed or broadcast between elementwise operations, and the
entries of constant arrays. So equal digests don't promise equal results.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from ..._jax.equations import is_jaxpr, jaxpr_and_consts
from ..sites import CALLS, ELEMENTWISE, Site, binders, bodies

PLAIN_CALLS = CALLS - {"shard_map"}
_IDENTITIES = frozenset({"copy", "pvary", "stop_gradient"})
_POINTWISE = ELEMENTWISE | set(
    "bitcast_convert_type mulhi shift_left shift_right_arithmetic shift_right_logical xor".split()
)
_IGNORED_PARAMS = frozenset({"sharding", "out_sharding", "precision", "weak_type"})


class DigestAxis(NamedTuple):
    """An axis of an array, and the axis of an input that it runs along.

    Attributes:
        source: The input's position, or the digest of the last operation that wasn't elementwise.
    """

    source: int
    source_axis: int
    axis: int


class Digest(NamedTuple):
    """How a value is computed.

    Attributes:
        formula: A hash of the operations that lead to it.
        axes: Where its axes come from. It is empty for a constant, however that has been broadcast.
    """

    formula: int
    axes: frozenset[DigestAxis]


def digests(jaxpr: core.Jaxpr, consts: Sequence[Any], arguments: int | None = None) -> list[Digest]:
    """The digest of each output. Any inputs before the last `arguments` are taken for constant arrays."""
    avals: list[Any] = [var.aval for var in binders(jaxpr)[len(consts) :]]
    first = 0 if arguments is None else len(avals) - arguments
    tables = [_of_table(aval.shape) for aval in avals[:first]]
    inputs = [Digest(hash(("input", i)), _own_axes(i, aval)) for i, aval in enumerate(avals[first:])]
    return _of_jaxpr(jaxpr, [*map(_of_constant, consts), *tables, *inputs])


def _own_axes(source: int, aval: Any) -> frozenset[DigestAxis]:
    return frozenset(DigestAxis(source, axis, axis) for axis in range(getattr(aval, "ndim", 0)))


def _of_jaxpr(jaxpr: core.Jaxpr, inputs: Sequence[Digest]) -> list[Digest]:
    known = dict(zip(binders(jaxpr), inputs))

    def read(atom: Any) -> Digest:
        return _of_constant(atom.val) if isinstance(atom, core.Literal) else known[atom]

    for site in Site.each(jaxpr):
        known.update(zip(site.eqn.outvars, _of_equation(site, [read(atom) for atom in site.eqn.invars])))
    return [read(atom) for atom in jaxpr.outvars]


def _of_equation(site: Site, operands: list[Digest]) -> list[Digest]:
    eqn: Any = site.eqn
    if site.name in PLAIN_CALLS:
        (body,) = bodies(eqn)
        return _of_jaxpr(body.jaxpr, [*map(_of_constant, body.consts), *(operands[i] for i in body.operands)])
    if site.name in _IDENTITIES or site.name == "convert_element_type":
        return operands
    if site.name in ("broadcast_in_dim", "transpose"):
        moved = eqn.params["broadcast_dimensions"] if "shape" in eqn.params else np.argsort(eqn.params["permutation"])
        return [operands[0]._replace(axes=frozenset(a._replace(axis=int(moved[a.axis])) for a in operands[0].axes))]

    if inner := bodies(eqn):
        params = tuple(tuple(digests(body.jaxpr, body.consts)) for body in inner), eqn.params.get("length")
    else:
        params = tuple((name, _of_param(eqn.params[name])) for name in sorted(eqn.params.keys() - _IGNORED_PARAMS))
    if site.name in _POINTWISE:
        formula = hash((site.name, params, *(operand.formula for operand in operands)))
        return [Digest(formula, frozenset().union(*(operand.axes for operand in operands)))]
    formulas = [hash((site.name, params, tuple(operands), i)) for i in range(len(eqn.outvars))]
    return [Digest(formula, _own_axes(formula, var.aval)) for formula, var in zip(formulas, eqn.outvars)]


def _of_param(value: Any) -> Hashable:
    return tuple(digests(*jaxpr_and_consts(value))) if is_jaxpr(value) else repr(value)


def _of_constant(value: Any) -> Digest:
    if np.ndim(value) or isinstance(value, jax.Array) or jax.typeof(value).dtype == jax.dtypes.float0:
        return _of_table(np.shape(value))
    with np.errstate(all="ignore"):  # a Python float in a jaxpr may be beyond its dtype's range
        number = np.asarray(value).astype(jax.typeof(value).dtype).astype(np.complex128)
    return Digest(hash(number.tobytes()), frozenset())


def _of_table(shape: tuple[int, ...]) -> Digest:
    """The digest of a constant array, of which only the shape counts."""
    return Digest(hash(("table", shape)), frozenset())
