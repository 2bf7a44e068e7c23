"""Inputs at which a gradient is likely not to be finite, including single points that sampling never hits.

Special points come first, such as zeros and the ends of the ranges. Then each operation with a singular point is taken
in turn: for `x / (x - 1)`, Newton's method drives the divisor `x - 1` to 0. It ends near 1, but rarely exactly on it,
so its results are also rounded.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from .._calls.call import Call
from .._delivery.deadline import check_deadline
from .._jax.arrays import is_inexact
from .._jaxpr.interpreter import Interpreter
from .._jaxpr.rewrite.side_effects import quiet_rule
from .._jaxpr.sites import Site
from .._replay.bounded import BoundedFunction

SPECIAL_POINTS = 2048  # they cost one evaluation each, so many are tried
SAME_KIND_SHARE = 0.25  # the share of special points with one kind of value in all coordinates, such as all 0
MAX_OPERATIONS = 32  # each costs a descent from every start, so in a larger function a random choice of them is tried
STARTS = 16  # Newton's method finds a root only from some starts
ITERATIONS = 24  # at a double root each plain step halves the distance, and float32 has 24 bits
KEPT_ITERATIONS = [1, 3, 7, -2, -1]  # early ones too, since a descent may reach a singular point and leave it again
ROUND_DIGITS = (1, 3, 5)  # results are rounded to this many digits of the width of their range
NEAR_SHARE = 1e-4  # coordinates that differ by less than this share of the range are also made equal
MAX_PAIRED = 256  # that compares all pairs of coordinates, so its memory grows with the square of their number
PAST_OVERFLOW = 1.01  # `exp` is finite up to the logarithm of the largest number, so aim a little beyond it

# A primitive's margin is a function of its operands that is 0 where its value or its slope is not finite.
_MARGINS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("sqrt", "rsqrt", "log", "cbrt", "lgamma", "integer_pow"), lambda x: x),
    **dict.fromkeys(("acos", "asin", "atanh", "erf_inv"), lambda x: 1 - jnp.abs(x)),
    "acosh": lambda x: x - 1,
    "log1p": lambda x: x + 1,
    "div": lambda x, y: y,
    "pow": lambda x, y: x,
    "atan2": lambda y, x: x * x + y * y,
    "exp": lambda x: x - PAST_OVERFLOW * np.log(float(jnp.finfo(x.dtype).max)),
}


def _can_be_singular(site: Site) -> bool:
    if site.name not in _MARGINS or site.eqn.params.get("y", -1) > 0:  # `y` is the exponent of an `integer_pow`
        return False
    operand = site.eqn.invars[1 if site.name == "div" else 0]
    aval: Any = operand.aval
    return not isinstance(operand, core.Literal) and aval.size and is_inexact(aval) and aval.dtype.kind != "c"


def _margins(fun: Callable[[Any], Any], example: np.ndarray) -> tuple[Callable[[Any], jax.Array], int]:
    """A function that gives, for each operation that can be singular, its margin nearest to 0; and their number."""
    traced = Call(fun, [example], {}).trace()

    def keep_nearest(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
        new = jnp.ravel(_MARGINS[site.name](*map(jnp.asarray, args))).astype(example.dtype)
        margins = jnp.append(new, interpreter.state[site.path])  # the second is from earlier iterations of a loop
        interpreter.state[site.path] = margins[jnp.argmin(jnp.abs(margins))]
        return interpreter.default(site, args)

    choose = lambda site: keep_nearest if _can_be_singular(site) else quiet_rule(site)
    interpreter = Interpreter(traced.jaxpr, choose, sealed=True)
    paths = [site.path for site in interpreter.sites if _can_be_singular(site)]

    def margins(x: Any) -> jax.Array:
        interpreter.state = dict.fromkeys(paths, jnp.full((), jnp.inf, example.dtype))
        interpreter(*traced.values[: traced.closed], x)
        return jnp.stack([interpreter.state[path] for path in paths])

    return margins, len(paths)


def _special_points(low: np.ndarray, high: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Points whose coordinates are ends or middles of their ranges, zeros, whole numbers or equal to each other."""
    shape = (SPECIAL_POINTS, len(low))
    x = random.uniform(low, high, shape)
    copies = np.take_along_axis(x, random.integers(len(low), size=shape), axis=1)
    kinds = np.stack([x, np.round(x), copies, *np.broadcast_arrays(low, high, 0 * x, (low + high) / 2, x[:, :1])])
    choice = np.where(
        random.random((SPECIAL_POINTS, 1)) < SAME_KIND_SHARE,
        random.integers(len(kinds), size=(SPECIAL_POINTS, 1)),
        random.integers(len(kinds), size=shape),
    )
    return np.take_along_axis(kinds, choice[None], axis=0)[0]


def _with_roundings(x: np.ndarray, width: np.ndarray) -> Iterator[np.ndarray]:
    """The points `x` as they are, then rounded, then with their nearly equal coordinates made equal."""
    yield x
    for digits in ROUND_DIGITS:
        unit = 10.0 ** (np.floor(np.log10(np.where(width > 0, width, 1))) - digits)
        yield np.round(x / unit) * unit
    if x.shape[1] <= MAX_PAIRED:
        near = np.abs(x[:, :, None] - x[:, None, :]) <= NEAR_SHARE * width
        yield np.take_along_axis(x, np.argmax(near, axis=2), axis=1)


def candidate_points(
    fun: Callable[[Any], Any], low: np.ndarray, high: np.ndarray, evaluated: np.ndarray, seed: int
) -> Iterator[np.ndarray]:
    """Batches of points to try, for a function of one vector. Some may lie a little outside `low` and `high`.

    `evaluated` is a point at which the function's loops are known to end.
    """
    random, dtype = np.random.default_rng(seed), jnp.result_type(float)
    yield _special_points(low, high, random)
    lowest, highest, width = (x.astype(dtype) for x in (low, high, high - low))
    margins, count = _margins(fun, lowest)
    if not count:
        return
    margin_and_slope = BoundedFunction(
        jax.value_and_grad(lambda x, operation: margins(x)[operation]), (evaluated, np.int32(0)), STARTS * ITERATIONS
    )

    def descend(x: jax.Array, operation: jax.Array, stride: jax.Array) -> jax.Array:
        """Newton's method for one operation's margin, with each coordinate measured in the width of its range."""

        def step(x: jax.Array, _: Any) -> tuple[jax.Array, jax.Array]:
            (margin, slope), finished = margin_and_slope(x, operation)
            # A coordinate that would leave its range stays where it is, and the others take the whole step.
            is_blocked = ((x <= lowest) & (margin * slope > 0)) | ((x >= highest) & (margin * slope < 0))
            slope = jnp.where(is_blocked, 0, slope * width)
            moved = jnp.clip(x - stride * margin * slope * width / jnp.sum(slope**2), lowest, highest)
            x = jnp.where(finished & jnp.all(jnp.isfinite(moved)), moved, x)
            return x, x

        return jax.lax.scan(step, x, length=ITERATIONS)[1]

    @jax.jit
    def descend_all(starts: jax.Array, operation: jax.Array, strides: jax.Array) -> jax.Array:
        if margin_and_slope.may_run_away:  # bounded loops can't be under `vmap`
            return jax.lax.map(lambda pair: descend(pair[0], operation, pair[1]), (starts, strides))
        return jax.vmap(descend, (0, None, 0))(starts, operation, strides)

    # Every other descent takes twice Newton's step, which lands on a double root, such as that of a squared distance.
    strides = np.resize(np.array([1, 2], dtype), STARTS)
    for operation in random.permutation(count)[:MAX_OPERATIONS].astype(np.int32):
        check_deadline()
        starts = random.uniform(low, high, (STARTS, len(low))).astype(dtype)
        visited = np.asarray(descend_all(starts, operation, strides), np.float64)[:, KEPT_ITERATIONS]
        yield np.concatenate(list(_with_roundings(visited.reshape(-1, len(low)), high - low)))
