"""From a large step and its patched version to the two versions of an excerpt."""

import dataclasses
from collections.abc import Sequence, Set
from typing import Any, NamedTuple

import jax.numpy as jnp

from ...._calls.subject import Subject
from ...._jaxpr.compile.footprint import work_of, work_of_equation
from ...._jaxpr.interpreter import Interpreter
from ...._jaxpr.rewrite.one_device import is_sharded_by_hand
from ...._jaxpr.sites import HOOK_PRIMITIVES, all_sites
from ...._replay.replay import expression_of
from ...._replay.run import Run
from ...._report import Frame
from .alignment import AFTER, BEFORE, Alignment, Part
from .programs import ExcerptParts, run_of, subject_of, traced_subject, values_in
from .selection import around, of_each_kind

LARGEST_SHARE = 0.5  # of the step's work; a larger excerpt would save too little
QUICK_WORK = 500_000


class StepExcerpt(NamedTuple):
    """The same operations without a patch and with it, the steps that they are from, and each of their changes."""

    before: Subject
    after: Subject
    alignment: Alignment
    changes: Sequence[ExcerptParts]


def excerpt_of(old: Subject, new: Subject, expressions: Set[Frame]) -> StepExcerpt | None:
    """The operations around some `expressions` that a patch is for. None if that would be no help."""
    if not expressions <= set(map(expression_of, all_sites(old.traced.jaxpr))):
        return None  # one is in a derivative rule, and a jaxpr doesn't show what has changed there
    if not _can_be_cut(old) or not _can_be_cut(new):
        return None
    alignment = Alignment(old, new, expressions)
    if not alignment.changes or not _is_small_share(alignment, alignment.changes):
        return None
    surroundings = {change: around(alignment, change) for change in alignment.changes}
    kinds = of_each_kind(alignment, surroundings)
    changes = [ExcerptParts(alignment, [change]) for change in alignment.changes]
    failing = _failing(alignment, changes) if len(kinds) < len(changes) else ()
    parts = set[Part]().union(*(surroundings[next(filter(failing.__contains__, kind), kind[0])] for kind in kinds))
    excerpt = ExcerptParts(alignment, parts)
    if not excerpt.outputs or not _is_small_share(alignment, parts):
        return None
    values = values_in(alignment.versions[AFTER], excerpt.inputs)
    before, after = (subject_of(alignment, side, [excerpt], values) for side in (BEFORE, AFTER))
    return StepExcerpt(before, after, alignment, changes)


def needs_few_inputs(excerpt: Run) -> bool:
    """Whether an excerpt is itself so much work that it is tested at no more inputs than its step would be."""
    return work_of(excerpt.replay.jaxpr) > QUICK_WORK


def as_loss(excerpt: Subject) -> Subject:
    """A loss with the same gradient: the sum of the outputs, weighted by their cotangents."""
    traced, program = excerpt.traced, Interpreter(excerpt.traced.jaxpr)

    def loss(*inputs: Any) -> list[Any]:
        outs = program(*traced.values[: traced.closed], *inputs)
        return [
            sum(jnp.sum(jnp.real(out * weights), dtype=float) for out, weights in zip(outs, excerpt.cotangents or ()))
        ]

    subject = traced_subject(loss, traced.values[traced.closed :], [i - traced.closed for i in excerpt.wrt])
    return dataclasses.replace(subject, cotangents=None)


def _can_be_cut(subject: Subject) -> bool:
    """A graph leaves out the hooks of `gg.stabilize`, which change the derivative."""
    jaxpr = subject.traced.jaxpr
    has_hooks = any(site.name in HOOK_PRIMITIVES and not site.eqn.params["hooks"].observes for site in all_sites(jaxpr))
    is_on_a_mesh = subject.manual_axes or is_sharded_by_hand(jaxpr)
    return not (has_hooks or is_on_a_mesh or subject.failed_call)


def _is_small_share(alignment: Alignment, parts: Sequence[Part] | set[Part]) -> bool:
    work = sum(work_of_equation(node.site.eqn) for part in parts for node in part.nodes[BEFORE])
    return work <= LARGEST_SHARE * sum(work_of_equation(node.site.eqn) for node in alignment.versions[BEFORE].nodes)


def _failing(alignment: Alignment, excerpts: Sequence[ExcerptParts]) -> set[Part]:
    """The changes whose original operations give a NaN or an infinity, in their value or in their derivative."""
    changes = alignment.changes
    slots = sorted({slot for excerpt in excerpts for slot in excerpt.inputs})
    subject = subject_of(alignment, BEFORE, excerpts, values_in(alignment.versions[AFTER], slots))
    by_input = [change for change, excerpt in zip(changes, excerpts) for _ in excerpt.inputs]
    owners = [change for change, excerpt in zip(changes, excerpts) for _ in excerpt.outputs]
    owners += [by_input[i - subject.traced.closed] for i in subject.wrt]
    return {owners[i] for i in run_of(subject).bad}
