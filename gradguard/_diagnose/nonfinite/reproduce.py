"""Getting a replay to show a NaN or an infinity, with as little compiling and memory as possible.

A compiled program and the same operations run one at a time round differently, so a fault may show in only one of them.
"""

import dataclasses
from collections.abc import Callable

import jax

from ..._calls.subject import Subject
from ..._jaxpr.finiteness import FINITE, NAN, to_host, worst
from ..._jaxpr.flat import value_and_grads
from ..._jaxpr.interpreter import Interpreter
from ..._jaxpr.rewrite.one_device import uses_mesh
from ..._jaxpr.rewrite.side_effects import quiet_rule
from ..._replay.replay import Replay
from ..._replay.run import Run
from ..._replay.runner import is_quick_to_compile
from ..._report.evidence.nonfinite import Symptom


class NotReproduced(Exception):
    """The NaN or infinity didn't show when the step was run again."""


def look_for_fault(subject: Subject, on_fault: Callable[[Run], None]) -> Run:
    """Run a step that may or may not have a fault.

    If the value itself is bad, the run that is returned is of the value alone, which keeps no residuals. `on_fault`
    gets the run with the gradient before that, since time may run out during the second.
    """
    with_gradient = Replay(subject, gradient=True) if subject.wrt else None
    faulty = None
    if with_gradient and not with_gradient.is_heavy:
        faulty = Run(with_gradient)
        if not faulty.bad_values:
            return faulty
        on_fault(faulty)
    if subject.watched or with_gradient is None:
        run = Run(Replay(subject, gradient=False))
        if run.bad or with_gradient is None:
            return run
    return faulty or Run(with_gradient)


def run_plainly(subject: Subject, eager: bool) -> Symptom | None:
    """Run the step with plain JAX, eagerly or under `jit`, and say what isn't finite. Its `io_callback`s run again."""
    rule = lambda site: None if site.name == "io_callback" else quiet_rule(site)
    # The jaxpr doesn't show what an eager call compiles as one, such as the cast and the product in `x * mask`.
    call = subject.traced.call
    forward = call.run_to_diagnose if eager and call else Interpreter(subject.traced.jaxpr, rule, sealed=True)
    fun = value_and_grads(forward, subject.wrt) if subject.wrt else lambda *values: (forward(*values), [])
    outs, grads = (fun if eager else jax.jit(fun))(*subject.traced.values)
    outputs = [subject.output_name(i) for i, allowed in subject.watched.items() if worst(outs[i]) > allowed]
    leaves = [name for name, grad in zip(subject.leaves, grads) if worst(grad) != FINITE]
    loss = float(to_host(outs[0])) if subject.wrt else None
    if not outputs and not leaves:
        return None
    return Symptom("NaN or Inf", outputs, leaves, loss)


def hidden_by_jit(healthy: Run) -> Run | None:
    """Look for a NaN or inf that an eager call gives, though the compiled program doesn't.

    XLA turns a product with a mask into a select, drops `x - x`, and keeps more digits between fused operations.
    """
    if not healthy.compiled:
        return None
    replay = healthy.replay
    stepwise = Run(replay, compiled=False)
    if not stepwise.bad:
        return None
    # That run has also taken the user's own `jit` calls apart, while an eager call compiles those. So confirm it.
    if not uses_mesh(replay.subject.traced.jaxpr):
        return stepwise if run_plainly(replay.subject, eager=True) else None
    outputs = Interpreter(replay.jaxpr)(*replay.values)  # this needs no mesh to be set
    return stepwise if any(worst(outputs[i]) > stepwise.allowed[i] for i in stepwise.bad) else None


def hidden_by_rounding(subject: Subject) -> Run | None:
    """Look for a NaN or inf that an eager call gives because it computes in NumPy with float64 arguments.

    Under `jit` those arguments are rounded to float32 first, and JAX does the arithmetic.
    """
    old, call = subject.traced, subject.traced.call
    if call is None or not call.has_wider_numpy:
        return None
    new = call.trace_to_diagnose(with_numpy=True)
    if len(new.jaxpr.eqns) == len(old.jaxpr.eqns):
        return None  # NumPy has nothing to do
    wrt = [i + new.closed - old.closed for i in subject.wrt]
    run = look_for_fault(dataclasses.replace(subject, traced=new, wrt=wrt), on_fault=lambda run: None)
    return run if run.bad else None


def reproduce(subject: Subject, seen: Symptom) -> Run:
    """A run that shows the fault which the device has seen. Raises `NotReproduced` if there is none."""
    value_may_be_bad = bool(subject.watched and (seen.outputs or not subject.wrt))
    for gradient, is_worth_trying in ((False, value_may_be_bad), (True, bool(subject.wrt))):
        if not is_worth_trying:
            continue
        replay, stepwise = Replay(subject, gradient), None
        # Running one operation at a time saves compiling, but rounds differently. Here that can be checked against what
        # the device saw, so it is tried first even on a fairly small program.
        if not is_quick_to_compile(len(replay.graph.nodes), cost_of_each=3.5):
            stepwise = Run(replay, compiled=False)
            if stepwise.bad and _agrees(stepwise, seen):
                return stepwise
        compiled = Run(replay, compiled=True)
        if compiled.bad:
            return compiled
        # XLA turns a product with a mask into a select, which hides a NaN that an eager call has seen.
        stepwise = stepwise or Run(replay, compiled=False)
        if stepwise.bad:
            return stepwise
    raise NotReproduced


def _agrees(run: Run, seen: Symptom) -> bool:
    """Whether the same gradients are bad as on the device. If not, other rounding may have made another fault."""
    if not run.replay.gradient or not set(seen.leaves) <= set(run.replay.subject.leaves):
        return True  # there is nothing to compare
    return set(run.bad_leaves) == set(seen.leaves) and bool(run.bad_values) == bool(seen.outputs)


def symptom_of(run: Run) -> Symptom:
    """Describe which of a run's outputs and gradients aren't finite."""
    counts = [(int(mask.sum()), mask.size) for i in run.bad for mask in run.bad_entries_in_parts(i)]
    return Symptom(
        value="NaN" if any(worst(run.stored_output(i)) == NAN for i in run.bad) else "Inf",
        outputs=[run.replay.subject.output_name(i) for i in run.bad_values],
        leaves=run.bad_leaves,
        loss=run.loss,
        entries=(sum(bad for bad, _ in counts), sum(size for _, size in counts)),
    )


def leaves_spoiled_by(run: Run, seen: Symptom | None) -> list[str]:
    """The leaves whose gradient is bad, for a run of a non-finite loss alone.

    If computing the gradient would take much memory, all leaves that the loss depends on are named.
    """
    subject, graph = run.replay.subject, run.replay.graph
    if seen and seen.loss is not None:  # a step that reports its loss has checked its gradients too
        return list(seen.leaves)
    with_gradient = Replay(subject, gradient=True)
    if not with_gradient.is_heavy:
        return Run(with_gradient, compiled=None if run.compiled else False).bad_leaves
    used, arguments = graph.upstream(graph.outputs[:1]), graph.inputs[len(run.replay.constants) :]
    return [name for name, i in zip(subject.leaves, subject.wrt) if arguments[i] in used]
