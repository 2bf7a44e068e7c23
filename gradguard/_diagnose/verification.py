"""What `verify=True` adds: a finite gradient may still be wrong, inaccurate, or right and useless."""

import dataclasses
import itertools
from collections.abc import Mapping, Set
from typing import Any, NamedTuple

import numpy as np

from .._calls.subject import Subject
from .._jaxpr.rewrite.one_device import is_sharded_by_hand
from .._replay.float64_run import Float64Run
from .._replay.meshes import OffTheMesh, unsharded
from .._replay.run import Run
from .._replay.unsharded import with_axis_names
from .._report.evidence.misleading import Chaos
from .._report.evidence.verify import VerdictCode
from .._report.evidence.wrong import CutDerivative, DroppedIndex, NotConfirmed, Tie, WrongGradient
from .._verify.result import Accuracy, Verification
from .._verify.verdicts import accuracy_without_jit, verify_gradients
from .fixes.output_errors import coarsest_eps
from .fixes.slopes.differences import has_many_parameters
from .misleading import misleading_gradients
from .precision.blame import explain_inaccuracy
from .stages import Stage, Stages
from .wrong.blame import wrong_gradients
from .wrong.large import decided_by_rules


class ExplainedLeaves(NamedTuple):
    """Leaves whose gradient already has a finding, so that later stages need not report its size.

    Attributes:
        meaningless: Their gradient is mostly rounding error, or comes from chaos.
        wrong_slope: A tie, a cut derivative or an index out of bounds gives them a wrong slope, which is often 0.
    """

    meaningless: Set[str] = frozenset()
    wrong_slope: Set[str] = frozenset()


def explain_verification(run: Run, stages: Stages) -> ExplainedLeaves:
    """Verify the gradient of a run whose numbers are finite, and add what is found to the report.

    The user may or may not compile this loss, and XLA skips some roundings. So the gradient is judged as `jit` gives
    it and, if that is healthy, as an eager call does.
    """
    loss, unfused, subject = None, [], run.replay.subject
    is_on_a_mesh = subject.manual_axes or is_sharded_by_hand(subject.traced.jaxpr)
    with stages.attempt(Stage.VERIFYING):
        if has_many_parameters(subject) and not is_on_a_mesh and (decided := decided_by_rules(run)):
            stages.add_all(decided)
            return ExplainedLeaves()
    with stages.attempt(Stage.VERIFYING):
        if not is_on_a_mesh:
            unfused = (Run(run.replay, compiled=False) if run.compiled else run).stored_gradients
        run = run if run.compiled else Run(run.replay, compiled=True)
        gradients = run.stored_gradients
        loss = unsharded(subject, gradients) if is_on_a_mesh else OffTheMesh(subject, gradients, {})
    if loss is None:
        return ExplainedLeaves()
    return with_axis_names(loss.axes, lambda: _judge(run, loss.subject, loss.gradients, unfused, stages))


def _judge(run: Run, subject: Subject, gradients: list[Any], unfused: list[Any], stages: Stages) -> ExplainedLeaves:
    """`subject` and `gradients` are those of the compiled `run`, in a form that needs no mesh.

    If it never needed one, `unfused` has its gradients with each operation run by itself.
    """
    verified = None
    with stages.attempt(Stage.VERIFYING):
        verified = verify_gradients(subject.traced, subject.wrt, gradients, _in_64_bits(run) if unfused else ())
    if verified is None:
        return ExplainedLeaves()
    result, accuracy = verified

    # In a chaotic function, rounding errors grow and finite differences fail. Only the chaos is then reported.
    chaotic: set[str] = set()
    with stages.attempt(Stage.MISLEADING):
        for found in misleading_gradients(subject.traced, subject.wrt, gradients):
            stages.add(found)
            chaotic.update(found.leaves if isinstance(found, Chaos) else ())
    spoiled, wrong_slope = _spoiled_leaves(subject, accuracy), set[str]()
    if result:
        with stages.attempt(Stage.VERIFYING):
            spoiled = [name for name in spoiled if result.leaves[name].code == VerdictCode.INACCURATE]
            # Rounding and chaos get findings of their own, so the search for a wrong formula leaves their leaves out.
            codes = dict.fromkeys(spoiled, VerdictCode.RIGHT) | dict.fromkeys(chaotic, VerdictCode.CHAOS)
            wrong_slope = _explain_formula(subject, _with_codes(result, codes), chaotic, stages)
            if not spoiled and not chaotic and result.code < VerdictCode.NO_VALUE:
                accuracy = accuracy_without_jit(subject.traced, subject.wrt, gradients, accuracy, unfused)
                if spoiled := _spoiled_leaves(subject, accuracy):
                    run = Run(run.replay, compiled=False)
                    run.drop_tape()
    if spoiled := [name for name in spoiled if name not in chaotic]:
        explain_inaccuracy(run, accuracy, spoiled, stages)
    return ExplainedLeaves(chaotic.union(spoiled), wrong_slope)


def _in_64_bits(run: Run) -> list[Any]:
    """The run's gradients, where they are cheap to get and may well show that it is accurate."""
    is_plain = not any(node.site.name == "while" for node in run.replay.graph.nodes)
    if not is_plain or has_many_parameters(run.replay.subject) or coarsest_eps(run) > np.finfo(np.float32).eps:
        return []
    return [x for i, x in (Float64Run(run).outputs or {}).items() if i >= run.replay.output_count]


def _spoiled_leaves(subject: Subject, accuracy: Accuracy) -> list[str]:
    """Those whose gradient has more rounding error than allowed. `accuracy` leaves out empty leaves."""
    filled = [name for name, i in zip(subject.leaves, subject.wrt) if np.size(subject.traced.values[i])]
    return list(itertools.compress(filled, np.asarray(accuracy.is_spoiled)))


def _explain_formula(subject: Subject, result: Verification, chaotic: set[str], stages: Stages) -> set[str]:
    """Report what makes the formula wrong. Returns the leaves for which that may leave a slope of 0."""
    wrong_slope = set()
    for found in wrong_gradients(subject.traced, subject.wrt, result):
        if not (isinstance(found, NotConfirmed) and chaotic.issuperset(found.leaves)):
            stages.add(found)
        if isinstance(found, WrongGradient) and isinstance(found.culprit, Tie | DroppedIndex | CutDerivative):
            wrong_slope.update(found.leaves)
    return wrong_slope


def _with_codes(result: Verification, codes: Mapping[str, VerdictCode]) -> Verification:
    """The result, with other verdicts for some leaves."""
    leaves = {}
    for name, leaf in result.leaves.items():
        leaves[name] = dataclasses.replace(leaf, code=np.int32(int(codes.get(name, leaf.code))))
    code = max(leaf.code for leaf in leaves.values())
    return dataclasses.replace(result, leaves=leaves, code=code, ok=code == VerdictCode.RIGHT)
