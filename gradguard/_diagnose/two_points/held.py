"""The loss at one point, with its decisions held as they are at another.

With every decision held, the loss is the smooth function that JAX differentiates, and its slope is the gradient. With
none held, it is the real loss. So if the two slopes differ, a decision is the cause, and releasing them one after the
other shows which:

    safe = jnp.where(x != 0, x, 1)             # released first: the slope stays 0, since the next line hides this one
    y = jnp.where(x != 0, jnp.sin(safe), 0)    # released second: the slope goes from 0 to 1

How many are released is an argument of the compiled program, so a bisection compiles nothing.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._jax.arrays import is_inexact
from ..._jax.custom_rules import custom_closed_over
from ..._jax.equations import bind
from ..._jaxpr.flat import substituted
from ..._jaxpr.interpreter import Interpreter, Rule
from ..._jaxpr.rewrite.side_effects import quiet_rule
from ..._jaxpr.sites import CUSTOM, Site
from ..._report.evidence.wrong import Decision
from .decisions import Decisions, is_discrete
from .run import Direction, TwoPoints, of_first

_SECOND_CAUSE = 0.25  # the share of a change for which the smaller half of a bisection is searched as well
_MOST_CAUSES = 4


class Sides(NamedTuple):
    """The slopes over one step to each side, and the value between them."""

    left: float
    right: float
    value: float

    @property
    def slope(self) -> float:
        return (self.left + self.right) / 2

    @property
    def kink(self) -> float:
        return self.right - self.left


class HeldLoss:
    """The loss, with the first `released` of `Decisions.nodes` decided freely, and the others held.

    Attributes:
        count: The number of decisions. With that many released, the loss is the user's own.
    """

    def __init__(self, decisions: Decisions, moving: Sequence[int]) -> None:
        self._decisions = decisions
        self._positions = {node.site.path: i for i, node in enumerate(decisions.nodes)}
        self.count = len(decisions.nodes)
        self._points = TwoPoints(decisions.traced, moving, self._loss, may_fail=not decisions.is_sealed)
        self.can_run = self._points.can_run

    def _loss(self, released: jax.Array, values: Sequence[Any]) -> list[jax.Array]:
        def choose(site: Site) -> Rule | None:
            if site.path not in self._positions:
                return quiet_rule(site)
            rule = _RULES.get(self._decisions.kinds[site.path], _same_discrete_operands)
            return functools.partial(rule, released <= self._positions[site.path])

        return Interpreter(self._decisions.traced.jaxpr, choose, sealed=self._decisions.is_sealed)(*values)[:1]

    def change(self, direction: Direction, start: float, end: float, released: int) -> float:
        """How much the loss changes between two offsets, with the decisions of the first."""
        before, after = self._points(direction, start, end, released)[0].ravel()
        return float(after) - float(before)

    def sides(self, direction: Direction, step: float, released: int) -> Sides:
        value, below = map(float, self._points(direction, 0, -step, released)[0].ravel())
        return Sides((value - below) / step, self.change(direction, 0, step, released) / step, value)


def _either(is_held: jax.Array, held: Any, free: Any) -> jax.Array:
    return lax.select(is_held, held, jnp.asarray(free, held.dtype))


def _same_discrete_operands(is_held: jax.Array, interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
    deciding = args[:1] if site.name == "cond" else args
    chosen = [_either(is_held, of_first(x), x) if is_discrete(jax.typeof(x)) else x for x in deciding]
    return interpreter.default(site, [*chosen, *args[len(chosen) :]])


def _same_result(is_held: jax.Array, interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
    return [_either(is_held, of_first(result), result) for result in interpreter.default(site, args)]


def _same_slope(is_held: jax.Array, interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
    """A kink becomes its tangent at the first point, with whatever slope JAX gives it at a tie."""
    start = custom_closed_over(site.eqn) if site.name in CUSTOM else 0
    floats = [i for i in range(start, len(args)) if is_inexact(jax.typeof(args[i]))]
    firsts = [of_first(args[i]) for i in floats]
    # The `where` is for infinite bounds, whose difference would be NaN.
    moves = [jnp.where(args[i] == first, 0, args[i] - first) for i, first in zip(floats, firsts)]
    fun = lambda xs: bind(site.eqn, substituted(args, floats, xs))
    if site.name == "custom_vjp_call":  # it has no forward mode, so its backward pass is transposed
        bases, pullback = jax.vjp(fun, firsts)
        zeros = [jnp.zeros_like(y) if is_inexact(y) else np.zeros(y.shape, jax.dtypes.float0) for y in bases]
        (tangents,) = jax.vjp(pullback, zeros)[1]((moves,))
    else:
        bases, tangents = jax.jvp(fun, [firsts], [moves])
    results = []
    for free, base, tangent in zip(interpreter.default(site, args), bases, tangents):
        results.append(_either(is_held, base + tangent, free) if is_inexact(free) else free)
    return results


_RULES = {Decision.KINK: _same_slope, Decision.STEP: _same_result}


def causes_of_change(measure: Callable[[int], float], count: int) -> list[int]:
    """The steps that do most of the change from `measure(0)` to `measure(count)`, by bisection. The largest is first.

    Step `i` is the one from `measure(i)` to `measure(i + 1)`.
    """
    measure = functools.cache(measure)
    total = measure(count) - measure(0)
    if not total:
        return []

    def share(span: tuple[int, int]) -> float:
        return (measure(span[1]) - measure(span[0])) / total

    spans, found = [(0, count)], []
    while spans and len(found) < _MOST_CAUSES:
        low, high = span = spans.pop()
        if high - low == 1:
            found.append(span)
            continue
        middle = (low + high) // 2
        smaller, larger = sorted([(low, middle), (middle, high)], key=share)
        if share(smaller) >= _SECOND_CAUSE:
            spans.append(smaller)
        if share(larger) > 0:  # a NaN ends the search
            spans.append(larger)
    return [low for low, _ in sorted(found, key=share, reverse=True)]
