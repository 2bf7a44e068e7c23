"""Messages for a watched run: where it went wrong, and what to do about that."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from ..chart import Chart
from ..enums import Kind, Phase, Severity
from ..evidence.nonfinite import MadeByOperation, NonFinite
from ..evidence.origin import (
    Disagreement,
    Divergence,
    Drift,
    GuiltyBatch,
    Instability,
    LossClimb,
    LossSpike,
    MissingConjugate,
    OddEntry,
    Oddity,
    Recovery,
    RunFault,
    Trajectory,
    UnknownOrigin,
    UnsoundState,
)
from ..evidence.proof import ChangeKind, FixVerdict, TruthBasis
from ..evidence.unlocated import NotLocated
from ..finding import Finding
from ..phrases import at, listed
from ..scalars import number, show
from . import divergence, nonfinite, unlocated, unsound
from .dispatch import to_finding

MAX_EXAMPLES = 8  # in a sentence
NEAR_ZERO = 0.05  # a trajectory has reached 0 once it is below this share of its first value
MAX_POINTS = 2000  # of a chart; a longer history is drawn from its end

CONJUGATE_ONCE = (
    "JAX's gradient for a complex parameter is the conjugate of the direction in which the loss grows, and Optax takes "
    "it as it is. Conjugate it exactly once before the update: `grads = jax.tree.map(jnp.conj, grads)`."
)
_DISAGREEMENTS = {
    Disagreement.NO_FAULT: (
        "A rerun of the same step differs: it is healthy. That points to nondeterminism, such as a callback or a "
        "kernel that adds in a varying order, or to faulty hardware."
    ),
    Disagreement.OTHER_NUMBERS: (
        "A rerun of the same step differs: run twice on the same arguments, it gave other numbers. That points to "
        "nondeterminism, such as a callback or a kernel that adds in a varying order, or to faulty hardware."
    ),
    Disagreement.NOT_REPEATED: (
        "A rerun of the step is healthy, but it is not known to be exactly what the run computed. Rounding may explain "
        "that, or a loader that fills its buffer again while a step is still reading it."
    ),
}
_NOT_RECOVERED = {
    Recovery.NO_CURE: "Leaving out a batch is no cure for this, so the run was not rewound.",
    Recovery.NO_ORIGIN: "The run was not rewound, since no guilty batch was found.",
    Recovery.OUT_OF_TRIES: "The run was not rewound, since the tries that recover= allows are used up.",
    Recovery.STATE_REPLACED: (
        "The run was not rewound, since your loop has changed the state or a copy of it after that batch, and a rewind "
        "can't repeat that. Make such changes inside the step."
    ),
    Recovery.SPOILED_ARGUMENT: (
        "The run was not rewound, since an argument is still not finite in the latest step. Your loop may be making it "
        "from a damaged state, which a rewind can't undo."
    ),
    Recovery.PYTHON: (
        "The run was not rewound, since the step's Python code can't be run again. It reads the loss or the state, "
        "makes a part of the state, or gives JAX something that varies besides its arguments as they are. Do that "
        "outside the step, and put gg.watch right around the jitted function."
    ),
    Recovery.LOOP_REACTED: (
        "The run was not rewound, since your loop has read values after that batch, and has changed a number that it "
        "passes, such as the learning rate. Without that batch it might not have. If it follows a fixed schedule, "
        "compute it in the step, or give the schedule to the optimizer."
    ),
    Recovery.NOT_KEPT: (
        "The run was not rewound, since a later batch was too large to keep. Raise gg.configure(max_history_bytes=...)."
    ),
    Recovery.UNLIKE_RUN: "The run was not rewound, since a replay of its steps gives other numbers than it had.",
    Recovery.RUN_ENDED: (
        "The run ended with the damaged state, since it never took a rewound one. To get that, end the loop with "
        "`state = step.settle(state)`."
    ),
}


@to_finding.register
def run_fault(found: RunFault) -> Finding:
    finding = _symptom(found)
    finding.title = f"Step {found.step}: {finding.title}"
    finding.details |= {"step": found.step, "origin": _stored(found)}
    if found.disagreement:
        finding.details["rerun_differs"] = True

    advice = [_advice(found), finding.fix]
    if found.recovery is Recovery.DONE:
        assert isinstance(found.origin, GuiltyBatch)
        left_out = [found.origin.step, *found.origin.others]
        finding.details["left_out"] = left_out
        advice.insert(0, f"The run was rewound, and goes on without {_numbered('batch', 'batches', left_out)}.")
    elif found.recovery:
        advice.append(_NOT_RECOVERED[found.recovery])
    if found.is_logged and isinstance(found.symptom, NonFinite) and found.recovery is not Recovery.PYTHON:
        advice.append("The step's Python code was not run again. To have edits of it tried, jit it or call gg.explain.")
    finding.fix = " ".join(filter(None, advice))
    return finding


def _symptom(found: RunFault) -> Finding:
    """The finding for the failing step itself. It has a fix only if that wouldn't hide the origin."""
    symptom = found.symptom
    if isinstance(symptom, LossClimb):
        assert isinstance(found.origin, Divergence)
        return divergence.climb(symptom, found.origin)
    if isinstance(symptom, LossSpike) and isinstance(found.origin, MissingConjugate):
        cause = f"The loss rose from about {show(symptom.usual, 3)} to {show(symptom.peak, 3)}."
        return Finding(Kind.SPIKE, cause, "", Severity.WARNING, "the loss climbs", frames=list(found.origin.frames))
    if isinstance(symptom, LossSpike):
        cause = (
            f"The loss jumped from about {show(symptom.usual, 3)} to {show(symptom.peak, 3)}, and was still about "
            f"{show(symptom.level, 3)} after {symptom.steps} more steps."
        )
        return Finding(Kind.SPIKE, cause, "", Severity.WARNING, "the loss spiked", frames=list(symptom.frames))
    if isinstance(symptom, NotLocated):
        return unlocated.not_located(symptom)
    if isinstance(found.origin, UnknownOrigin) and found.origin.last_ordinary is None:
        return nonfinite.located(symptom)
    if _is_a_cure(symptom, found):
        finding = nonfinite.located(symptom)
        if _advice(found):
            finding.fix = f"Or mend the line itself. {finding.fix}"
        return finding
    finding = nonfinite.located(dataclasses.replace(symptom, proof=None, root=None, is_healthy_in_64_bits=False))
    finding.fix = ""
    return finding


def _is_a_cure(symptom: NonFinite, found: RunFault) -> bool:
    """Whether the proven fix for the failing line is worth offering, though the run's origin lies elsewhere.

    A clamp or a wider dtype would only let the run go on with a damaged state. But a stable form of a formula is right
    whatever reaches it, and so is a safe derivative at a singular point that one example sits on.
    """
    proof = symptom.proof
    if proof is None or proof.judgement is None or not proof.is_finite:
        return False
    if proof.change.kind is ChangeKind.FORM:
        return proof.judgement.result is FixVerdict.RIGHT
    is_own_batch = isinstance(found.origin, GuiltyBatch) and found.origin.step == found.step
    is_in_a_slope = isinstance(symptom.origin, MadeByOperation) and symptom.origin.phase == Phase.BACKWARD
    sets_the_slope = proof.change.kind is ChangeKind.FUNCTION or proof.judgement.basis is TruthBasis.LIMIT
    return is_own_batch and is_in_a_slope and sets_the_slope and proof.judgement.result.is_proven


def _stored(found: RunFault) -> dict[str, Any]:
    """The finding's `details["origin"]`."""
    origin = found.origin
    stored: dict[str, Any] = {"kind": "unknown", "step": None, "examples": [], "leaves": []}
    if isinstance(origin, GuiltyBatch):
        stored |= {"kind": "batch", "step": origin.step, "examples": list(origin.examples)}
        stored |= {"leaves": list(origin.leaves), "other_steps": list(origin.others)}
        if entry := origin.odd_entry:
            stored["feature"] = {
                "input": entry.name,
                "element": list(entry.element),
                "value": number(entry.value),
            }
        text = _batch(origin)
    elif isinstance(origin, Drift):
        trajectory = origin.trajectories[0]
        stored |= {"kind": "drift", "step": trajectory.steps[0], "leaves": [each.name for each in origin.trajectories]}
        first, last = trajectory.values[0], trajectory.values[-1]
        stored |= {"element": list(trajectory.element), "values": [number(first), number(last)]}
        text = _drift(origin)
    elif isinstance(origin, Divergence):
        stored |= divergence.stored(origin)
        text = divergence.text(origin)
    elif isinstance(origin, UnsoundState):
        stored |= unsound.stored(origin)
        text = f"{unsound.text(origin)} With sound values in their place, the failing step is finite."
    elif isinstance(origin, Instability):
        stored |= {"kind": "unstable", "step": origin.step, "leaves": list(origin.leaves), "factor": origin.factor}
        text = _instability(origin)
    elif isinstance(origin, MissingConjugate):
        stored |= {"kind": "conjugate", "step": origin.replayed[0], "leaves": list(origin.leaves)}
        stored["factor"] = origin.factor
        text = _conjugate(origin)
    else:
        text = _unknown(origin, found.step)
        if origin.last_ordinary is not None:
            text += f" The loss had blown up before this step, and was last ordinary at step {origin.last_ordinary}."
    if found.disagreement:
        text += f" {_DISAGREEMENTS[found.disagreement]}"
    return stored | {"text": text}


def _numbered(one: str, many: str, numbers: Sequence[int]) -> str:
    return f"{one if len(numbers) == 1 else many} {listed(list(map(str, numbers)), MAX_EXAMPLES)}"


def _batch(origin: GuiltyBatch) -> str:
    if origin.is_whole:
        sentences = [f"Batch {origin.step}, all {len(origin.examples)} examples."]
    elif origin.examples:
        sentences = [f"Batch {origin.step}, {_numbered('example', 'examples', origin.examples)}."]
    else:
        sentences = [f"Batch {origin.step}. The harm was not narrowed down to a few examples."]
    if origin.odd_entry:
        sentences.append(_odd_entry(origin.odd_entry))
    if origin.leaves and origin.move_ratio is not None and math.isfinite(origin.move_ratio):
        times = _times(origin.move_ratio)
        sentences.append(f"It moved {origin.leaves[0]} {times} times as far as an ordinary batch does.")
    if origin.others:
        others = _numbered("batch", "batches", origin.others)
        sentences.append(f"Replayed with ordinary batches in the place of it and of {others}, the run stays healthy.")
    else:
        sentences.append("Replayed with an ordinary batch in its place, the run stays healthy.")
    return " ".join(sentences)


def _times(ratio: float) -> str:
    return f"{float(f'{ratio:.2g}'):,.0f}" if ratio < 1e6 else f"{ratio:.0e}"


def _odd_entry(entry: OddEntry) -> str:
    if entry.oddity is Oddity.ZEROS:
        return f"{entry.name}{at(entry.element)} is all zeros, as no other example is."
    value, least, most = (x if isinstance(x, int) else show(x) for x in (entry.value, entry.least, entry.most))
    if entry.oddity is Oddity.NOT_FINITE:
        return f"{entry.name} is {value}{at(entry.element)}."
    usual = f"all have {least}" if entry.least == entry.most else f"have {least} to {most}"
    return f"{entry.name} is {value}{at(entry.element)}, where other examples {usual}."


def _trajectory(trajectory: Trajectory) -> str:
    first, last = trajectory.values[0], trajectory.values[-1]
    verb, steps = "fell" if last < first else "rose", trajectory.steps[-1] - trajectory.steps[0]
    way = f"{verb} from {show(first, 3)} to {show(last, 3)} over {steps} steps"
    if not trajectory.is_alone:
        return f"{trajectory.name} moved as a whole. Its entry{at(trajectory.element)} {way}."
    thrown = "" if trajectory.thrown_to is None else f", and was then thrown to {show(trajectory.thrown_to, 3)}"
    return f"{trajectory.name}{at(trajectory.element)} {way}{thrown}."


def _drift(origin: Drift) -> str:
    first, *others = origin.trajectories
    sentences = [_trajectory(first)]
    if others:
        sentences.append(f"{listed([trajectory.name for trajectory in others])} drifted too.")
    values = "their values" if others else "its value"
    sentences.append(f"With {values} from step {origin.restored_from}, the failing step is finite.")
    return " ".join(sentences)


def _instability(origin: Instability) -> str:
    grew = "the parameters blew up"
    if origin.losses:
        grew = "the loss grew from {} to {}".format(*(show(loss, 3) for loss in origin.losses))
    first, last = origin.replayed
    return (
        f"The steps are too large, and no batch is to blame. From step {origin.step} on, {grew}. With updates "
        f"{origin.factor:g} times as large, a replay of steps {first} to {last} stays healthy."
    )


def _conjugate(origin: MissingConjugate) -> str:
    first, last = origin.replayed
    before, after = (show(loss, 3) for loss in origin.losses)
    smaller = "" if origin.factor == 1 else f", and all updates {origin.factor:g} times as large"
    return (
        f"A conjugate is missing, or taken twice: the updates of {listed(origin.leaves)} go uphill in their imaginary "
        f"parts. With those parts flipped{smaller}, a replay of steps {first} to {last} lowers the loss from {before} "
        f"to {after}."
    )


def _unknown(origin: UnknownOrigin, step: int) -> str:
    if origin.reason:
        return f"Unknown: {origin.reason}"
    if origin.since is None:
        return "Unknown."
    steps = f"step {step}" if origin.since == step else f"steps {origin.since} to {step}"
    return f"Unknown: replays of {steps} confirmed no batch, no drifting leaf and no instability."


def _advice(found: RunFault) -> str:
    origin = found.origin
    if isinstance(origin, Drift):
        # Weights grow in healthy training too. If a stable form copes with them, they need no bound.
        has_stable_form = isinstance(found.symptom, NonFinite) and _is_a_cure(found.symptom, found)
        trajectory = origin.trajectories[0]
        return "" if has_stable_form and not trajectory.is_alone else _parameterisation(trajectory, found.symptom)
    if isinstance(origin, Divergence):
        return divergence.advice(origin)
    if isinstance(origin, UnsoundState):
        return unsound.advice(origin)
    if isinstance(origin, Instability):
        where = f"Go back to a checkpoint from before step {origin.step}" if origin.step else "Start again"
        return f"{where}, and use at most {origin.factor:g} times the learning rate that you had there."
    if isinstance(origin, MissingConjugate):
        rate = "" if origin.factor == 1 else f" Also use at most {origin.factor:g} times the learning rate."
        return f"{CONJUGATE_ONCE}{rate}"
    if isinstance(origin, UnknownOrigin) and origin.last_ordinary is not None:
        return f"This line is only where it ended. {_where_to_look(origin.last_ordinary)}"
    if isinstance(origin, UnknownOrigin) and isinstance(found.symptom, LossSpike):
        return _where_to_look(found.step - 1)
    if not isinstance(origin, GuiltyBatch):
        return ""
    if origin.is_whole or not origin.examples:
        what = "the batch"
    elif len(origin.examples) == 1:
        what = "that example"
    else:
        what = "those examples"
    mend = f"Mend or drop {what} where the data is loaded."
    if origin.move_ratio is None:
        return mend
    if origin.odd_entry is None:
        mend = f"Look at {what}, in which no entry stands out. If the data is sound, lower the learning rate."
    return f"{mend} gg.guard(optimizer, spike=10) can skip steps like it."


def _where_to_look(last_ordinary: int) -> str:
    return f"Look at what steps {last_ordinary} and {last_ordinary + 1} were given, and at the learning rate there."


def _parameterisation(trajectory: Trajectory, symptom: NonFinite | NotLocated | LossSpike | LossClimb) -> str:
    """Advice on a parameterisation that can't get to where this entry went."""
    first, last = trajectory.values[0], trajectory.values[-1]
    culprit = symptom.origin if isinstance(symptom, NonFinite) else None
    if isinstance(culprit, MadeByOperation) and culprit.primitive == "cholesky" and len(trajectory.element) >= 2:
        return (
            "Keep it positive definite by its form: train a raw matrix, and use "
            "`raw @ raw.T + 1e-3 * jnp.eye(len(raw))` in its place."
        )
    if not trajectory.is_alone:
        return "Hold it back with weight decay, or bound it by its form, as `limit * jnp.tanh(raw / limit)` does."
    if first > 0 and last < NEAR_ZERO * first and last > -first:
        return "Keep it positive by its form: train a raw value, and use `1e-3 + jax.nn.softplus(raw)` in its place."
    if first < 0 and last > NEAR_ZERO * first and last < -first:
        return "Keep it negative by its form: train a raw value, and use `-1e-3 - jax.nn.softplus(raw)` in its place."
    if abs(first) < 1 and 0.99 <= abs(last) < 1.5:
        return (
            "Keep it below 1 in size by its form: train a raw value, and use `0.999 * jnp.tanh(raw)` in its place, or "
            "`0.999 * jax.nn.sigmoid(raw)` if it is a share."
        )
    if 0 < last < first:
        return (
            "Give it a floor by its form: train a raw value, and use `floor + jax.nn.softplus(raw)` in its place, with "
            "a floor that it had passed."
        )
    return (
        "Bound it by its form: train a raw value, and use `limit * jnp.tanh(raw / limit)` in its place, with a limit "
        "that it had passed. Weight decay also holds it back."
    )


def run_charts(
    found: RunFault, steps: Sequence[int], losses: Sequence[float] | None, sizes: Sequence[float]
) -> list[Chart]:
    """A chart of the run's loss, or else of its state's largest entry, and one of the entry that drifted, if any."""
    origin = found.origin
    labels: dict[type, str] = {LossSpike: "spike", LossClimb: "noticed"}
    marks: list[list[Any]] = [[found.step, labels.get(type(found.symptom), "fails")]]
    if isinstance(origin, GuiltyBatch):
        marks.insert(0, [origin.step, f"origin: batch {origin.step}"])
    elif isinstance(origin, Instability):
        marks.insert(0, [origin.step, "origin: unstable from here"])
    elif isinstance(origin, Drift):
        marks.insert(0, [origin.trajectories[0].steps[0], "origin: drift from here"])
    elif isinstance(origin, Divergence):
        marks.insert(0, [origin.leaves[0].steps[0], "origin: drift from here"])

    def chart(title: str, label: str, x: Sequence[int], y: Sequence[float]) -> Chart:
        return Chart(title, "step", label, list(x[-MAX_POINTS:]), [number(value) for value in y[-MAX_POINTS:]], marks)

    charts = [chart("The run", "loss", steps, losses) if losses else chart("The run", "largest entry", steps, sizes)]
    if isinstance(origin, Drift):
        trajectory = origin.trajectories[0]
        charts.append(chart(f"{trajectory.name}{at(trajectory.element)}", "value", trajectory.steps, trajectory.values))
    if isinstance(origin, Divergence):
        leaf = origin.leaves[0]
        charts.append(chart(leaf.name, "largest magnitude", leaf.steps, leaf.sizes))
    return charts
