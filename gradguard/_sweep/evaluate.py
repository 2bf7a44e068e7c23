"""A function's value, gradient and class at many points, in chunks that fit into memory."""

import functools
import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._calls.call import Call
from .._calls.derivative import check_loss
from .._calls.subject import Subject
from .._delivery.budget import Budget
from .._delivery.deadline import check_deadline, current_deadline
from .._jax.arrays import is_array
from .._jaxpr.graph import Graph
from .._jaxpr.interpreter import Interpreter
from .._jaxpr.rewrite.side_effects import quiet_rule
from .._report.display.progress import track
from .._report.enums import TextEnum
from .._safe.backward import global_norm
from .inputs import Point, Points


class SweepClass(TextEnum):
    """What `gg.sweep` finds at one point. Each member equals its text, and `Sweep.classes` numbers them in this order.

    ```python
    result = gg.sweep(lambda x: x**2, grid={"x": [0.0, 1.0]})
    assert result.counts[gg.SweepClass.ZERO] == result.counts["zero"] == 1
    assert list(gg.SweepClass)[result.classes[1]] == "fine"
    ```

    Attributes:
        FINE: None of the others.
        NONFINITE: The value or the gradient holds a NaN or an infinity. Its text is `"non-finite"`.
        ZERO: Both are finite, and the gradient's norm is 0.
        LARGE: Both are finite, and the gradient's norm is above the sweep's `large`.
    """

    FINE = "fine"
    NONFINITE = "non-finite"
    ZERO = "zero"
    LARGE = "large"


# Counts and tables hold plain text, since users store them, and writers of YAML refuse a member of an enumeration.
CLASSES = tuple(member.value for member in SweepClass)
FINE, NONFINITE, ZERO, LARGE = range(len(CLASSES))  # as `Sweep.classes` holds them

GRADIENT_MEMORY_FACTOR = 3  # an estimate: each value, its cotangent, and what the backward pass keeps for it

_bytes_per_point: dict[Any, int] = {}  # only for the last function swept, so that sweeping it again traces nothing


class PointResults(NamedTuple):
    """Each array has the points along its first axis."""

    values: Any
    gradients: dict[str, Any]
    norms: Any
    classes: Any


class SweptFunction:
    """The user's function of keyword arguments, with the arguments that are `fixed` and those to differentiate.

    Attributes:
        chunk_size: How many points like the `example` can be evaluated at once within `chunk_bytes`.
    """

    def __init__(
        self, fun: Callable[..., Any], fixed: Point, wrt: Sequence[str], example: Point, chunk_bytes: int
    ) -> None:
        self.fun, self.fixed, self.wrt = fun, fixed, tuple(wrt)
        shapes = lambda x: (jnp.shape(x), x.dtype) if is_array(x) else x
        key = (fun, str(jax.tree.map(shapes, (fixed, example))))
        if key not in _bytes_per_point:
            graph = Graph(self.subject(example).traced.jaxpr)
            size = sum(aval.size * aval.dtype.itemsize for aval in graph.avals if hasattr(aval, "dtype"))
            scan_lengths = [node.site.eqn.params["length"] for node in graph.nodes if node.site.name == "scan"]
            _bytes_per_point.clear()
            _bytes_per_point[key] = GRADIENT_MEMORY_FACTOR * size * max([1, *scan_lengths])
        self.chunk_size = max(1, chunk_bytes // _bytes_per_point[key])

    def _differentiable(self, arguments: Point) -> Point:
        """The arguments, of which those to differentiate are made floating-point arrays."""
        as_float = lambda x: jnp.asarray(x, jnp.result_type(x, float))
        return {name: jax.tree.map(as_float, x) if name in self.wrt else x for name, x in arguments.items()}

    def subject(self, point: Point) -> Subject:
        """The call at one point, traced for a diagnosis."""
        loss = lambda **inputs: jnp.asarray(check_loss(self.fun(**inputs), False))
        call = Call(loss, (), self._differentiable(self.fixed | point))
        traced = call.trace_to_diagnose()
        is_wrt = lambda leaf: any(leaf == name or leaf.startswith((name + "[", name + ".")) for name in self.wrt)
        return Subject(traced, wrt=[traced.closed + i for i, leaf in enumerate(call.names) if is_wrt(leaf)])

    def evaluate(self, points: Points, large: float) -> PointResults:
        arrays, static = eqx.partition(self._differentiable(self.fixed), eqx.is_array)
        leaves, tree = jax.tree.flatten(static)
        return _evaluate(self.fun, self.wrt, tuple(leaves), tree, arrays, points, large)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _evaluate(
    fun: Callable[..., Any], wrt: Sequence[str], static: Any, tree: Any, arrays: Point, points: Points, large: float
) -> PointResults:
    fixed = eqx.combine(arrays, tree.unflatten(static))

    def at_point(point: Point) -> PointResults:
        given = fixed | point
        moving = {name: given[name] for name in wrt}
        traced = Call(lambda moving: fun(**(given | moving)), [moving], {}).trace()
        quiet = Interpreter(traced.jaxpr, quiet_rule, sealed=True)  # without the function's prints and checks
        loss = lambda moving: quiet(*traced.values[: traced.closed], *jax.tree.leaves(moving))[0]
        value, grads = jax.value_and_grad(loss)(moving)
        norm = global_norm(jax.tree.leaves(grads))
        finite = functools.reduce(jnp.logical_and, [jnp.all(jnp.isfinite(x)) for x in jax.tree.leaves((value, grads))])
        kind = jnp.where(finite, jnp.where(norm == 0, ZERO, jnp.where(norm > large, LARGE, FINE)), NONFINITE)
        return PointResults(value, grads, norm, kind.astype(jnp.int8))

    return jax.vmap(at_point)(points)


def in_chunks(fun: Callable[[Points], Any], points: Points, chunk_size: int, budget: Budget | None = None) -> Any:
    """`fun` over all points, as NumPy arrays. If the `budget` runs out, only over the first ones.

    The last chunk overlaps the one before, so that all have one shape and `fun` is compiled once.
    """
    count = len(next(iter(points.values())))
    size = math.ceil(count / math.ceil(count / chunk_size))
    if size == count:
        return jax.tree.map(np.asarray, fun(points))
    results = None
    for start in track(range(0, count, size), "Sweeping", sys.stderr.isatty() and not current_deadline()):
        check_deadline()
        if start and budget and budget.deadline.must_stop_now():
            return jax.tree.map(operator.itemgetter(slice(start)), results)
        end = min(start + size, count)
        part = slice(end - size, end)
        found = fun({name: x[part] for name, x in points.items()})
        results = results or jax.tree.map(lambda x: np.empty((count, *x.shape[1:]), x.dtype), found)
        for whole, piece in zip(jax.tree.leaves(results), jax.tree.leaves(found)):
            whole[part] = piece
    return results
