"""A function and its derivative, traced as the user runs them, ready to be evaluated in 64 bits."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from .. import _ops
from .._float64.widen import is_narrow, narrow_precision
from .._jax.arrays import is_inexact
from .._jaxpr.flat import substituted
from .._jaxpr.graph import Graph
from .._jaxpr.identify.kernels import only_raises
from .._jaxpr.interpreter import Interpreter, has_user_rule
from .._jaxpr.rewrite.local import quiet_rule
from .._jaxpr.sites import CUSTOM, MOVES, SEALED, Site, all_sites, bodies
from .._replay.bounded import BoundedFunction
from .._replay.unsharded import ONE_SIDED_INSIDE
from .._source import frames
from .differences import EVALUATIONS

_SLACK_AT_TIES = 3e-3  # ten times the step by which `safe_eigh` and `safe_svd` separate tied values in float32


def to_real(x: Any) -> jax.Array:
    x = jnp.asarray(x)
    return jnp.stack([x.real, x.imag]) if jnp.iscomplexobj(x) else x


def _is_surrogate(site: Site, moving: Sequence[bool]) -> bool:
    """Whether a custom function depends on a moving input only through steps, like a straight-through estimator."""
    body = bodies(site.eqn)[0]
    graph = Graph(body.jaxpr)
    passable = lambda node: graph.smooth(node) or node.name == "stop_gradient"
    used, smoothly = graph.upstream(graph.outputs), graph.upstream(graph.outputs, passable)
    inputs = zip(body.operands, graph.inputs[len(body.consts) :])
    return any(moving[operand] and slot in used and slot not in smoothly for operand, slot in inputs)


def deliberate_sites(jaxpr: core.Jaxpr, indices: Sequence[int]) -> list[tuple[Site, str]]:
    """The places where the user has made the derivative differ from the slope, each with what to call it."""
    graph = Graph(jaxpr, SEALED)
    moving, used = graph.downstream(graph.inputs[i] for i in indices), graph.upstream(graph.outputs)
    found = []
    for node in graph.nodes:
        site = node.site
        if node.link or moving.isdisjoint(node.ins) or used.isdisjoint(node.outs):
            continue
        if site.name == "stop_gradient" and is_inexact(graph.avals[node.ins[0]]):
            if frames.called_by_user(site.eqn.source_info.traceback) and not _is_shift(graph, node.ins[0]):
                found.append((site, "stop_gradient"))
        elif site.name in CUSTOM and ONE_SIDED_INSIDE in site.transforms:
            found.append((site, "a rule with a collective in only one direction"))
        elif meant := _known_as_deliberate(site):
            found.append((site, meant))
        elif has_user_rule(site) and _is_surrogate(
            site, [s in moving and is_inexact(graph.avals[s]) for s in node.ins]
        ):
            found.append((site, "a straight-through estimator or surrogate"))
    return found


def _known_as_deliberate(site: Site) -> str | None:
    if site.name not in CUSTOM:
        return _ops.of_primitive(site.name).deliberate
    return next((match.operation.deliberate for match in _ops.matches(site) if match.operation.deliberate), None)


def _is_shift(graph: Graph, slot: int) -> bool:
    """Whether a stopped value is the maximum that a library's softmax subtracts, which changes no derivative."""
    node = graph.origin(slot, MOVES)
    if node is None or node.name not in ("reduce_max", "max", "select_n"):
        return False
    return any(_ops.Trait.SUBTRACTS_ITS_MAXIMUM in match.operation.traits for match in _ops.matches(node.site))


def _in_64_bits(fun: Callable[..., Sequence[Any]], values: Sequence[Any]) -> BoundedFunction:
    """A flat function for the verifier to evaluate. Its loops are bounded, since in 64 bits they may not end."""
    return BoundedFunction(fun, values, EVALUATIONS, float64=True, count_now=False)


def _rounded_constants(graph: Graph) -> dict[float, float]:
    """The 16-bit scalars in a program that look rounded, each with the precision of its dtype."""
    found = {}
    for slot, value in graph.constants.items():
        aval = graph.avals[slot]
        if is_inexact(aval) and aval.dtype.itemsize == 2 and not aval.shape:
            mantissa, _ = math.frexp(float(value))
            if math.isfinite(mantissa) and mantissa * 4 % 1 and (float(value) % 1 or abs(float(value)) > 256):
                found[abs(float(value))] = float(jnp.finfo(aval.dtype).eps) / 2
    return found


def _narrow_steps(graph: Graph, moving: set[int]) -> list[tuple[float, str]]:
    """The precision and name of each operation that can't be widened, on the way from `moving` slots to the outputs."""
    used = graph.upstream(graph.outputs)
    found = []
    for node in graph.nodes:
        moves = [slot in moving and is_inexact(graph.avals[slot]) for slot in node.ins]
        if node.link or not any(moves) or used.isdisjoint(node.outs):
            continue
        if is_narrow(node.site) and not only_raises(node.site):
            found.append((narrow_precision(node.site, moves), node.name))
    return found


def _pass_a_users_rule(jaxpr: core.Jaxpr, indices: Sequence[int]) -> list[bool]:
    """For each of some inputs, whether it reaches a custom function that isn't JAX's own."""
    around = {outer.path for site in all_sites(jaxpr) if has_user_rule(site) for outer in site.lineage}
    graph = Graph(jaxpr, SEALED)
    calls = [node for node in graph.nodes if not node.link and node.site.path in around]
    before = graph.upstream(slot for node in calls for slot in node.ins)
    return [graph.inputs[i] in before for i in indices]


def _has_iterative_implicit_solve(jaxpr: core.Jaxpr) -> bool:
    loops = (site for site in all_sites(jaxpr) if site.name == "while")
    return any(outer.name in SEALED and _ops.residual_of(outer) for loop in loops for outer in loop.lineage)


class Problem:
    """A function of real arrays: complex inputs and outputs get a leading axis for their two parts.

    Methods that take `values` expect `self.values`, or tracers for them.

    Attributes:
        precision: The relative precision of one evaluation.
        slack: The relative error that rounded constants and kernels in the derivative may cause, however wide the
            arithmetic.
        solver: Whether the result comes from a loop that stops at a tolerance.
        is_implicit: Whether such a loop is differentiated through its equation, and not through its steps.
        passes_a_users_rule: For each leaf, whether a rule may give the function another value by way of it.
    """

    def __init__(
        self,
        jaxpr: core.Jaxpr,
        values: Sequence[Any],
        indices: Sequence[int],
        outs: Sequence[int],
        mode: str,
        order: int,
    ) -> None:
        self.indices, self.forward = list(indices), mode == "forward"
        self.values = substituted(values, indices, [to_real(values[i]) for i in indices])
        self._complex = [jnp.iscomplexobj(values[i]) for i in indices]
        self._outs, self._order = outs, order
        self.shapes = [jnp.shape(self.values[i]) for i in indices]
        self.bounds = np.cumsum([0, *map(math.prod, self.shapes)])
        self.size = int(self.bounds[-1])

        self._plain = plain = self._function(Interpreter(jaxpr, quiet_rule, sealed=True))
        self.value = _in_64_bits(plain, self.values)
        self.out_avals: list[Any] = [var.aval for var in self.value.jaxpr.outvars]
        self.out_size = sum(aval.size for aval in self.out_avals)
        self.derivative = self._derivative(plain)

        self.passes_a_users_rule = _pass_a_users_rule(jaxpr, indices) if order == 1 else []
        self.deliberate = deliberate_sites(jaxpr, indices)
        self.undistorted = self._undistorted(jaxpr) if self.deliberate else None

        graph = Graph(self.value.jaxpr)
        moving = graph.downstream(graph.inputs[len(self.value.consts) + i] for i in indices)
        used = graph.upstream(graph.outputs)
        live = [node for node in graph.nodes if not moving.isdisjoint(node.ins) and not used.isdisjoint(node.outs)]
        self.precision, self.limit = max([(float(np.finfo(np.float64).eps), ""), *_narrow_steps(graph, moving)])
        self.solver = any(node.site.name == "while" for node in live)
        self.is_implicit = self.solver and _has_iterative_implicit_solve(jaxpr)
        derivative = Graph(self.derivative.jaxpr)
        shared, own = _rounded_constants(graph), _rounded_constants(derivative)
        # A kernel that only the derivative rule calls rounds the slope, though the values are exact.
        seeds = derivative.inputs[len(self.derivative.consts) + len(self.values) :]
        differentiated = [derivative.inputs[len(self.derivative.consts) + i] for i in indices]
        in_rules = _narrow_steps(derivative, derivative.downstream([*differentiated, *seeds]))
        coarsest = max([self.precision, *(eps for eps, _ in in_rules)])
        exact = all(jnp.finfo(a.dtype).bits == 64 for a in graph.avals if is_inexact(a) and not a.weak_type)
        self.slack = max([1e-13 if exact else 1e-6, 8 * coarsest, *(2 * own[c] for c in own.keys() - shared.keys())])
        if any(site.name in CUSTOM and _ops.is_inside(site, _ops.Trait.MOVES_TIES) for site in all_sites(jaxpr)):
            self.slack = max(self.slack, _SLACK_AT_TIES)

    def _function(self, program: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
        def fun(*values: Any) -> list[Any]:
            parts = [values[i] for i in self.indices]
            chosen = [jax.lax.complex(x[0], x[1]) if split else x for x, split in zip(parts, self._complex)]
            outs = program(*substituted(values, self.indices, chosen))
            return [to_real(outs[i]) for i in self._outs]

        def slopes(*values: Any) -> list[Any]:
            """The first derivative, contracted with fixed random arrays if there are several outputs."""
            moving = [values[i] for i in self.indices]
            outs, pullback = jax.vjp(lambda xs: fun(*substituted(values, self.indices, xs)), moving)
            random = np.random.default_rng(0)
            weights = [jnp.asarray(random.uniform(0.5, 1.5, o.shape) if o.shape else 1, o.dtype) for o in outs]
            return pullback(weights)[0]

        return fun if self._order == 1 else slopes

    def _linear(self, fun: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
        count = len(self.values)

        def derivative(*args: Any) -> list[Any]:
            values, linear = args[:count], list(args[count:])
            restricted = lambda xs: fun(*substituted(values, self.indices, xs))
            moving = [values[i] for i in self.indices]
            return (
                jax.jvp(restricted, (moving,), (linear,))[1]
                if self.forward
                else jax.vjp(restricted, moving)[1](linear)[0]
            )

        return derivative

    def value_with_rules(self) -> BoundedFunction:
        """The value that comes with the derivative, in which each custom function's is that of its rule."""

        def value(*values: Any) -> list[Any]:
            restricted = lambda xs: self._plain(*substituted(values, self.indices, xs))
            moving = [values[i] for i in self.indices]
            return jax.jvp(restricted, (moving,), (moving,))[0] if self.forward else jax.vjp(restricted, moving)[0]

        return _in_64_bits(value, self.values)

    @property
    def seed_avals(self) -> list[Any]:
        """The types of the derivative's linear arguments: tangents in forward mode, and otherwise cotangents."""
        return [jax.typeof(self.values[i]) for i in self.indices] if self.forward else self.out_avals

    def _seeds(self) -> list[Any]:
        return [jnp.ones(aval.shape, aval.dtype) for aval in self.seed_avals]

    def _derivative(self, fun: Callable[..., list[Any]]) -> BoundedFunction:
        derivative = _in_64_bits(self._linear(fun), [*self.values, *self._seeds()])
        if any(node.name == "custom_lin" for node in Graph(derivative.jaxpr).nodes):
            raise TypeError("The function holds a custom_vjp, which has no forward mode. Use mode='reverse'.")
        return derivative

    def _undistorted(self, jaxpr: core.Jaxpr) -> BoundedFunction | None:
        paths = {site.path for site, _ in self.deliberate}
        if any(_ops.of_primitive(site.name).deliberate for site, _ in self.deliberate):
            return None  # a primitive has no body whose true slope could be taken

        def honest(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
            return args if site.name == "stop_gradient" else interpreter.enter(site, args)

        try:
            return self._derivative(
                self._function(Interpreter(jaxpr, lambda s: honest if s.path in paths else quiet_rule(s), sealed=True))
            )
        except (ValueError, TypeError, NotImplementedError, RuntimeError):  # what was stopped can't be differentiated
            return None

    @property
    def iterations(self) -> Any:
        """How many the `while` loops of the value and its derivative take, as the user runs them."""
        return self.derivative.iterations

    def leaves(self, x: jax.Array) -> list[jax.Array]:
        """A vector of all inputs, cut into the leaves' shapes."""
        return [x[lo:hi].reshape(shape) for lo, hi, shape in zip(self.bounds, self.bounds[1:], self.shapes)]

    def outputs(self, y: jax.Array) -> list[jax.Array]:
        parts = jnp.split(y, np.cumsum([aval.size for aval in self.out_avals])[:-1])
        return [part.reshape(aval.shape) for part, aval in zip(parts, self.out_avals)]
