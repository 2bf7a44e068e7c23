"""A derivative at a singular point, taken from the points around it.

Strong zeros alone can be wrong: in `sqrt(x) ** 2` at 0 the zero and the infinity come from the same point, and their
product has a limit that neither knows. So the derivative is also sampled on a line through the inputs.

The search is traced in the program's own dtypes, and runs in 64 bits as a whole. It holds one copy of the derivative.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .._float64.primitive import run_in_float64
from .._jaxpr.devices import current_platform
from .._replay.bounded import BoundedFunction
from .packing import Packing, map_alike
from .samples import (
    Derivative,
    Differences,
    Sample,
    check_differences,
    directions,
    finite_or_zero,
    promoted,
    typical_size,
)
from .shards import Shards
from .storage import Line, Narrow
from .verdict import SPACING, STEADY, Tolerances, Verdict, judge

PLATFORMS_WITH_FLOAT64 = ("cpu", "cuda", "rocm")  # a TPU emulates it, and only for some operations
OFFSETS = (1, SPACING, SPACING**2, -1, -SPACING, -(SPACING**2), 0)  # in steps, in the order of a `Line`
NEGLIGIBLE = 5e-3  # `safe_eigh` at a tie is the least accurate of the strong-zero rules, at a tenth of this
ROUNDING_FLOOR = 1e-5  # what float32 leaves in a leaf whose terms cancel, relative to the largest leaf
GREATER = (
    10  # a closer look overrules a result if it is this many times as large, or as far from the strong zeros' result
)


class Step(NamedTuple):
    """How far the entries move: most in proportion to their size, and zeros to the typical size in their leaf, or 1."""

    zeros: float | jax.Array
    others: float | jax.Array


class Precision(NamedTuple):
    """The steps to try, in order, and the relative errors to allow in a sample and in a difference of values.

    Attributes:
        closer: The steps for a function that changes over a far shorter distance than its inputs suggest, as one of
            lengths in metres does on the scale of atoms. The first of them is always taken, to see whether it does.
    """

    steps: tuple[float, ...]
    noise: float
    difference: float
    closer: tuple[Step, ...] = ()


# The first step is well above a guard such as `angle + 1e-8`. The second is so short that no ReLU of a large batch
# switches within it. The third is for formulas that cancel badly, such as `(exp(x) - 1 - x) / x ** 2`.
# The shortest of all shows whether something was missed, but rounding keeps differences from confirming what it finds.
# So the search then comes closer by degrees.
FLOAT64 = Precision(
    steps=(1e-6, 1e-9, 1e-3),
    noise=1e-9,
    difference=1e-3,
    closer=(Step(1e-36, 1e-13), Step(1e-12, 1e-12), *(Step(10.0**-digits, 0) for digits in range(16, 36, 4))),
)
FLOAT32 = Precision(steps=(1e-4, 2e-3), noise=1e-6, difference=1e-2)
HALF = Precision(steps=(2e-2,), noise=1e-2, difference=5e-2)  # a shorter step would be rounded away


def precision_for(arrays: Sequence[Any]) -> tuple[Precision, float]:
    """That of the samples, and the spacing of the numbers in the coarsest of a program's arrays."""
    eps = max(float(jnp.finfo(x.dtype).eps) for x in arrays)
    if current_platform() in PLATFORMS_WITH_FLOAT64:
        return FLOAT64, eps
    return HALF if eps > jnp.finfo(jnp.float32).eps else FLOAT32, eps


class _Search(NamedTuple):
    """The state of the entries of one packed array.

    Attributes:
        value: The best value so far.
        is_strong: That is the strong-zero derivative's own.
        is_open: Whether to look further.
        diverged: The last step showed divergence.
        is_proposal: The value comes from the shortest step, and no other has confirmed it yet.
    """

    value: Narrow
    is_strong: jax.Array
    is_open: jax.Array
    diverged: jax.Array
    is_proposal: jax.Array


class _Loop(NamedTuple):
    """The state of the whole search.

    Attributes:
        attempt: The position of the next step.
        is_too_far: One of the first steps has passed over something that is not a guard.
    """

    attempt: jax.Array
    is_too_far: jax.Array
    states: list[_Search]


def limits(
    derivative: Derivative,
    operands: list[Any],
    strong: list[jax.Array],
    wanted: list[jax.Array],
    may_have_guard: jax.Array,
    shards: Shards,
) -> tuple[list[jax.Array], list[jax.Array]]:
    """The derivative at the entries `wanted`, and where that is `strong`, the strong-zero derivative at the inputs.

    It isn't finite where no right value is found.
    """
    precision, eps = precision_for([*strong, *(operands[i] for i in derivative.wrt)])
    steps = [*(Step(step, step) for step in precision.steps), *precision.closer]
    closest = len(precision.steps)  # the position of the shortest step, if there is one
    sample, extras = _bounded(derivative, operands, shards)

    packing = Packing(list(map(promoted, strong)))

    def search(
        strong: list[Narrow], wanted: list[jax.Array], operands: list[Narrow], extras: Any, may_have_guard: jax.Array
    ) -> list[jax.Array]:
        direction = list(map(Narrow.of, directions([x.read() for x in operands], derivative.wrt)))
        typical = packing.pack_scalars(map_alike(typical_size, packing.unpack([x.read() for x in strong])))
        floor = max(ROUNDING_FLOOR, eps) * shards.max([jnp.max(x, initial=0) for x in typical])
        tolerances = Tolerances(precision.noise, max(NEGLIGIBLE, 8 * eps), floor)

        has_zeros = shards.any([operands[i].read() == 0 for i in derivative.wrt])

        def goes_on(loop: _Loop) -> jax.Array:
            """Under `vmap` both branches of a `cond` run. It is this test that spares a healthy step the samples."""
            is_due = (loop.attempt == closest) & shards.any(wanted)
            has_steps = loop.attempt < jnp.where(has_zeros, len(steps), sum(step.others > 0 for step in steps))
            return has_steps & (is_due | shards.any([state.is_open for state in loop.states]))

        def take_sample(step: Step, lines: list[Line], point: tuple[jax.Array, jax.Array]) -> tuple[list[Line], Sample]:
            index, offset = point
            along, at = ([x.read_in_loop(index) for x in arrays] for arrays in (direction, operands))
            along = [d * jnp.where(at[i] == 0, *step).astype(d.dtype) for i, d in zip(derivative.wrt, along)]
            taken = sample(extras, offset, along, at)
            lines = [line.with_sample(index, x) for line, x in zip(lines, taken.derivative)]
            return lines, taken._replace(derivative=[])

        def try_step(loop: _Loop) -> _Loop:
            attempt = loop.attempt
            step, offsets = Step(*jnp.asarray(steps, jnp.float32)[attempt]), jnp.asarray(OFFSETS, jnp.float32)
            empty = [Line.empty(x.read()) for x in strong]
            lines, sums = lax.scan(functools.partial(take_sample, step), empty, (jnp.arange(len(OFFSETS)), offsets))
            differences = _check_sides(sums, offsets, precision.difference)
            # What the shortest step finds is only a proposal, which a later one has to confirm.
            is_confirmed = differences.confirm | (attempt == closest)
            is_too_far = loop.is_too_far | ((attempt < closest) & differences.skip_something & ~may_have_guard)

            # A loop that ran away at each of the first steps would use up its whole allowance at the others too.
            is_hopeless = differences.refute | ((attempt == closest - 1) & jnp.isnan(sums.spread[:-1]).all())

            def judge_row(state: _Search, own: Narrow, size: jax.Array, line: Line, is_wanted: jax.Array) -> _Search:
                verdict = judge(own.read(), size, *line.samples(), is_confirmed, differences.are_frozen, tolerances)
                negligible = tolerances.around(verdict.value, size)
                is_news = _is_news(state, verdict, own.read(), negligible, is_too_far)
                phases = (
                    _updated(state, verdict, attempt == 0, is_hopeless, may_have_guard),
                    _reviewed(state, verdict, is_news, is_wanted, has_zeros),
                    _replaced(state, verdict, is_news, is_confirmed),
                )
                return jax.tree.map(functools.partial(lax.select_n, jnp.sign(attempt - closest) + 1), *phases)

            states = [_update_rows(judge_row, *rows) for rows in zip(loop.states, strong, typical, lines, wanted)]
            is_settled = ~shards.any([state.is_open for state in states])
            return _Loop(jnp.where(is_settled & (attempt < closest), closest, attempt + 1), is_too_far, states)

        start = [
            _Search(x, jnp.ones_like(is_open), is_open, jnp.zeros_like(is_open), jnp.zeros_like(is_open))
            for x, is_open in zip(strong, wanted)
        ]
        states = lax.while_loop(goes_on, try_step, _Loop(jnp.int32(0), jnp.bool(False), start)).states
        values = [jnp.where(state.is_proposal, jnp.nan, state.value.read()) for state in states]
        return [*values, *(state.is_strong for state in states)]

    packed = packing.pack(list(map(promoted, strong)))
    args = list(map(Narrow.of, packed)), packing.pack(wanted), list(map(Narrow.of, operands))
    args += extras, shards.any([may_have_guard])
    results = run_in_float64(search, *args) if precision is FLOAT64 else search(*args)
    return packing.unpack(results[: len(packed)]), packing.unpack(results[len(packed) :])


def _bounded(derivative: Derivative, operands: list[Any], shards: Shards) -> tuple[Callable[..., Sample], Any]:
    """`derivative.sample` with bounds on its `while` loops, and a further first argument that it needs.

    A run that is cut short gives NaN.
    """
    no_direction = [jnp.zeros_like(promoted(operands[i])) for i in derivative.wrt]
    unbounded = lambda offset, direction, operands: derivative.sample(offset, direction, operands, shards)
    bounded = BoundedFunction(unbounded, (jnp.float32(0), no_direction, operands), len(OFFSETS) * len(FLOAT64.steps))

    def sample(extras: Any, offset: jax.Array, direction: list[jax.Array], operands: list[Any]) -> Sample:
        found, finished = bounded(offset, direction, operands, **extras)
        return jax.tree.map(lambda x: jnp.where(finished, x, jnp.nan), found) if bounded.may_run_away else found

    return sample, {"iterations": bounded.iterations, "consts": bounded.consts}


def _update_rows(update: Callable[..., _Search], state: _Search, *others: Any) -> _Search:
    """One row after another and in place, so that the temporaries of `update` have only the size of a leaf."""

    def update_row(i: jax.Array, state: _Search) -> _Search:
        row = update(*jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, i, keepdims=False), (state, *others)))
        return jax.tree.map(lambda x, new: lax.dynamic_update_index_in_dim(x, new, i, 0), state, row)

    return lax.fori_loop(0, len(state.is_open), update_row, state)


def _check_sides(sums: Sample, offsets: jax.Array, tolerance: float) -> Differences:
    """`check_differences` for both sides at once. It is enough that one confirms."""

    def by_rank(x: jax.Array) -> jax.Array:
        return x[:6].reshape(2, 3).T

    ranked = jax.tree.map(by_rank, sums)
    samples = [jax.tree.map(lambda x, rank=rank: x[rank], ranked) for rank in range(3)]
    sides = check_differences(samples, list(by_rank(offsets)), sums.value[-1], tolerance)
    confirm, refute, are_frozen, skip_something = map(jnp.any, sides)
    return Differences(confirm, refute & ~confirm, are_frozen & ~confirm, skip_something)


def _updated(
    state: _Search, verdict: Verdict, is_first: jax.Array, is_hopeless: jax.Array, may_have_guard: jax.Array
) -> _Search:
    """The first step decides, unless a later one finds a limit that it missed, or a value where it had none."""
    value = state.value.read()
    is_better = state.is_open & (is_first | verdict.is_limit | (verdict.is_clear & ~jnp.isfinite(value)))
    # A short step may lie inside a guard, where strong zeros look right. The long one must still be tried.
    is_final = is_better & verdict.is_clear & (is_first | verdict.is_limit | ~may_have_guard)
    # What diverges at two steps is infinite. A longer step could miss that, if its weight in the sum is small.
    is_infinite = state.diverged & verdict.diverges
    return state._replace(
        value=Narrow.of(jnp.where(is_better, verdict.value, value)),
        is_strong=jnp.where(is_better, verdict.is_strong, state.is_strong),
        # What the differences have refuted gets no further step either, at which they might agree by chance.
        is_open=state.is_open & ~is_final & ~is_infinite & ~is_hopeless,
        diverged=verdict.diverges,
    )


def _is_news(
    state: _Search, verdict: Verdict, strong: jax.Array, negligible: jax.Array, is_too_far: jax.Array
) -> jax.Array:
    """Whether a closer look finds something that was too narrow for the first steps to see.

    What is narrow is steep. A lesser difference may come from a guard or from cancellation, which the first steps
    rightly look past, and counts only if those are known to have been too far out.
    """
    old, new, base = state.value.read(), verdict.value, finite_or_zero(strong)
    is_steeper = jnp.abs(new - base) > GREATER * finite_or_zero(jnp.abs(old - base)) + negligible
    is_steeper |= jnp.abs(new) > GREATER * jnp.abs(old) + negligible
    differs = jnp.abs(new - old) > STEADY * jnp.abs(new) + negligible
    return (verdict.is_clear | verdict.is_steady) & (is_steeper | (differs & is_too_far & verdict.is_clear))


def _reviewed(
    state: _Search, verdict: Verdict, is_news: jax.Array, is_wanted: jax.Array, has_zeros: jax.Array
) -> _Search:
    """After the shortest step, which may withdraw a value.

    The search goes on where it is unclear. With zeros it always does, since they have no size to go by, and a formula
    that cancels can look flat from so close.
    """
    value = state.value.read()
    is_candidate = is_wanted & (state.is_open | jnp.isfinite(value))
    has_law = verdict.diverges & verdict.is_lawful
    is_infinite = is_candidate & has_law & ~jnp.isfinite(verdict.value)
    is_proposal = is_candidate & is_news & verdict.is_clear
    return state._replace(
        value=Narrow.of(jnp.where(is_infinite | is_proposal, verdict.value, value)),
        is_strong=state.is_strong & ~is_infinite & ~is_proposal,
        is_open=is_candidate & ~has_law & (is_news | has_zeros | ~verdict.is_bounded),
        is_proposal=is_proposal,
    )


def _replaced(state: _Search, verdict: Verdict, is_news: jax.Array, is_confirmed: jax.Array) -> _Search:
    """After one of the closer steps that follow. It may confirm a proposal, or find what the shortest step couldn't."""
    value = state.value.read()
    agrees = verdict.is_clear & (jnp.abs(verdict.value - value) <= STEADY * jnp.abs(value))
    is_found = (
        state.is_open & is_confirmed & jnp.where(state.is_proposal, agrees, is_news & jnp.isfinite(verdict.value))
    )
    return state._replace(
        value=Narrow.of(jnp.where(is_found & ~state.is_proposal, verdict.value, value)),
        is_strong=jnp.where(is_found, verdict.is_strong, state.is_strong),
        is_open=state.is_open & ~is_found,
        is_proposal=state.is_proposal & ~is_found,
    )
