"""Tests of what a patch would break. It has cured the failing step, but stays in the user's file for every later input.

So the step runs with and without it at other inputs. These are the regressions that it can cause there:

    without the patch     with it
    right                 not finite, or less accurate
    not finite            finite, and not what 64 bits give there or close by

What doesn't depend on the user's program is left to gradguard's own tests: the accuracy of each stable form, and the
second derivatives of `gg.stabilize` and `gg.in_float64`.
"""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._delivery.deadline import check_deadline_together
from ..._float64.widen import FLOAT64_CALL
from ..._jax.arrays import is_inexact
from ..._jax.runtime_errors import is_out_of_memory
from ..._jaxpr.compile.footprint import peak_bytes
from ..._jaxpr.devices import devices_of, is_split
from ..._jaxpr.graph import Graph
from ..._jaxpr.sites import Site
from ..._replay.bounded import Runaway
from ..._replay.replay import Replay, expression_of
from ..._replay.run import Run
from ..._replay.runner import is_quick_to_compile
from ..._report import Frame
from ..._report.evidence.nonfinite import MadeByOperation
from ..._report.evidence.proof import ChangeKind, FixVerdict, Judgement, Regression
from .curvature import curvature_error
from .evaluate import evaluate_trial, is_undefined, spares_the_value, try_to_locate
from .hidden_rounding import lost_epsilon
from .other_inputs import InputGenerator, InputRegion, NewInputs
from .output_errors import UNDERFLOW, FlatOutputs, OutputBlock, OutputErrors, flat_outputs, outputs_of, tolerance_of
from .reference import Float64Programs, Reference
from .rewrites import Candidate
from .trials import FixAttempt

COSTLY_BYTES = 64 << 20
# A point's distance to itself fails at every input, and checking a patch at each then takes several 64-bit runs.
MAX_SINGULAR_INPUTS = 2  # for each region
# A limit is estimated from nearby points, and less well at a random input than at the user's. A wrong slope is mostly
# off by its whole size. So at a singular point, only this many times the usual tolerance refutes a patch.
NEAR_SLACK, FAR_SLACK = 3, 10
FAR_OFF = 1e6  # a relative error that only a true value of about 0 gives
NOISE = 0.25  # an error is rounding if rounding the inputs differently changes the result by this share of it

_KIND_IN = dict.fromkeys(InputRegion, Regression.OTHER_INPUT) | {
    InputRegion.SAME_POINT: Regression.OTHER_ARGUMENTS,
    InputRegion.BESIDE: Regression.BESIDE,
}


class TriedPatch(NamedTuple):
    """Some changes, with the operation that the first is meant to cure and the expression that holds it."""

    candidates: Sequence[Candidate]
    site: Site | None
    expression: Frame | None
    is_masked: bool = False  # its result at the failing input isn't used

    @staticmethod
    def of(attempts: Sequence[FixAttempt]) -> "TriedPatch":
        first = attempts[0].culprit
        is_masked = isinstance(first.evidence.origin, MadeByOperation) and first.evidence.origin.mask is not None
        return TriedPatch([candidate for _, candidate in attempts], first.site, first.expression, is_masked)


def check_for_regressions(
    before: Run, after: Run, patch: TriedPatch, judgement: Judgement, wide: Float64Programs, few: bool = False
) -> Judgement:
    """Test a patch at other inputs. Gives the first regression, or else `judgement`, which is for the failing input.

    Args:
        before: The failing step. It has a gradient if the patched step, `after`, has one.
        few: Try only the inputs that refute the most patches, as for a costly step.
    """
    with np.errstate(all="ignore"):
        return (
            change_of_meaning(before, after)
            or _RegressionSearch(before, after, patch, judgement, wide).run(few or is_costly(before.replay))
            or judgement
        )


def is_costly(replay: Replay) -> bool:
    """Whether a step needs so much memory, or has so many operations, that it is tested at fewer inputs."""
    return not is_quick_to_compile(len(replay.graph.nodes)) or peak_bytes(replay.jaxpr) > COSTLY_BYTES


def _regression(kind: Regression, error: float | None = None) -> Judgement:
    return Judgement(FixVerdict.BREAKS_OTHERS, error, None, kind)


def change_of_meaning(before: Run, after: Run) -> Judgement | None:
    """Whether a patch removes a deliberate rounding or widens a result. 64 bits do so too, and can't show either."""

    def dtypes(replay: Replay) -> list[Any]:
        return [replay.graph.avals[slot].dtype for slot in replay.graph.outputs[: replay.subject.traced.layout.count]]

    if _quantisers(after.replay) < _quantisers(before.replay):
        return _regression(Regression.QUANTISER)
    return _regression(Regression.DTYPE) if dtypes(after.replay) != dtypes(before.replay) else None


def _quantisers(replay: Replay) -> int:
    """How many of the user's expressions are there for the sake of their rounding, as `w.astype(fp8)` is."""
    graph = Graph(replay.subject.traced.jaxpr)
    computing = {expression_of(node.site) for node in graph.nodes if node.name != "convert_element_type"}

    def bits(slot: int) -> float:
        return jnp.finfo(graph.avals[slot].dtype).bits if is_inexact(graph.avals[slot]) else np.nan

    found = set()
    for node in graph.nodes:
        is_rounding = node.name == "reduce_precision"
        if node.name == "convert_element_type" and bits(node.outs[0]) < bits(node.ins[0]):
            # `x.astype(bfloat16).astype(float32)` in one function does nothing but round. If the cast back shares its
            # expression with arithmetic, it is JAX's type promotion, and the user didn't write it.
            users = [user.site for user in graph.consumers.get(node.outs[0], ())]
            is_cast_back = bool(users) and not computing.intersection(map(expression_of, users))
            functions = {(frame.file, frame.function) for site in [node.site, *users] for frame in site.frames[:1]}
            is_rounding = bits(node.outs[0]) <= 8 or (is_cast_back and len(functions) == 1)
        if is_rounding:
            found.add(expression_of(node.site))
    return len(found)


class _RegressionSearch:
    """Runs the original and the patched step at one generated input after another, until the patch does worse."""

    def __init__(self, before: Run, after: Run, patch: TriedPatch, judgement: Judgement, wide: Float64Programs) -> None:
        self._before, self._after, self._patch, self._verdict = before, after, patch, judgement.result
        self._wide, self._tolerance = wide, tolerance_of(before)
        self._restores_epsilon = lost_epsilon(before, patch.expression) is not None
        self._counterparts = counterparts(before.replay, after.replay)
        self._singular_inputs = collections.Counter[InputRegion]()

        replay, first = before.replay, len(before.replay.constants)
        self._parameters = [first + i for i in replay.subject.wrt]
        self._feeding = _feeding(before, patch.expression, self._parameters)
        values = {i: replay.values[i] for i in self._counterparts}
        names = {i: replay.input_name(i) or "" for i in values}
        self._inputs = InputGenerator(values, names, self._feeding, self._parameters)

    def run(self, few: bool) -> Judgement | None:
        if self._before.replay.is_large and all(node.name == FLOAT64_CALL for node in self._after.replay.graph.nodes):
            return None  # the patch runs the whole step in 64 bits, and so does the reference at any input
        for region, arrays in self._inputs.all(few):
            check_deadline_together()
            if found := self._at(region, arrays):
                return found
        return self._in_the_second_derivative()

    def _in_the_second_derivative(self) -> Judgement | None:
        # An identity has the right curvature, unless a `where` takes another branch at this point.
        changes = [each for each in self._patch.candidates if self._patch.is_masked or not each.is_identity]
        if self._verdict is not FixVerdict.RIGHT or all(each.change.kind is ChangeKind.WRAPPER for each in changes):
            return None  # a conventional slope has no true curvature, and wrappers have tests of their own
        values = self._before.replay.values
        positions = self._parameters or [i for i in self._feeding if is_inexact(values[i])]
        moved = [self._counterparts[i] for i in positions if i in self._counterparts]
        error = curvature_error(self._before, self._after, moved) if moved else 0.0
        if error <= self._tolerance:
            return None
        # A solver's rule may have a wrong second derivative everywhere, for which the patch is not to blame.
        elsewhere = self._patched_at(self._inputs.similar())
        if elsewhere and not elsewhere.bad and curvature_error(self._before, elsewhere, moved) > self._tolerance:
            return None
        return _regression(Regression.CURVATURE, error)

    def _at(self, region: InputRegion, arrays: NewInputs) -> Judgement | None:
        old, new = run_at(self._before, arrays), self._patched_at(arrays)
        if old is None or new is None or (old.bad and new.bad):
            return None
        measure = OutputErrors(old, new)
        are_finite = not old.bad and not new.bad
        if are_finite and measure.error_from(lambda block: block.of(measure.before)) <= self._tolerance:
            return None

        truth = self._wide.of(new if self._is_its_own_reference(region) else old)
        if truth.outputs is not None and truth.is_healthy:
            found = self._against_the_truth(old, new, measure, flat_outputs(truth.outputs.values()), region)
        else:
            found = self._without_truth(old, new, region) if old.bad else None
        if found and not new.bad and found.error is not None and self._is_noise(arrays, measure, found.error):
            return None
        return found

    def _is_its_own_reference(self, region: InputRegion) -> bool:
        """Whether the truth is the patched step in 64 bits, and not the original in 64 bits.

        The original can be wrong even there: `1 - cos(x)` is 0 at 1e-8, and a float16 epsilon is lost in tracing. At
        ordinary inputs the original is still used, to show that an edit which should keep the formula really does.
        """
        is_identity = all(candidate.is_identity for candidate in self._patch.candidates)
        return self._restores_epsilon or (is_identity and region is not InputRegion.ORDINARY)

    def _patched_at(self, arrays: NewInputs) -> Run | None:
        return run_at(self._after, {self._counterparts[i]: array for i, array in arrays.items()})

    def _against_the_truth(
        self, old: Run, new: Run, measure: OutputErrors, truth: FlatOutputs, region: InputRegion
    ) -> Judgement | None:
        if new.bad:
            was_right = OutputErrors(old, old).error_from(lambda block: block.of(truth)) <= self._tolerance
            return _regression(Regression.NEW_FAULT) if was_right else None
        if old.bad and self._verdict in (FixVerdict.KINK, FixVerdict.STEEP) and self._spares_the_value(old):
            return None  # rounding has put the operand on the kink, where the convention holds

        # Where the step was finite, the patch may be twice as far off as the original was. If the patch is its own
        # reference, any error passes there: the accuracy of a stable form is tested once, against mpmath.
        is_own_reference = self._is_its_own_reference(region)

        def compare(block: OutputBlock) -> tuple[np.ndarray, list[np.ndarray]]:
            true = block.of(truth)
            old_gap = np.inf if is_own_reference else np.abs(block.of(measure.before) - true)
            allowed = np.where(block.were_bad, UNDERFLOW, 2 * old_gap)
            return true, [np.fmax(np.abs(block.gap_to(true)) - allowed, 0)]

        (error,) = measure.errors(compare)
        return (
            _regression(_KIND_IN[region] if old.bad else Regression.HEALTHY, error) if error > self._tolerance else None
        )

    def _spares_the_value(self, old: Run) -> bool:
        if old.replay.gradient:
            return not old.bad_values
        culprit = try_to_locate(old)
        return culprit is not None and spares_the_value(old, culprit)

    def _without_truth(self, old: Run, new: Run, region: InputRegion) -> Judgement | None:
        """The step fails in 64 bits too: it is at a singular point, or outside its domain."""
        is_near = region in (InputRegion.SAME_POINT, InputRegion.BESIDE)
        # At a tie of its mask, a guarded operand gives the slope of the branch that is taken, as every `where` does.
        # That convention is held against it only at the user's own singular point.
        is_convention = not is_near and all(each.change.kind is ChangeKind.MASK for each in self._patch.candidates)
        if (is_convention or self._singular_inputs[region] >= MAX_SINGULAR_INPUTS) and self._spares_the_value(old):
            return None
        culprit = try_to_locate(old)
        if culprit is None or (self._verdict is FixVerdict.NO_VALUE and is_undefined(culprit)):
            return None
        self._singular_inputs[region] += 1
        sites = [site for site in (culprit.site, self._patch.site) if site]
        # Far away, two particles may have been drawn at one place. The force between them has no value.
        reference = Reference(self._wide, old, sites, spares_the_value(old, culprit), allows_slope_zero=not is_near)
        judgement = evaluate_trial(old, reference, [FixAttempt(culprit, each) for each in self._patch.candidates], new)
        if judgement.result is FixVerdict.MASKS:
            return _regression(Regression.DOMAIN)
        slack = NEAR_SLACK if is_near else FAR_SLACK
        is_wrong = judgement.result is FixVerdict.WRONG and (judgement.error or 0) > slack * self._tolerance
        is_wrong = is_wrong and not reference.is_at_a_jump
        return _regression(_KIND_IN[region], judgement.error) if is_wrong else None

    def _is_noise(self, arrays: NewInputs, measure: OutputErrors, error: float) -> bool:
        """Whether an error is due to an input that is so badly conditioned that no program would get it right."""
        if error > FAR_OFF:  # the truth is 0, as a uniform density's logarithm is, and what is found may be rounding
            sizes = ([np.abs(x).max(initial=0) for x in each] for each in (measure.found, outputs_of(self._after)))
            if any(0 < here < measure.noise_share * usually for here, usually in zip(*sizes)):
                return True
        perturbed = self._patched_at(self._inputs.perturbed(arrays))
        if perturbed is None or perturbed.bad:
            return False
        outputs = outputs_of(perturbed)
        return measure.error_from(lambda block: block.of(outputs)) > NOISE * min(error, 1)


def run_at(run: Run, arrays: NewInputs) -> Run | None:
    """None if the program refuses these inputs: a loop doesn't end, a solver gives up, or a callback raises."""
    values = list(run.replay.values)
    for i, array in arrays.items():
        values[i] = _like(values[i], array)
    try:
        return run.on(values)
    except (Runaway, jax.errors.JaxRuntimeError) as error:
        if is_out_of_memory(error):
            raise
        return None


def _like(value: Any, array: Any) -> Any:
    """An array with the type and the place of an input, since anything else would compile the step again."""
    aval = jax.typeof(value)
    if is_split(array):  # it was placed as it was drawn
        return array
    array = np.asarray(array).astype(aval.dtype)
    if len(devices_of(value)) > 1:  # `device_put` would have several processes compare their copies, NaN with NaN
        return jax.make_array_from_callback(aval.shape, value.sharding, array.__getitem__)
    if aval.weak_type and not aval.shape:
        return jnp.asarray(array.item())
    return jax.device_put(array, value.sharding) if devices_of(value) and value.committed else array


def counterparts(before: Replay, after: Replay) -> dict[int, int]:
    """For each input of the step that can be redrawn, its position in the patched step.

    The arguments come last in both. An array that the function closes over is found by its identity, and one that it
    makes for itself is no input.
    """
    old, new, subject = before.values, after.values, before.subject
    first = len(before.constants)
    shift, arguments = len(new) - len(old), first + subject.traced.closed
    found = {i: i + shift for i in [*(first + i for i in subject.wrt), *range(arguments, len(old))]}

    closed = range(len(after.constants), len(after.constants) + after.subject.traced.closed)
    used = collections.defaultdict(list)
    for j in closed:
        if after.graph.inputs[j] in after.graph.consumers:
            used[id(after.subject.traced.values[j - closed.start])].append(j)
    owners = collections.Counter(map(id, subject.traced.values[: subject.traced.closed]))
    for i, value in enumerate(subject.traced.values[: subject.traced.closed], first):
        if owners[id(value)] == len(used[id(value)]) == 1:
            found.setdefault(i, used[id(value)][0])
    return found


def _feeding(run: Run, expression: Frame | None, parameters: Sequence[int]) -> dict[int, np.ndarray | bool]:
    """The inputs that an expression depends on. Of a parameter, only the entries whose gradient isn't finite."""
    graph = run.replay.graph
    nodes = list(run.replay.primal_nodes_of(expression))
    nodes = nodes or [node for node in graph.nodes if expression_of(node.site) == expression]
    upstream = graph.upstream(slot for node in nodes for slot in node.ins)
    feeding: dict[int, np.ndarray | bool] = {i: True for i, slot in enumerate(graph.inputs) if slot in upstream}
    if run.bad and not run.bad_values:
        for i, gradient in zip(parameters, run.gradients):
            if i in feeding:
                is_bad = ~np.isfinite(gradient)
                feeding[i] = is_bad if is_bad.any() != is_bad.all() else bool(is_bad.all())  # most leaves need no mask
    return feeding
