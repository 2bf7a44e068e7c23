"""A derivative at a singular point, taken from the points around it.

Strong zeros alone can be wrong: in `sqrt(x) ** 2` at 0 the zero and the infinity come from the same point, and their
product has a limit that neither knows. So the derivative is also sampled on a line through the inputs.

The search is traced in the program's own dtypes, and runs in 64 bits as a whole. It holds one copy of the derivative.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._program.bounded import Bounded, count_iterations
from .._program.calls import lower
from .._program.devices import current_platform
from .._program.float64 import run_in_float64
from .packing import Packing
from .samples import Derivative, Sample, check_differences, promoted, typical_size
from .shards import Shards
from .verdict import SPACING, Tolerances, Verdict, judge

PLATFORMS_WITH_FLOAT64 = ("cpu", "cuda", "rocm")  # a TPU emulates it, and only for some operations
OFFSETS = (0, 1, SPACING, SPACING**2, -1, -SPACING, -(SPACING**2))  # in steps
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
    """For each entry: the best value so far, whether to look further, and whether the last step showed divergence."""

    values: list[jax.Array]
    is_open: list[jax.Array]
    diverged: list[jax.Array]


def limits(derivative: Derivative, wanted: list[jax.Array], shards: Shards) -> list[jax.Array]:
    """The derivative at the entries `wanted`. It isn't finite where no right value is found."""
    strong = derivative.at_inputs()
    eps = max(float(jnp.finfo(x.dtype).eps) for x in [*strong, *(derivative.operands[i] for i in derivative.wrt)])
    has_float64 = current_platform() in PLATFORMS_WITH_FLOAT64
    own_precision = HALF if eps > jnp.finfo(jnp.float32).eps else FLOAT32
    precision = FLOAT64 if has_float64 else own_precision
    sample, operands = _bounded(derivative, shards)

    def search(strong: list[jax.Array], wanted: list[jax.Array], operands: list[Any]) -> list[jax.Array]:
        strong = list(map(promoted, strong))
        packing = Packing(strong)
        typical = packing.pack([jnp.zeros_like(x.real) + typical_size(x) for x in strong])
        strong, wanted = packing.pack(strong), packing.pack(wanted)
        floor = max(ROUNDING_FLOOR, eps) * shards.max([jnp.max(x, initial=0) for x in typical])
        tolerances = Tolerances(precision.noise, max(NEGLIGIBLE, 8 * eps), floor)

        def goes_on(loop: tuple[jax.Array, _Search]) -> jax.Array:
            """Under `vmap` both branches of a `cond` run. It is this test that spares a healthy step the samples."""
            attempt, state = loop
            return (attempt < len(precision.steps)) & shards.any(state.is_open)

        def try_step(loop: tuple[jax.Array, _Search]) -> tuple[jax.Array, _Search]:
            attempt, state = loop
            offsets = jnp.asarray(precision.steps, jnp.float32)[attempt] * np.asarray(OFFSETS, np.float32)
            stacked = lax.map(lambda offset: sample(offset, operands), offsets)
            verdicts, is_refuted = _verdicts(strong, typical, stacked, offsets, precision, tolerances)
            return attempt + 1, _updated(state, verdicts, attempt == 0, is_refuted)

        start = _Search(strong, wanted, [jnp.zeros_like(x) for x in wanted])
        return packing.unpack(lax.while_loop(goes_on, try_step, (jnp.int32(0), start))[1].values)

    return run_in_float64(search, strong, wanted, operands) if has_float64 else search(strong, wanted, operands)


def _bounded(derivative: Derivative, shards: Shards) -> tuple[Callable[[jax.Array, Sequence[Any]], Sample], list[Any]]:
    """`derivative.sample` with bounds on its `while` loops, and its operands. A run that is cut short gives NaN."""
    trees = []

    def flat(offset: jax.Array, *operands: Any) -> list[jax.Array]:
        leaves, tree = jax.tree.flatten(derivative.sample(offset, operands, shards))
        trees.append(tree)
        return leaves

    at_inputs = [jnp.float32(0), *derivative.operands]
    jaxpr, consts = lower(flat, at_inputs)
    program = Bounded(jaxpr, runs=len(OFFSETS) * len(FLOAT64.steps))
    allowance = program.allowance(count_iterations(jaxpr, [*consts, *at_inputs]))

    def sample(offset: jax.Array, operands: Sequence[Any]) -> Sample:
        allowance, *values = operands
        outs, finished = program(allowance, *values[: len(consts)], offset, *values[len(consts) :])
        if program.may_run_away:
            outs = [jnp.where(finished, out, jnp.nan) for out in outs]
        return trees[0].unflatten(outs)

    return sample, [allowance, *consts, *derivative.operands]


def _verdicts(
    strong: list[jax.Array],
    typical: list[jax.Array],
    stacked: Sample,
    offsets: jax.Array,
    precision: Precision,
    tolerances: Tolerances,
) -> tuple[list[Verdict], jax.Array]:
    """A verdict on each array, and whether the function's differences refute its derivative."""
    samples = [jax.tree.map(lambda x, k=k: x[k], stacked) for k in range(len(OFFSETS))]
    centre, ahead, behind = samples[0], samples[1:4], samples[4:]
    confirmed_ahead, refuted_ahead = check_differences(ahead, list(offsets[1:4]), precision.difference)
    confirmed_behind, refuted_behind = check_differences(behind, list(offsets[4:]), precision.difference)
    confirmed = confirmed_ahead | confirmed_behind
    verdicts = []
    for i, own in enumerate(strong):
        sides = [sample.derivative[i] for sample in ahead], [sample.derivative[i] for sample in behind]
        verdicts.append(judge(own, typical[i], centre.derivative[i], *sides, confirmed, tolerances))
    return verdicts, (refuted_ahead | refuted_behind) & ~confirmed


def _updated(state: _Search, verdicts: list[Verdict], is_first: jax.Array, is_refuted: jax.Array) -> _Search:
    """The first step decides, unless a later one finds a limit that it missed, or a value where it had none."""
    values, still_open = [], []
    for value, is_open, diverged, verdict in zip(*state, verdicts):
        is_better = is_first | verdict.is_limit | (verdict.is_clear & ~jnp.isfinite(value))
        values.append(jnp.where(is_open & is_better, verdict.value, value))
        # What diverges at two steps is infinite. A longer step could miss that, if its weight in the sum is small.
        is_infinite = diverged & verdict.diverges
        # What the differences have refuted gets no further step either, at which they might agree by chance.
        still_open.append(is_open & ~(is_better & verdict.is_clear) & ~is_infinite & ~is_refuted)
    return _Search(values, still_open, [verdict.diverges for verdict in verdicts])
