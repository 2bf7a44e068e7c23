"""A step with some rows in place of a long axis, such as a few of a batch's examples.

A jaxpr doesn't say what an axis means, so every axis of that length is cut. Most operations work at any length, and
those with a shape among their parameters get another. The result is another program if rows depend on each other, which
the caller has to test.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from ...._calls.subject import Subject
from ...._jax.arrays import is_inexact, shape_and_dtype
from ...._jax.equations import bind
from ...._jaxpr.flat import lower, substituted
from ...._jaxpr.identify.jax_calls import original_of
from ...._jaxpr.interpreter import Interpreter, Rule
from ...._jaxpr.sites import CALLS, CUSTOM, ELEMENTWISE, Site, binders, bodies
from ...._replay.sharded import gathered_if_small

# These have no shape among their parameters. The last three may join or cut along another axis.
_AT_ANY_LENGTH = ELEMENTWISE | frozenset(
    """argmax argmin dot_general one_minus_square reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum
    squeeze stack transpose unstack concatenate pad split""".split()
)


class NeedsAllRows(Exception):
    """An operation can't run with the axis cut."""


@dataclasses.dataclass(frozen=True)
class Rows:
    """The positions to keep along each axis of this `length`."""

    length: int
    kept: Sequence[int]

    def shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(len(self.kept) if size == self.length else size for size in shape)

    def of(self, array: Any) -> Any:
        for axis, size in enumerate(np.shape(array)):
            if size == self.length:
                array = array[(slice(None),) * axis + (np.asarray(self.kept),)]
        return array

    def subject(self, subject: Subject) -> Subject:
        """The same step on these rows. Raises `NeedsAllRows` if that can't be."""
        old = subject.traced
        types = [shape_and_dtype(var.aval) for var in binders(old.jaxpr)]
        types = [each.update(shape=self.shape(each.shape)) for each in types]
        jaxpr, constants = lower(self.program(old.jaxpr), types)
        arrays = gathered_if_small(list(map(self.of, [*old.values, *(subject.cotangents or ())])))
        values, names = [*constants, *arrays[: len(old.values)]], [*(None for _ in constants), *old.names]
        traced = dataclasses.replace(old, jaxpr=jaxpr, values=values, names=names, closed=len(constants) + old.closed)
        return dataclasses.replace(
            subject,
            traced=traced,
            wrt=[len(constants) + i for i in subject.wrt],
            cotangents=subject.cotangents and arrays[len(old.values) :],
        )

    def program(self, jaxpr: core.Jaxpr) -> Interpreter:
        return Interpreter(jaxpr, self._choose, sealed=True)

    def _choose(self, site: Site) -> Rule | None:
        return self._rule if any(self.length in shape for shape in _shapes(site)) else None

    def _rule(self, interpreter: Interpreter, site: Site, operands: list[Any]) -> list[Any]:
        eqn, name, shapes = site.eqn, site.name, _shapes(site)
        operands = list(map(self.of, operands))  # a constant of a nested jaxpr still has all its rows
        if name in CUSTOM:
            return self._custom_call(site, operands)
        if name in CALLS:
            # Calling JAX's function itself keeps it recognizable, for a run in 64 bits.
            original = original_of(eqn)
            is_callable = original is not None and not original.is_differentiated
            return original(*operands) if original and is_callable else interpreter.enter(site, operands)
        if name == "iota":
            axis, shape = eqn.params["dimension"], eqn.params["shape"]
            counted = self.of(np.arange(shape[axis])).astype(eqn.params["dtype"])
            return [lax.broadcast_in_dim(counted, self.shape(shape), (axis,))]
        if name == "broadcast_in_dim":
            return bind(eqn, operands, shape=self.shape(eqn.params["shape"]))

        # Any other operation must leave the axis as it is.
        if name == "reshape" and eqn.params["dimensions"] is None and len(set(map(self._entries_before, shapes))) == 1:
            return bind(eqn, operands, new_sizes=self.shape(eqn.params["new_sizes"]))
        axes = {tuple(size == self.length for size in shape) for shape in shapes if shape}
        if name == "slice" and len(axes) == 1:
            return bind(eqn, operands, limit_indices=self.shape(eqn.params["limit_indices"]))
        if name not in _AT_ANY_LENGTH or (name in ("concatenate", "pad", "split") and len(axes) > 1):
            raise NeedsAllRows
        return bind(eqn, operands)

    def _entries_before(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(math.prod(shape[:axis]) for axis, size in enumerate(shape) if size == self.length)

    def _custom_call(self, site: Site, operands: list[Any]) -> list[Any]:
        """A custom rule holds the old shapes too. So it is traced at those, and the trace is cut."""
        eqn, (body,) = site.eqn, bodies(site.eqn)
        types = [shape_and_dtype(var.aval) for var in eqn.invars]
        floats = [i for i, each in enumerate(types) if is_inexact(each)]
        if not all(is_inexact(var.aval) for var in eqn.outvars):
            raise NeedsAllRows

        def value(*operands: Any) -> list[Any]:
            return self.program(body.jaxpr)(*body.consts, *(operands[i] for i in body.operands))

        def of_floats(operands: Sequence[Any]) -> Callable[..., list[Any]]:
            return lambda *chosen: bind(eqn, substituted(operands, floats, chosen))

        def cut(fun: Callable[..., list[Any]], *further: Any) -> Callable[..., list[Any]]:
            jaxpr, constants = lower(lambda *args: fun(args[: len(types)], args[len(types) :]), [*types, *further])
            program = self.program(jaxpr)
            return lambda *args: program(*constants, *args)

        def push_forward(operands: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
            return jax.jvp(of_floats(operands), [operands[i] for i in floats], list(tangents))[1]

        def pull_back(operands: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
            return jax.vjp(of_floats(operands), *(operands[i] for i in floats))[1](list(cotangents))

        def jvp(operands: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            rule = cut(push_forward, *(types[i] for i in floats))
            return call(*operands), rule(*operands, *(tangents[i] for i in floats))

        def backward(operands: Sequence[Any], cotangents: Sequence[Any]) -> tuple[Any, ...]:
            rule = cut(pull_back, *(shape_and_dtype(var.aval) for var in eqn.outvars))
            return tuple(substituted([None] * len(types), floats, rule(*operands, *cotangents)))

        if site.name == "custom_jvp_call":
            call: Any = jax.custom_jvp(value)
            call.defjvp(jvp)
        else:
            call = jax.custom_vjp(value)
            call.defvjp(lambda *operands: (call(*operands), operands), backward)
        return call(*map(jnp.asarray, operands))


def _shapes(site: Site) -> list[tuple[int, ...]]:
    return [getattr(var.aval, "shape", ()) for var in [*site.eqn.invars, *site.eqn.outvars]]
