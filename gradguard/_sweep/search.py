"""A search for inputs at which a gradient is not finite, including single points that sampling never hits.

It tries special points first. Then, for each operation that has a singular operand value (a divisor of 0, a root of 0),
it drives the operand there with Newton's method, and snaps the result to round or equal numbers.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._calls.call import Call
from .._delivery.deadline import check_deadline
from .._jax.arrays import is_inexact
from .._jaxpr.interpreter import Interpreter
from .._jaxpr.rewrite.local import quiet_rule
from .._jaxpr.sites import Site
from .._replay.bounded import BoundedFunction

SPECIAL = 2048  # special points cost one evaluation each, so many are tried
SAME_KIND_SHARE = 0.25  # of them have one kind for all coordinates, such as all 0, which is rare by chance
MAX_HAZARDS = 32  # each costs a descent from every start, so in a larger function a random choice of them is tried
STARTS = 16  # Newton's method finds a root only from some starts
ITERATIONS = 24  # at a double root each plain step halves the distance, and float32 has 24 bits
KEPT_ITERATIONS = [1, 3, 7, -2, -1]  # early ones too, since a descent may reach a singular point and leave it again
SNAP_DIGITS = (1, 3, 5)  # a descent ends beside a round number, so round it: from coarsely to finely, by the range
NEAR_SHARE = 1e-4  # it also ends with coordinates nearly equal: those within this share of the range are made equal
MAX_PAIRED = 256  # that compares all pairs of coordinates, so its memory grows with the square of their number
PAST_OVERFLOW = 1.01  # `exp` is finite up to the logarithm of the largest number, so aim a little beyond it

# Each gives a value that is 0 where the primitive is singular.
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


def _is_hazard(site: Site) -> bool:
    if site.name not in _MARGINS or site.eqn.params.get("y", -1) > 0:
        return False
    operand: Any = site.eqn.invars[site.name == "div"]
    return (
        not hasattr(operand, "val")
        and operand.aval.size
        and is_inexact(operand.aval)
        and operand.aval.dtype.kind != "c"
    )


def _margins(fun: Callable[[Any], Any], example: np.ndarray) -> tuple[Callable[[Any], jax.Array], int]:
    """A function that gives, for each hazard, its margin nearest to 0; and the number of hazards."""
    traced = Call(fun, [example], {}).trace()

    def watch(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
        margin = jnp.append(
            jnp.ravel(_MARGINS[site.name](*map(jnp.asarray, args))).astype(example.dtype), interpreter.state[site.path]
        )
        interpreter.state[site.path] = margin[jnp.argmin(jnp.abs(margin))]
        return interpreter.default(site, args)

    interpreter = Interpreter(traced.jaxpr, lambda site: watch if _is_hazard(site) else quiet_rule(site), sealed=True)
    paths = [site.path for site in interpreter.sites if _is_hazard(site)]

    def margins(x: Any) -> jax.Array:
        interpreter.state = dict.fromkeys(paths, jnp.full((), jnp.inf, example.dtype))
        interpreter(*traced.values[: traced.closed], x)
        return jnp.stack([interpreter.state[path] for path in paths])

    return margins, len(paths)


def _special(low: np.ndarray, high: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Points whose coordinates are ends, zeros, whole numbers or equal to each other."""
    shape = (SPECIAL, len(low))
    x = random.uniform(low, high, shape)
    copies = np.take_along_axis(x, random.integers(len(low), size=shape), axis=1)
    kinds = np.stack([x, np.round(x), copies, *np.broadcast_arrays(low, high, 0 * x, (low + high) / 2, x[:, :1])])
    choice = np.where(
        random.random((SPECIAL, 1)) < SAME_KIND_SHARE,
        random.integers(len(kinds), size=(SPECIAL, 1)),
        random.integers(len(kinds), size=shape),
    )
    return np.take_along_axis(kinds, choice[None], axis=0)[0]


def _snapped(x: np.ndarray, width: np.ndarray) -> Iterator[np.ndarray]:
    yield x
    for digits in SNAP_DIGITS:
        unit = 10.0 ** (np.floor(np.log10(np.where(width > 0, width, 1))) - digits)
        yield np.round(x / unit) * unit
    if x.shape[1] <= MAX_PAIRED:
        near = np.abs(x[:, :, None] - x[:, None, :]) <= NEAR_SHARE * width
        yield np.take_along_axis(x, np.argmax(near, axis=2), axis=1)


def candidates(
    fun: Callable[[Any], Any], low: np.ndarray, high: np.ndarray, known: np.ndarray, seed: int
) -> Iterator[np.ndarray]:
    """Batches of points to try, for a function of one vector. Some may lie a little outside the bounds.

    `known` is a point at which the function is known to end.
    """
    random, dtype = np.random.default_rng(seed), jnp.result_type(float)
    yield _special(low, high, random)
    margins, count = _margins(fun, low.astype(dtype))
    if not count:
        return
    width = (high - low).astype(dtype)
    sloped = BoundedFunction(
        jax.value_and_grad(lambda x, hazard: margins(x)[hazard]), (known, np.int32(0)), STARTS * ITERATIONS
    )

    def descend(x: jax.Array, hazard: jax.Array, stride: jax.Array) -> jax.Array:
        def step(x: jax.Array, _: Any) -> tuple[jax.Array, jax.Array]:
            (margin, slope), finished = sloped(x, hazard)
            # A coordinate that is held at its bound takes no share of the step.
            held = ((x <= low.astype(dtype)) & (margin * slope > 0)) | (
                (x >= high.astype(dtype)) & (margin * slope < 0)
            )
            slope = jnp.where(held, 0, slope * width)
            moved = jnp.clip(
                x - stride * margin * slope * width / jnp.sum(slope**2), low.astype(dtype), high.astype(dtype)
            )
            x = jnp.where(finished & jnp.all(jnp.isfinite(moved)), moved, x)
            return x, x

        return jax.lax.scan(step, x, length=ITERATIONS)[1]

    @jax.jit
    def descend_all(starts: jax.Array, hazard: jax.Array, strides: jax.Array) -> jax.Array:
        if sloped.may_run_away:
            return jax.lax.map(lambda pair: descend(pair[0], hazard, pair[1]), (starts, strides))
        return jax.vmap(descend, (0, None, 0))(starts, hazard, strides)

    for hazard in random.permutation(count)[:MAX_HAZARDS].astype(np.int32):
        check_deadline()
        starts = random.uniform(low, high, (STARTS, len(low))).astype(dtype)
        strides = np.resize(
            np.array([1, 2], dtype), STARTS
        )  # twice the step lands on a double root, as of a squared distance
        visited = np.asarray(descend_all(starts, hazard, strides), np.float64)[:, KEPT_ITERATIONS]
        yield np.concatenate(list(_snapped(visited.reshape(-1, len(low)), high - low)))
