"""A function and its derivative, traced as the user runs them, and ready to be evaluated in 64 bits."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from .. import _ops
from .._jax.custom_rules import is_missing_forward_rule
from .._jaxpr.compile.footprint import work_of
from .._jaxpr.flat import substituted
from .._jaxpr.graph import Graph
from .._jaxpr.interpreter import Interpreter, has_user_rule
from .._jaxpr.rewrite.side_effects import quiet_rule
from .._jaxpr.sites import LOOPS, SEALED, Site, all_sites
from .._replay.bounded import BoundedFunction
from .deliberate import deliberate_sites
from .differences import EVALUATIONS
from .limits import comparison_limits

SMALL_INPUTS, SMALL_OUTPUTS = 32, 64  # up to these numbers of entries, checking each of them is the default
_QUICK_WORK = 10_000_000

Mode = Literal["reverse", "forward"]
_FlatFunction = Callable[..., list[Any]]


def to_real(x: Any) -> jax.Array:
    """A complex array becomes a real one, with a leading axis for its real and imaginary parts."""
    x = jnp.asarray(x)
    return jnp.stack([x.real, x.imag]) if jnp.iscomplexobj(x) else x


def _in_64_bits(fun: _FlatFunction, values: Sequence[Any]) -> BoundedFunction:
    """Its loops are bounded, since one that ends in the user's dtypes may not end in 64 bits or after a step."""
    return BoundedFunction(fun, values, EVALUATIONS, float64=True, count_now=False)


def _reach_a_users_rule(jaxpr: core.Jaxpr, indices: Sequence[int]) -> list[bool]:
    """For each of some inputs, whether it reaches a custom function that isn't JAX's own."""
    around = {outer.path for site in all_sites(jaxpr) if has_user_rule(site) for outer in site.lineage}
    graph = Graph(jaxpr, SEALED)
    calls = [node for node in graph.nodes if not node.link and node.site.path in around]
    before = graph.upstream(slot for node in calls for slot in node.ins)
    return [graph.inputs[i] in before for i in indices]


class DerivativeProblem:
    """The outputs `outs` of a jaxpr, to be differentiated by its inputs at `indices`, which are called its leaves.

    Everything here is real, as `to_real` makes it. With `order=2`, the function is the gradient of the jaxpr.

    Attributes:
        values: All inputs of the jaxpr.
        size: The number of entries in all leaves. In a vector of those, leaf `i` is at `bounds[i]:bounds[i + 1]`.
        value: The function, which takes `values`.
        derivative: Its JVP or VJP, which takes `values` and then the tangents or cotangents.
        deliberate: The sites that change the derivative on purpose, such as a `stop_gradient`.
        undistorted: The derivative without those changes. None if there are none, or if it doesn't exist.
        reaches_a_users_rule: For each leaf, whether a custom rule of the user's depends on it.
    """

    def __init__(
        self,
        jaxpr: core.Jaxpr,
        values: Sequence[Any],
        indices: Sequence[int],
        outs: Sequence[int],
        mode: Mode,
        order: int,
    ) -> None:
        self.indices, self.forward = list(indices), mode == "forward"
        self.values = substituted(values, indices, [to_real(values[i]) for i in indices])
        self._complex = [jnp.iscomplexobj(values[i]) for i in indices]
        self._outs, self._order = outs, order
        self.shapes = [jnp.shape(leaf) for leaf in self.leaves_of(self.values)]
        self.bounds = np.cumsum([0, *map(math.prod, self.shapes)])
        self.size = int(self.bounds[-1])

        self._function = self._real_function(Interpreter(jaxpr, quiet_rule, sealed=True))
        self.value = _in_64_bits(self._function, self.values)
        self.out_avals: list[Any] = [var.aval for var in self.value.jaxpr.outvars]
        self.out_size = sum(aval.size for aval in self.out_avals)
        self.derivative = self._derivative(self._function)

        self.reaches_a_users_rule = _reach_a_users_rule(jaxpr, indices) if order == 1 else []
        # Flax stops a gradient on purpose. But a framework's solver stops values that have no derivative at all, such
        # as its step sizes, and that must not excuse a gap.
        has_loop = any(site.name == "while" for site in all_sites(jaxpr))
        for in_frameworks in (False,) if has_loop else (True, False):
            self.deliberate = deliberate_sites(jaxpr, indices, in_frameworks)
            self.undistorted = self._undistorted(jaxpr) if self.deliberate else None
            if self.undistorted or not self.deliberate:
                break
        self.limits = comparison_limits(jaxpr, self.value, self.derivative, indices)

    @property
    def is_quick(self) -> bool:
        """Whether a few hundred runs of the function take about a second, even with unoptimized machine code."""
        jaxpr = self.value.jaxpr
        return work_of(jaxpr) <= _QUICK_WORK and not any(site.name in LOOPS for site in all_sites(jaxpr))

    @property
    def is_gradient(self) -> bool:
        return self.out_size == 1 and not self.forward

    @property
    def has_slope_per_entry(self) -> bool:
        """Whether each input's own slope is affordable. In forward mode that takes one run for each."""
        return not self.forward or self.size <= SMALL_INPUTS

    @property
    def seed_avals(self) -> list[Any]:
        """The types of the derivative's linear arguments: tangents in forward mode, and otherwise cotangents."""
        return list(map(jax.typeof, self.leaves_of(self.values))) if self.forward else self.out_avals

    @property
    def iterations(self) -> Any:
        """How many the `while` loops of the value and its derivative take, as the user runs them."""
        return self.derivative.iterations

    def leaves_of(self, values: Sequence[Any]) -> list[Any]:
        return [values[i] for i in self.indices]

    def split_leaves(self, x: jax.Array) -> list[jax.Array]:
        """A vector with the entries of all leaves, as arrays in the leaves' shapes."""
        return [x[lo:hi].reshape(shape) for lo, hi, shape in zip(self.bounds, self.bounds[1:], self.shapes)]

    def split_outputs(self, y: jax.Array) -> list[jax.Array]:
        parts = jnp.split(y, np.cumsum([aval.size for aval in self.out_avals])[:-1])
        return [part.reshape(aval.shape) for part, aval in zip(parts, self.out_avals)]

    def value_with_rules(self) -> BoundedFunction:
        """Like `value`, but as `jax.jvp` or `jax.vjp` returns it: a custom function gives the value of its rule."""

        def value(*values: Any) -> list[Any]:
            fun, leaves = self._of_leaves(self._function, values), self.leaves_of(values)
            return jax.jvp(fun, (leaves,), (leaves,))[0] if self.forward else jax.vjp(fun, leaves)[0]

        return _in_64_bits(value, self.values)

    def _of_leaves(self, fun: _FlatFunction, values: Sequence[Any]) -> Callable[[list[Any]], list[Any]]:
        """`fun` as a function of the leaves alone, with its other inputs taken from `values`."""
        return lambda leaves: fun(*substituted(values, self.indices, leaves))

    def _real_function(self, program: _FlatFunction) -> _FlatFunction:
        def fun(*values: Any) -> list[Any]:
            pairs = zip(self.leaves_of(values), self._complex)
            leaves = [jax.lax.complex(x[0], x[1]) if is_complex else x for x, is_complex in pairs]
            outs = program(*substituted(values, self.indices, leaves))
            return [to_real(outs[i]) for i in self._outs]

        def gradient(*values: Any) -> list[Any]:
            """That of a fixed random combination of the outputs."""
            outs, pullback = jax.vjp(self._of_leaves(fun, values), self.leaves_of(values))
            random = np.random.default_rng(0)
            weights = [jnp.asarray(random.uniform(0.5, 1.5, o.shape) if o.shape else 1, o.dtype) for o in outs]
            return pullback(weights)[0]

        return fun if self._order == 1 else gradient

    def _derivative(self, function: _FlatFunction) -> BoundedFunction:
        count = len(self.values)

        def linear(*args: Any) -> list[Any]:
            values, seeds = args[:count], list(args[count:])
            fun, leaves = self._of_leaves(function, values), self.leaves_of(values)
            return jax.jvp(fun, (leaves,), (seeds,))[1] if self.forward else jax.vjp(fun, leaves)[1](seeds)[0]

        derivative = _in_64_bits(linear, [*self.values, *(jnp.ones(a.shape, a.dtype) for a in self.seed_avals)])
        if any(is_missing_forward_rule(node.site.eqn) for node in Graph(derivative.jaxpr).nodes):
            raise TypeError("The function holds a custom_vjp, which has no forward mode. Use mode='reverse'.")
        return derivative

    def _undistorted(self, jaxpr: core.Jaxpr) -> BoundedFunction | None:
        if any(_ops.of_primitive(site.name).deliberate for site, _ in self.deliberate):
            return None  # a primitive has no body whose true slope could be taken
        paths = {site.path for site, _ in self.deliberate}

        def true_slope(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
            return args if site.name == "stop_gradient" else interpreter.enter(site, args)

        choose = lambda site: true_slope if site.path in paths else quiet_rule(site)
        try:
            return self._derivative(self._real_function(Interpreter(jaxpr, choose, sealed=True)))
        except (ValueError, TypeError, NotImplementedError, RuntimeError, AssertionError):
            return None  # what was stopped can't be differentiated
