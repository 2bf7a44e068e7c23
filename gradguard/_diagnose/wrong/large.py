"""Finding a wrong rule in a large model without verifying all of it.

One run of such a model in 64 bits takes seconds, and the verifier needs hundreds to narrow a gap down to an entry. But
a rule can be tested by itself. That alone proves little, since the model may never use the part of it that is wrong. So
the gradient is also computed without the rule, and a few finite differences show which of the two is off.
"""

import dataclasses
from collections.abc import Sequence

from ..._jax.custom_rules import custom_argument
from ..._jaxpr.graph import Graph, Node
from ..._jaxpr.interpreter import Interpreter, no_rule
from ..._jaxpr.sites import SEALED
from ..._replay.replay import Replay
from ..._replay.run import Run, changed_run
from ..._report.evidence.wrong import NotConfirmed, WrongGradient, WrongRule, WrongValue
from ..._verify.deliberate import deliberate_sites
from ..fixes.output_errors import tolerance_of
from ..fixes.slopes.differences import CLEARLY_WRONG, STEPS, Differences, affordable
from ..fixes.slopes.judge import changed_leaves
from ..fixes.slopes.repair import SlopeFault
from ..fixes.source.file import SourceFiles
from .blame import mistaken_rules

_NOT_TESTED = "the model is large, so its verification stopped at the wrong rule. Verify it again once that is mended"


def decided_by_rules(run: Run) -> list[WrongGradient | NotConfirmed]:
    """The rules that make a run's gradient wrong, and a note on the leaves that they don't spoil. It may be empty."""
    subject = run.replay.subject
    rules = mistaken_rules(subject.traced, subject.wrt)
    if not rules:
        return []
    graph, differences = Graph(subject.traced.jaxpr, SEALED), Differences(run, no_rule)
    is_only_suspect = len(rules) == 1 and not deliberate_sites(subject.traced.jaxpr, subject.wrt)
    confirmed: list[WrongGradient] = []
    for found in rules:
        rule = found.culprit
        assert isinstance(rule, WrongRule | WrongValue)
        calls = SlopeFault(found, subject, graph, SourceFiles()).nodes
        calls = [node for node in calls if list(node.site.frames[:1]) == list(rule.place.frames[:1])]
        leaves = _changed_without(run, calls)
        if leaves is None:
            leaves = _before_wrong_operands(run, graph, calls, rule) if is_only_suspect else []
        groups = [affordable(subject, leaves)] * 2 if leaves else []
        slopes = differences.slopes(differences.inputs_of(run), groups, STEPS[0])
        if groups and any(slope.refutes(run.gradients) for slope in slopes):
            confirmed.append(dataclasses.replace(found, leaves=[subject.leaves[i] for i in leaves]))

    spoiled = {name for found in confirmed for name in found.leaves}
    others = [name for name in subject.leaves if name not in spoiled]
    return [*confirmed, NotConfirmed(others, "not tested", _NOT_TESTED)] if confirmed and others else [*confirmed]


def _changed_without(run: Run, calls: Sequence[Node]) -> list[int] | None:
    """The leaves whose gradient changes if JAX differentiates some custom calls itself. None if it can't."""
    paths = {node.site.path for node in calls}
    try:
        replay = Replay(run.replay.subject, True, lambda site: Interpreter.enter if site.path in paths else None)
    except (TypeError, ValueError, NotImplementedError):  # JAX's ways to refuse, as for a callback or a `while` loop
        return None
    other = changed_run(run, replay)
    return (
        None if other is None or other.bad else changed_leaves(run, other, max(CLEARLY_WRONG, tolerance_of(run) / 10))
    )


def _before_wrong_operands(run: Run, graph: Graph, calls: Sequence[Node], rule: WrongRule | WrongValue) -> list[int]:
    """The leaves that reach an operand for which the rule is wrong."""

    def is_wrong(node: Node, i: int) -> bool:
        return isinstance(rule, WrongValue) or not {f"operand {i}", custom_argument(node.site.eqn, i)}.isdisjoint(
            rule.arguments
        )

    operands = [slot for node in calls for i, slot in enumerate(node.ins) if is_wrong(node, i)]
    before = graph.upstream(operands, graph.smooth)
    return [leaf for leaf, i in enumerate(run.replay.subject.wrt) if graph.inputs[i] in before]
