"""The search for a step length at which the samples around a singular point show the derivative's limit.

Strong zeros alone can be wrong: in `sqrt(x) ** 2` at 0 they give 0 * inf = 0, but the slope is 1. So the derivative is
also sampled on a line through the inputs. No one step length suits all functions, and the search has three phases:

1. The *ordinary* steps are tried in turn, until each entry has a value.
2. The *shortest* step shows whether those passed over something, as they do for a function of lengths in metres that
   changes on the scale of atoms. Finite differences are all rounding there, so what it finds is only a *proposal*.
3. The *closer* steps, which lie between the two, confirm a proposal or find what the shortest step couldn't.

The search is one `while` loop, so that the program holds one copy of the derivative. It is traced in the program's own
dtypes, and then runs in 64 bits as a whole.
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
from .differences import check_differences
from .limit_estimate import LimitEstimate, LimitTolerances, estimate_limit
from .limit_rule import SPACING, STEADY, finite_or_zero
from .packing import Packing, map_alike
from .samples import Arrays, LineSums, StrongDerivative, directions, mean_size, promoted
from .shards import Shards
from .storage import Kept32, LineSamples

PLATFORMS_WITH_FLOAT64 = ("cpu", "cuda", "rocm")  # a TPU emulates it, and only for some operations
OFFSETS = (1, SPACING, SPACING**2, -1, -SPACING, -(SPACING**2), 0)  # in steps, in the order of `LineSamples`
NEGLIGIBLE = 5e-3  # `safe_eigh` at a tie is the least accurate of the strong-zero rules, at a tenth of this
ROUNDING_FLOOR = 1e-5  # what float32 leaves in a leaf whose terms cancel, relative to the largest leaf
STEEPER = 10  # a shorter step overrules a value if it finds one this many times as large, or as far from strong zeros'


class SearchSteps(NamedTuple):
    """The step lengths to try in one precision, relative to the size of each entry, and the errors to allow there.

    Attributes:
        closer: The shortest step, and then the closer ones. Each is a pair: the step for the entries that are 0, and
            that for the others. Only a 0 can move by less than its rounding error.
        noise: The relative error of a sample.
        difference: That of a finite difference.
    """

    ordinary: tuple[float, ...]
    noise: float
    difference: float
    closer: tuple[tuple[float, float], ...] = ()


# The first step is well above an epsilon as in `angle + 1e-8`. The second is so short that no ReLU of a large batch
# switches within it. The third is for formulas that cancel badly, such as `(exp(x) - 1 - x) / x ** 2`.
FLOAT64 = SearchSteps(
    ordinary=(1e-6, 1e-9, 1e-3),
    noise=1e-9,
    difference=1e-3,
    closer=((1e-36, 1e-13), (1e-12, 1e-12), *((10.0**-digits, 0) for digits in range(16, 36, 4))),
)
FLOAT32 = SearchSteps(ordinary=(1e-4, 2e-3), noise=1e-6, difference=1e-2)
HALF = SearchSteps(ordinary=(2e-2,), noise=1e-2, difference=5e-2)  # a shorter step would be rounded away


def steps_for(arrays: Sequence[Any]) -> tuple[SearchSteps, float]:
    """The steps for the precision that the device can sample in, and the largest `eps` among a program's arrays."""
    eps = max(float(jnp.finfo(x.dtype).eps) for x in arrays)
    if current_platform() in PLATFORMS_WITH_FLOAT64:
        return FLOAT64, eps
    return HALF if eps > jnp.finfo(jnp.float32).eps else FLOAT32, eps


class _EntryStates(NamedTuple):
    """How far the search has come, for each entry of one packed array.

    Attributes:
        value: The best value so far.
        is_strong: That is the strong-zero derivative's own.
        is_open: Whether to look further.
        diverged: The last step showed divergence.
        is_proposal: The value comes from the shortest step, and no other has confirmed it yet.
    """

    value: Kept32
    is_strong: jax.Array
    is_open: jax.Array
    diverged: jax.Array
    is_proposal: jax.Array


class _SearchCarry(NamedTuple):
    """The carry of the search's loop.

    Attributes:
        attempt: The position of the next step.
        is_too_far: An ordinary step has passed over a change of the function, which no epsilon explains.
    """

    attempt: jax.Array
    is_too_far: jax.Array
    states: list[_EntryStates]


def find_limits(
    derivative: StrongDerivative,
    operands: list[Any],
    strong: Arrays,
    wanted: Arrays,
    may_have_epsilon: jax.Array,
    shards: Shards,
) -> tuple[Arrays, Arrays]:
    """Find the derivative at the entries `wanted`, given `strong`, the strong-zero derivative at the inputs.

    Returns:
        The derivative, which isn't finite where no right value is found, and flags for where it equals `strong`.
    """
    plan, eps = steps_for([*strong, *(operands[i] for i in derivative.wrt)])
    steps = [*((step, step) for step in plan.ordinary), *plan.closer]
    shortest = len(plan.ordinary)  # the position of the shortest step, if there is one
    packing = Packing(list(map(promoted, strong)))
    # A `while` loop in the user's function might never end at other inputs than their own.
    bounded = BoundedFunction(
        functools.partial(derivative.sample, shards=shards),
        (jnp.float32(0), [jnp.zeros_like(promoted(operands[i])) for i in derivative.wrt], operands),
        runs=len(OFFSETS) * len(FLOAT64.ordinary),
    )

    # The body of a 64-bit call can't close over tracers, so all arrays come in as arguments.
    def search(
        strong: list[Kept32], wanted: Arrays, operands: list[Kept32], bounds: Any, may_have_epsilon: jax.Array
    ) -> Arrays:
        direction = list(map(Kept32.of, directions([x.read() for x in operands], derivative.wrt)))
        typical = packing.pack_scalars(map_alike(mean_size, packing.unpack([x.read() for x in strong])))
        floor = max(ROUNDING_FLOOR, eps) * shards.max([jnp.max(x, initial=0) for x in typical])
        tolerances = LimitTolerances(plan.noise, max(NEGLIGIBLE, 8 * eps), floor)
        has_zeros = shards.any([operands[i].read() == 0 for i in derivative.wrt])

        def goes_on(loop: _SearchCarry) -> jax.Array:
            is_due = (loop.attempt == shortest) & shards.any(wanted)
            has_steps = loop.attempt < jnp.where(has_zeros, len(steps), sum(others > 0 for _, others in steps))
            return has_steps & (is_due | shards.any([state.is_open for state in loop.states]))

        def take_sample(step: jax.Array, lines: list[LineSamples], point: Any) -> tuple[list[LineSamples], LineSums]:
            index, offset = point
            along, at = ([x.read_in_loop(index) for x in arrays] for arrays in (direction, operands))
            along = [d * jnp.where(at[i] == 0, *step).astype(d.dtype) for i, d in zip(derivative.wrt, along)]
            found, finished = bounded(offset, along, at, **bounds)
            if bounded.may_run_away:
                found = jax.tree.map(lambda x: jnp.where(finished, x, jnp.nan), found)
            sample, sums = found
            return [line.with_sample(index, x) for line, x in zip(lines, sample)], sums

        def try_step(loop: _SearchCarry) -> _SearchCarry:
            attempt = loop.attempt
            step, offsets = jnp.asarray(steps, jnp.float32)[attempt], jnp.asarray(OFFSETS, jnp.float32)
            empty = [LineSamples.empty(x.read()) for x in strong]
            lines, sums = lax.scan(functools.partial(take_sample, step), empty, (jnp.arange(len(OFFSETS)), offsets))
            differences = check_differences(sums, offsets, plan.difference)
            # What the shortest step finds is only a proposal, so it needs no confirmation yet.
            differences = differences._replace(confirm=differences.confirm | (attempt == shortest))
            is_too_far = loop.is_too_far | ((attempt < shortest) & differences.skip_something & ~may_have_epsilon)
            # A loop that didn't end at the ordinary steps would use up all its iterations at the others too.
            is_hopeless = differences.refute | ((attempt == shortest - 1) & jnp.isnan(sums.spread[:-1]).all())

            def update(state: _EntryStates, own: Kept32, size: jax.Array, line: LineSamples, is_wanted: Any) -> Any:
                estimate = estimate_limit(own.read(), size, *line.samples(), differences, tolerances)
                negligible = tolerances.around(estimate.value, size)
                overrules = _overrules(estimate, state.value.read(), own.read(), negligible, is_too_far)
                phases = (
                    _after_ordinary_step(state, estimate, attempt == 0, is_hopeless, may_have_epsilon),
                    _after_shortest_step(state, estimate, overrules, is_wanted, has_zeros),
                    _after_closer_step(state, estimate, overrules, differences.confirm),
                )
                return jax.tree.map(functools.partial(lax.select_n, jnp.sign(attempt - shortest) + 1), *phases)

            states = [_update_rows(update, *rows) for rows in zip(loop.states, strong, typical, lines, wanted)]
            is_settled = ~shards.any([state.is_open for state in states])
            return _SearchCarry(jnp.where(is_settled & (attempt < shortest), shortest, attempt + 1), is_too_far, states)

        start = [
            _EntryStates(x, jnp.ones_like(is_open), is_open, jnp.zeros_like(is_open), jnp.zeros_like(is_open))
            for x, is_open in zip(strong, wanted)
        ]
        states = lax.while_loop(goes_on, try_step, _SearchCarry(jnp.int32(0), jnp.bool(False), start)).states
        values = [jnp.where(state.is_proposal, jnp.nan, state.value.read()) for state in states]
        return [*values, *(state.is_strong for state in states)]

    packed = packing.pack(list(map(promoted, strong)))
    args = list(map(Kept32.of, packed)), packing.pack(wanted), list(map(Kept32.of, operands))
    args += {"iterations": bounded.iterations, "consts": bounded.consts}, shards.any([may_have_epsilon])
    results = run_in_float64(search, *args) if plan is FLOAT64 else search(*args)
    return packing.unpack(results[: len(packed)]), packing.unpack(results[len(packed) :])


def _update_rows(update: Callable[..., _EntryStates], state: _EntryStates, *others: Any) -> _EntryStates:
    """Map `update` over the first axis, one row at a time and in place, so its temporaries have the size of a leaf."""

    def update_row(i: jax.Array, state: _EntryStates) -> _EntryStates:
        row = update(*jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, i, keepdims=False), (state, *others)))
        return jax.tree.map(lambda x, new: lax.dynamic_update_index_in_dim(x, new, i, 0), state, row)

    return lax.fori_loop(0, len(state.is_open), update_row, state)


def _overrules(
    estimate: LimitEstimate, old: jax.Array, strong: jax.Array, negligible: jax.Array, is_too_far: jax.Array
) -> jax.Array:
    """Whether a shorter step has found a feature that was too narrow for the ordinary ones, which found `old`.

    A narrow feature is steep. A lesser difference may come from an epsilon or from cancellation, which the ordinary
    steps rightly look past. It counts only if those are known to have been too long.
    """
    new, base = estimate.value, finite_or_zero(strong, jnp)
    is_steeper = jnp.abs(new - base) > STEEPER * finite_or_zero(jnp.abs(old - base), jnp) + negligible
    is_steeper |= jnp.abs(new) > STEEPER * jnp.abs(old) + negligible
    differs = jnp.abs(new - old) > STEADY * jnp.abs(new) + negligible
    return (estimate.is_clear | estimate.is_steady) & (is_steeper | (differs & is_too_far & estimate.is_clear))


def _after_ordinary_step(
    state: _EntryStates,
    estimate: LimitEstimate,
    is_first: jax.Array,
    is_hopeless: jax.Array,
    may_have_epsilon: jax.Array,
) -> _EntryStates:
    """The first step decides, unless a later one finds a limit that it missed, or a value where it had none."""
    value = state.value.read()
    is_better = state.is_open & (is_first | estimate.is_limit | (estimate.is_clear & ~jnp.isfinite(value)))
    # A short step may be smaller than an epsilon, and there strong zeros look right. The long one must still be tried.
    is_final = is_better & estimate.is_clear & (is_first | estimate.is_limit | ~may_have_epsilon)
    # What diverges at two steps is infinite. A longer step could miss that, if its weight in the sum is small.
    is_infinite = state.diverged & estimate.diverges
    return state._replace(
        value=Kept32.of(jnp.where(is_better, estimate.value, value)),
        is_strong=jnp.where(is_better, estimate.is_strong, state.is_strong),
        # What the differences have refuted gets no further step either, at which they might agree by chance.
        is_open=state.is_open & ~is_final & ~is_infinite & ~is_hopeless,
        diverged=estimate.diverges,
    )


def _after_shortest_step(
    state: _EntryStates, estimate: LimitEstimate, overrules: jax.Array, is_wanted: jax.Array, has_zeros: jax.Array
) -> _EntryStates:
    """The shortest step may withdraw a value, since the slope is infinite after all, or propose another.

    The search goes on where it is unclear. If an input has zeros it always does: they have no size that a step could
    be relative to, and a formula that cancels can look flat from so close.
    """
    value = state.value.read()
    is_candidate = is_wanted & (state.is_open | jnp.isfinite(value))
    clearly_diverges = estimate.diverges & estimate.is_regular
    is_infinite = is_candidate & clearly_diverges & ~jnp.isfinite(estimate.value)
    is_proposal = is_candidate & overrules & estimate.is_clear
    return state._replace(
        value=Kept32.of(jnp.where(is_infinite | is_proposal, estimate.value, value)),
        is_strong=state.is_strong & ~is_infinite & ~is_proposal,
        is_open=is_candidate & ~clearly_diverges & (overrules | has_zeros | ~estimate.is_bounded),
        is_proposal=is_proposal,
    )


def _after_closer_step(
    state: _EntryStates, estimate: LimitEstimate, overrules: jax.Array, is_confirmed: jax.Array
) -> _EntryStates:
    value = state.value.read()
    confirms_proposal = estimate.is_clear & (jnp.abs(estimate.value - value) <= STEADY * jnp.abs(value))
    finds_another = overrules & jnp.isfinite(estimate.value)
    is_found = state.is_open & is_confirmed & jnp.where(state.is_proposal, confirms_proposal, finds_another)
    return state._replace(
        value=Kept32.of(jnp.where(is_found & ~state.is_proposal, estimate.value, value)),
        is_strong=jnp.where(is_found, estimate.is_strong, state.is_strong),
        is_open=state.is_open & ~is_found,
        is_proposal=state.is_proposal & ~is_found,
    )
