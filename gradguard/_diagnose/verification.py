"""What `verify=True` adds: a finite gradient may still be wrong, inaccurate, or right and useless."""

import dataclasses

import numpy as np

from .._replay.run import Run
from .._report.evidence import Chaos, NotConfirmed
from .._verify import Code, Verification, accuracy_of_gradients, verify_gradients
from .misleading import misleading_gradients
from .precision.blame import explain_inaccuracy
from .stages import Stage, Stages
from .wrong.blame import wrong_gradients


def explain_verification(run: Run, stages: Stages, was_refuted: bool) -> None:
    """For a finite run. It is judged as `jit` compiles it.

    Args:
        was_refuted: A verifier has objected to this step. If `jit` gives no cause for that, an eager call may.
    """
    subject, result, accuracy, doubts = run.replay.subject, None, None, []
    with stages.attempt(Stage.VERIFYING):
        run = run if run.compiled else Run(run.replay, compiled=True)
        result, accuracy = verify_gradients(subject.traced, subject.wrt, run.stored_gradients)
        for found in wrong_gradients(subject.traced, subject.wrt, _of_the_formula(result)):
            if isinstance(found, NotConfirmed):
                doubts.append(found)
            else:
                stages.add(found)
    if result is None or accuracy is None:
        return

    spoiled = [name for name, leaf in result.leaves.items() if leaf.code == Code.INACCURATE]
    if was_refuted and not spoiled and result.code != Code.WRONG:
        with stages.attempt(Stage.VERIFYING):
            run = Run(run.replay, compiled=False)
            accuracy = accuracy_of_gradients(subject.traced, subject.wrt, run.stored_gradients)
            spoiled = [name for name, flag in zip(result.leaves, np.asarray(accuracy.is_spoiled)) if flag]

    chaotic: set[str] = set()
    with stages.attempt(Stage.MISLEADING):
        for found in misleading_gradients(subject.traced, subject.wrt, run.gradients):
            stages.add(found)
            chaotic.update(found.leaves if isinstance(found, Chaos) else ())
    # Chaos magnifies every rounding and defeats every difference. Those are its symptoms.
    stages.add_all(doubt for doubt in doubts if not chaotic.issuperset(doubt.leaves))
    if spoiled := [name for name in spoiled if name not in chaotic]:
        explain_inaccuracy(run, accuracy, spoiled, stages)


def _of_the_formula(result: Verification) -> Verification:
    """The result, with the leaves that are only inaccurate taken as right."""

    def of_formula(code: int) -> np.int32:
        return np.int32(Code.RIGHT if code == Code.INACCURATE else code)

    leaves = {name: dataclasses.replace(leaf, code=of_formula(int(leaf.code))) for name, leaf in result.leaves.items()}
    code = max(leaf.code for leaf in leaves.values())
    return dataclasses.replace(result, leaves=leaves, code=code, ok=code == Code.RIGHT)
