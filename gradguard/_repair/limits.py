"""A derivative at a singular point, taken from the points around it.

Strong zeros alone can be wrong: in `sqrt(x) ** 2` at 0 the zero and the infinity come from the same point, and their
product has a limit that neither knows. So the derivative is also sampled on a line through the inputs.

The search is traced in the program's own dtypes, and runs in 64 bits as a whole. It holds one copy of the derivative.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._program.bounded import Bounded, count_iterations
from .._program.calls import lower
from .._program.devices import current_platform
from .._program.float64 import run_in_float64
from .packing import Packing, map_alike
from .samples import Derivative, Sample, check_differences, promoted, typical_size
from .shards import Shards
from .storage import Line, Narrow
from .verdict import SPACING, Tolerances, Verdict, judge

PLATFORMS_WITH_FLOAT64 = ("cpu", "cuda", "rocm")  # a TPU emulates it, and only for some operations
OFFSETS = (1, SPACING, SPACING**2, -1, -SPACING, -(SPACING**2), 0)  # in steps, in the order of a `Line`
NEGLIGIBLE = 5e-3  # `safe_eigh` at a tie is the least accurate of the strong-zero rules, at a tenth of this
ROUNDING_FLOOR = 1e-5  # what float32 leaves in a leaf whose terms cancel, relative to the largest leaf


class Precision(NamedTuple):
    """The steps to try, in order, and the relative errors to allow in a sample and in a difference of values."""

    steps: tuple[float, ...]
    noise: float
    difference: float


# The first step is well above a guard such as `angle + 1e-8`. The second is so short that no ReLU of a large batch
# switches within it. The third is for formulas that cancel badly, such as `(exp(x) - 1 - x) / x ** 2`.
FLOAT64 = Precision(steps=(1e-6, 1e-9, 1e-3), noise=1e-9, difference=1e-3)
FLOAT32 = Precision(steps=(1e-4, 2e-3), noise=1e-6, difference=1e-2)
HALF = Precision(steps=(2e-2,), noise=1e-2, difference=5e-2)  # a shorter step would be rounded away


class _Search(NamedTuple):
    """The state of the entries of one packed array.

    Attributes:
        value: The best value so far.
        is_strong: That is the strong-zero derivative's own.
        is_open: Whether to look further.
        diverged: The last step showed divergence.
    """

    value: Narrow
    is_strong: jax.Array
    is_open: jax.Array
    diverged: jax.Array


def limits(
    derivative: Derivative, strong: list[jax.Array], wanted: list[jax.Array], shards: Shards
) -> tuple[list[jax.Array], list[jax.Array]]:
    """The derivative at the entries `wanted`, and where that is `strong`, the strong-zero derivative at the inputs.

    It isn't finite where no right value is found.
    """
    eps = max(float(jnp.finfo(x.dtype).eps) for x in [*strong, *(derivative.operands[i] for i in derivative.wrt)])
    has_float64 = current_platform() in PLATFORMS_WITH_FLOAT64
    own_precision = HALF if eps > jnp.finfo(jnp.float32).eps else FLOAT32
    precision = FLOAT64 if has_float64 else own_precision
    sample, extras = _bounded(derivative, shards)

    packing = Packing(list(map(promoted, strong)))

    def search(strong: list[Narrow], wanted: list[jax.Array], operands: list[Narrow], extras: Any) -> list[jax.Array]:
        direction = list(map(Narrow.of, derivative.direction([x.read() for x in operands])))
        typical = packing.pack_scalars(map_alike(typical_size, packing.unpack([x.read() for x in strong])))
        floor = max(ROUNDING_FLOOR, eps) * shards.max([jnp.max(x, initial=0) for x in typical])
        tolerances = Tolerances(precision.noise, max(NEGLIGIBLE, 8 * eps), floor)

        def goes_on(loop: tuple[jax.Array, list[_Search]]) -> jax.Array:
            """Under `vmap` both branches of a `cond` run. It is this test that spares a healthy step the samples."""
            attempt, states = loop
            return (attempt < len(precision.steps)) & shards.any([state.is_open for state in states])

        def take_sample(lines: list[Line], point: tuple[jax.Array, jax.Array]) -> tuple[list[Line], Sample]:
            index, offset = point
            along, at = ([x.read_in_loop(index) for x in arrays] for arrays in (direction, operands))
            taken = sample(extras, offset, along, at)
            lines = [line.with_sample(index, x) for line, x in zip(lines, taken.derivative)]
            return lines, taken._replace(derivative=[])

        def try_step(loop: tuple[jax.Array, list[_Search]]) -> tuple[jax.Array, list[_Search]]:
            attempt, states = loop
            offsets = jnp.asarray(precision.steps, jnp.float32)[attempt] * np.asarray(OFFSETS, np.float32)
            empty = [Line.empty(x.read()) for x in strong]
            lines, sums = lax.scan(take_sample, empty, (jnp.arange(len(OFFSETS)), offsets))
            is_confirmed, is_refuted = _check_sides(sums, offsets, precision.difference)

            def judge_row(state: _Search, own: Narrow, size: jax.Array, line: Line) -> _Search:
                verdict = judge(own.read(), size, *line.samples(), is_confirmed, tolerances)
                return _updated(state, verdict, attempt == 0, is_refuted)

            return attempt + 1, [_update_rows(judge_row, *rows) for rows in zip(states, strong, typical, lines)]

        start = [
            _Search(x, jnp.ones_like(is_open), is_open, jnp.zeros_like(is_open)) for x, is_open in zip(strong, wanted)
        ]
        _, states = lax.while_loop(goes_on, try_step, (jnp.int32(0), start))
        return [*(state.value.read() for state in states), *(state.is_strong for state in states)]

    packed = packing.pack(list(map(promoted, strong)))
    args = list(map(Narrow.of, packed)), packing.pack(wanted), list(map(Narrow.of, derivative.operands)), extras
    results = run_in_float64(search, *args) if has_float64 else search(*args)
    return packing.unpack(results[: len(packed)]), packing.unpack(results[len(packed) :])


def _bounded(derivative: Derivative, shards: Shards) -> tuple[Callable[..., Sample], Any]:
    """`derivative.sample` with bounds on its `while` loops, and a further first argument that it needs.

    A run that is cut short gives NaN.
    """
    trees, count = [], len(derivative.wrt)

    def flat(offset: jax.Array, *values: Any) -> list[jax.Array]:
        leaves, tree = jax.tree.flatten(derivative.sample(offset, list(values[:count]), values[count:], shards))
        trees.append(tree)
        return leaves

    no_direction = [jnp.zeros_like(promoted(derivative.operands[i])) for i in derivative.wrt]
    at_inputs = [jnp.float32(0), *no_direction, *derivative.operands]
    jaxpr, consts = lower(flat, at_inputs)
    program = Bounded(jaxpr, runs=len(OFFSETS) * len(FLOAT64.steps))
    allowance = program.allowance(count_iterations(jaxpr, [*consts, *at_inputs]))

    def sample(extras: Any, offset: jax.Array, direction: list[jax.Array], operands: list[Any]) -> Sample:
        allowance, consts = extras
        outs, finished = program(allowance, *consts, offset, *direction, *operands)
        if program.may_run_away:
            outs = [jnp.where(finished, out, jnp.nan) for out in outs]
        return trees[0].unflatten(outs)

    return sample, (allowance, list(consts))


def _update_rows(update: Callable[..., _Search], state: _Search, *others: Any) -> _Search:
    """One row after another and in place, so that the temporaries of `update` have only the size of a leaf."""

    def update_row(i: jax.Array, state: _Search) -> _Search:
        row = update(*jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, i, keepdims=False), (state, *others)))
        return jax.tree.map(lambda x, new: lax.dynamic_update_index_in_dim(x, new, i, 0), state, row)

    return lax.fori_loop(0, len(state.is_open), update_row, state)


def _check_sides(sums: Sample, offsets: jax.Array, tolerance: float) -> tuple[jax.Array, jax.Array]:
    """Whether the function's differences confirm its derivative, and whether they refute it. Both sides go at once."""

    def by_rank(x: jax.Array) -> jax.Array:
        return x[:6].reshape(2, 3).T

    ranked = jax.tree.map(by_rank, sums)
    samples = [jax.tree.map(lambda x, rank=rank: x[rank], ranked) for rank in range(3)]
    confirms, refutes = check_differences(samples, list(by_rank(offsets)), tolerance)
    return confirms.any(), refutes.any() & ~confirms.any()


def _updated(state: _Search, verdict: Verdict, is_first: jax.Array, is_refuted: jax.Array) -> _Search:
    """The first step decides, unless a later one finds a limit that it missed, or a value where it had none."""
    value = state.value.read()
    is_better = state.is_open & (is_first | verdict.is_limit | (verdict.is_clear & ~jnp.isfinite(value)))
    # What diverges at two steps is infinite. A longer step could miss that, if its weight in the sum is small.
    is_infinite = state.diverged & verdict.diverges
    return _Search(
        value=Narrow.of(jnp.where(is_better, verdict.value, value)),
        is_strong=jnp.where(is_better, verdict.is_strong, state.is_strong),
        # What the differences have refuted gets no further step either, at which they might agree by chance.
        is_open=state.is_open & ~(is_better & verdict.is_clear) & ~is_infinite & ~is_refuted,
        diverged=verdict.diverges,
    )
