"""Fixes are proven: the failing step is replayed with the change, and one that doesn't help is not offered."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend import core

from .._program.bounded import Runaway
from .._program.graph import is_inexact
from .._program.interpreter import Choose, Interpreter, Rule
from .._program.sites import SEALED, Site, all_sites
from .._repair import OWN_RULES, strong_zeros
from .._report import Finding, show
from . import causes
from .nonfinite import Culprit, describe_outputs, locate
from .replay import Replay, Run, Subject
from .walk import NotReproduced

MAX_FAULTS = 3


def _flattened(interpreter: Interpreter, site: Site, args: list[Any]) -> Sequence[Any]:
    """A step of a derivative, with slope 0 where it was singular: that is the safe primitives' convention."""
    (out,) = interpreter.default(site, args)
    given = [jnp.isfinite(x) for x in args if is_inexact(x)]
    return [jnp.where(jnp.isfinite(out) | ~jnp.all(jnp.stack(jnp.broadcast_arrays(True, *given)), axis=0), out, 0)]


class Patches:
    """The changes made so far. A line that is already differentiated, or hidden by a custom rule, is changed last."""

    def __init__(self, subject: Subject, early: Sequence[Choose] = (), late: Sequence[Choose] = ()) -> None:
        self.subject, self.early, self.late = subject, early, late

    def with_remedy(self, culprit: Culprit, remedy: causes.Remedy) -> "Patches":
        place = culprit.finding.frames[:1]
        here = [site for site in all_sites(self.subject.traced.jaxpr) if site.frames[:1] == place]
        targets = [site for site in here if site.name in remedy.rules]
        hidden = any(outer.name in SEALED for site in targets for outer in site.lineage)
        differentiated = any("jvp(" in site.transforms for site in here)

        def early(site: Site) -> Rule | None:
            return remedy.rules.get(site.name) if site.frames[:1] == place else None

        def late(site: Site) -> Rule | None:
            singular = site.name in ("div", "integer_pow", "log", "mul", "pow", "rsqrt")
            if site.frames[:1] != place or not singular or not is_inexact(site.eqn.outvars[0].aval):
                return early(site)
            if culprit.in_slope:
                return _flattened
            return early(site) or (_flattened if differentiated else None)

        if targets and not hidden and not differentiated:
            return Patches(self.subject, [*self.early, early], self.late)
        return Patches(self.subject, self.early, [*self.late, late])

    def replay(self, gradient: bool) -> Replay:
        def any_of(choices: Sequence[Choose]) -> Choose:
            return lambda site: next(filter(None, (choose(site) for choose in choices)), None)

        afterwards = (lambda jaxpr: Interpreter(jaxpr, any_of(self.late))) if self.late else None
        return Replay(self.subject, gradient, any_of(self.early), afterwards)


def _same_loss(before: Run, after: Run) -> bool | None:
    if before.loss is None or after.loss is None:
        return None
    # The slack covers the small shift by which safe_eigh and safe_svd separate tied values.
    return bool(np.isclose(after.loss, before.loss, rtol=1e-3, atol=1e-12))


def _outcome(before: Run, after: Run) -> str:
    same, checked = _same_loss(before, after), "gradient" if after.replay.gradient else "output"
    if same is None:
        return f"finite {checked}"
    loss = (
        "same loss"
        if same
        else f"the {'loss' if before.replay.subject.moving else 'result'} becomes {show(after.loss)}"
    )
    return f"{loss}, finite gradient" if after.replay.gradient else loss


def _offer(finding: Finding, change: str, words: str, before: Run, after: Run, outcome: str) -> None:
    finding.fix = f"{finding.fix} {words} Replayed with it: {outcome}.".strip()
    finding.details["proof"] = {"change": change, "same_loss": _same_loss(before, after), "finite": not after.bad}


def changed_run(run: Run, changed: Replay) -> Run | None:
    """A run of a changed replay, or None if it had to be cut short."""
    try:
        return Run(changed, run.compiled, run.original)
    except Runaway:
        return None


def stabilized_run(run: Run) -> Run | None:
    """The same step as `stabilize` would compute it, or None if that had to be cut short."""

    def afterwards(jaxpr: core.Jaxpr) -> Callable[..., list[Any]]:
        return strong_zeros(jaxpr, lambda site: site.transposed)

    return changed_run(run, Replay(run.replay.subject, run.replay.gradient, OWN_RULES, afterwards))


def _behind(culprit: Culprit, after: Run, seen: Sequence[Finding]) -> Culprit | None:
    """The fault that is left after a fix, if it is another one and not the same trouble moved along."""
    try:
        second = locate(after)
    except NotReproduced:
        return None
    repeated = any(second.finding.frames[:1] == finding.frames[:1] for finding in seen)
    # A saturated value or an exact zero from the fix can break the next operation that uses it.
    graph = after.replay.graph
    made = (slot for node in graph.nodes if node.site.frames[:1] == culprit.finding.frames[:1] for slot in node.outs)
    fed = {node.site.path for node in graph.search(made, True)}
    too_large = second.known in (causes.OVERFLOW, causes.BLOW_UP, causes.GROWTH) or (
        second.site and second.site.name == "exp"
    )
    return None if repeated or (too_large and second.site and second.site.path in fed) else second


def prove(
    run: Run,
    culprit: Culprit,
    gradient: bool,
    report: Callable[[Finding], None],
    patches: Patches | None = None,
    earlier: Sequence[Finding] = (),
) -> None:
    """Add a proven fix to the culprit's finding, and `report` any fault that was hiding behind it.

    `patches` are the fixes of the `earlier` faults, which this one was hiding behind.
    """
    finding, patches = culprit.finding, patches or Patches(run.replay.subject)
    findings = [*earlier, finding]
    remedy = culprit.known and culprit.known.remedy
    if remedy and finding.frames:
        patches = patches.with_remedy(culprit, remedy)
        after = changed_run(run, patches.replay(gradient))
        where = (
            "here"
            if causes.is_direct(finding.operation or "")
            else f"for the {culprit.site and culprit.site.name} inside this call"
        )
        words = (
            f"Use {remedy.name} {where}."
            if not finding.fix
            else f"If such operands are to be expected, use {remedy.name} {where}."
        )
        if after and not after.bad:
            return _offer(finding, remedy.name, words, run, after, _outcome(run, after))
        if after and len(findings) < MAX_FAULTS and (second := _behind(culprit, after, findings)):
            _offer(finding, remedy.name, words, run, after, "this fault is gone, and the next one shows")
            describe_outputs(after, second.finding)
            second.finding.title = f"Behind that, a second fault: {second.finding.title}"
            report(second.finding)
            return prove(after, second, gradient, report, patches, findings)
    only_derivative = finding.phase == "backward" or "masked_by" in finding.details or min(run.bad) >= run.replay.count
    if only_derivative and len(findings) == 1 and (after := stabilized_run(run)) and not after.bad:
        words = "Wrap the loss in gg.stabilize." if not finding.fix else "Or wrap the loss in gg.stabilize."
        return _offer(finding, "gg.stabilize", words, run, after, _outcome(run, after))
    finding.fix = finding.fix or (culprit.known and culprit.known.advice) or "Keep the operands away from this point."
    return None
