"""`gradguard.torch.compare_optimizers`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from ..._calls.derivative import DifferentiatedCall, check_function
from ..._calls.wrapping import wraps
from ..._compare.pair import FORMULAS
from ..._compare.program import Program, trace_subject
from ..._delivery.budget import Budget
from ..._diagnose.entry_points import report_within
from ..._diagnose.stages import Stage, Stages
from ..._report import Outcome, OutcomeStatus, Report
from ..._report.evidence.optimizers import LEAST_STEPS, StepsDiffer, StepsNotCompared
from ..._report.evidence.port import WeightFault, WeightsDiffer
from ..._report.messages import evidence_of, optimizers as words
from .._comparison import WEIGHTS, compare_port
from .._model import TorchModel
from .._reference import TorchReference
from .._side import PortAgreement
from .causes import find_causes
from .optax_side import WideOptax
from .rules import rule_of
from .steps import PairedSteps
from .torch_side import TorchTraining

STEPS = "same steps"  # the name of the check


def compare_optimizers(
    reference: TorchReference,
    loss: Callable[..., Any],
    torch_optimizer: torch.optim.Optimizer,
    optimizer: Any,
    *,
    steps: int = 5,
    scheduler: Any = None,
    before_step: Callable[[], object] | None = None,
    has_aux: bool = False,
) -> Callable[..., Report]:
    """Make a function that tells whether an Optax optimizer takes the same steps as a PyTorch one and, if not, why.

    The models are compared first, as by `gg.compare`. If they agree, PyTorch trains for a few steps on the batch, and
    in each step Optax gets the same weights and gradients. Both run in 64 bits, so there is no tolerance to choose. The
    module, the optimizer and the scheduler are left as they are. A weight with `requires_grad=False` may get a gradient
    in JAX, as long as Optax doesn't move it.

    ```python
    import optax
    import torch
    from gradguard.torch import compare_optimizers, reference

    layer = torch.nn.Linear(3, 8)
    params = {"kernel": layer.weight.detach().numpy().T, "bias": layer.bias.detach().numpy()}

    def loss(params, x):
        return jnp.tanh(x @ params["kernel"] + params["bias"]).mean()

    original = reference(lambda x: layer(x).tanh().mean(), layer)
    adamw = torch.optim.AdamW(layer.parameters(), lr=1e-3)
    report = compare_optimizers(original, loss, adamw, optax.adamw(1e-3))(params, jnp.ones((2, 3)) / 3)
    assert report.findings[0].fix == "Pass weight_decay=0.01."
    ```

    Args:
        reference: The PyTorch model, from `reference`.
        loss: Its port, which takes the weights and then the batch.
        torch_optimizer: An optimizer of the module's parameters that has not taken a step yet.
        optimizer: The Optax transformation. It gets the gradients as `jax.grad` gives them. Of an Equinox model it gets
            the floating-point arrays, and of an NNX model the state of its `nnx.Param`s.
        steps: How many steps to compare. What only happens later, such as the end of a warm-up, isn't seen. It takes 3
            to name a cause.
        scheduler: A new learning-rate scheduler of `torch_optimizer`, which is stepped after each step.
        before_step: Called without arguments between `backward()` and `step()`, as to call `clip_grad_norm_`.
        has_aux: Whether the losses return `(loss, aux)`.

    Returns:
        A function that takes the arguments of `loss` and returns a `Report`, with a check `"same steps"`. That check is
        skipped if the models differ. A `"differs"` finding has the first step that differs, and the settings that
        explain it, if a trial has confirmed them. If no weight moved, or PyTorch's steps weren't finite, there is an
        `"unverified"` finding.

    Raises:
        TypeError: If an argument is of the wrong kind. From the returned function, if an optimizer needs more than the
            gradients, as L-BFGS does.
        ValueError: If `steps` is less than 1. From the returned function, if PyTorch's optimizer or scheduler has taken
            steps already, or doesn't belong to this model.
    """
    check_function(loss)
    if not isinstance(reference, TorchReference):
        raise TypeError(f"The reference must come from gradguard.torch.reference, but got {reference!r:.200}.")
    if reference._module is None:
        raise TypeError("The reference needs the module that is trained: reference(loss, module).")
    if not isinstance(torch_optimizer, torch.optim.Optimizer):
        raise TypeError(f"The third argument must be a torch.optim.Optimizer, but got {torch_optimizer!r:.200}.")
    if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        raise TypeError(f"The fourth argument must be an Optax transformation, but got {optimizer!r:.200}.")
    if scheduler is not None and not callable(getattr(scheduler, "step", None)):
        raise TypeError(f"The scheduler must be PyTorch's, with a method step(), but got {scheduler!r:.200}.")
    if before_step is not None and not callable(before_step):
        raise TypeError(f"before_step must be a function of no arguments, but got {before_step!r:.200}.")
    if not isinstance(steps, int) or steps < 1:
        raise ValueError(f"steps must be a positive integer, but got {steps!r}.")
    training = TorchTraining(torch_optimizer, scheduler, before_step, steps)

    @wraps(loss)
    def compare_fun(*args: Any, **kwargs: Any) -> Report:
        reference._check_arguments((args, kwargs))
        program = Program(trace_subject(loss, 0, has_aux, args, kwargs))
        with reference._model_for(program) as model:
            training.check(model)
            optax = WideOptax(optimizer, DifferentiatedCall(loss, 0, args, kwargs))
            budget = Budget(program.subject.traced.values)
            return report_within(budget, lambda stages: _compare(model, program, training, optax, stages))

    return compare_fun


def _compare(model: TorchModel, program: Program, training: TorchTraining, optax: WideOptax, stages: Stages) -> None:
    agreement = compare_port(model, program, stages)
    report = stages.report
    checks = {each.name: each for each in report.checks}
    check = Outcome(STEPS, OutcomeStatus.SKIPPED, words.MODELS_DIFFER)
    report.checks.append(check)
    if agreement and checks[FORMULAS].status == OutcomeStatus.PASSED:
        frozen = _only_frozen_in_torch(agreement, report)
        if frozen or checks[WEIGHTS].status == OutcomeStatus.PASSED:
            check.note = "it did not finish"
            with stages.attempt(Stage.OPTIMIZERS):
                steps = _compare_steps(agreement, training, optax, check, stages)
                if frozen and steps.freezes_alike:
                    report.findings[:] = [each for each in report.findings if evidence_of(each) is not frozen]
                    checks[WEIGHTS].status = OutcomeStatus.PASSED
    if check.note == words.MODELS_DIFFER and report.ok:
        stages.add(StepsNotCompared(reason=check.note))


def _only_frozen_in_torch(agreement: PortAgreement, report: Report) -> WeightsDiffer | None:
    """The fault that JAX differentiates what PyTorch has frozen, if the weights have no other."""
    pairing = agreement.side.pairing
    if not pairing.trained_in_jax or pairing.lone_leaves or pairing.lone_tensors:
        return None
    faults = [each for each in map(evidence_of, report.findings) if isinstance(each, WeightsDiffer)]
    return faults[0] if [each.fault for each in faults] == [WeightFault.TRAINED_IN_JAX] else None


def _compare_steps(
    agreement: PortAgreement, training: TorchTraining, optax: WideOptax, check: Outcome, stages: Stages
) -> PairedSteps:
    # Optax's clipping lacks the 1e-6 that PyTorch adds to the norm, which is no error. Nor is it one to have ported it.
    steps = PairedSteps(agreement, training, optax, with_clip_epsilon=False)
    without_epsilon = steps.has_met_clip_epsilon
    if steps.differing and without_epsilon:
        as_it_is = PairedSteps(agreement, training, optax, with_clip_epsilon=True)
        if not as_it_is.differing:
            steps, without_epsilon = as_it_is, False

    if steps.differing and _add_difference(steps, training, optax, check, stages):
        return steps
    if steps.count < training.steps or not steps.has_moved:
        check.status = OutcomeStatus.SKIPPED
        check.note = words.non_finite_note(steps.count + 1) if steps.count < training.steps else words.NOTHING_MOVED
        stages.add(StepsNotCompared(reason=check.note))
    else:
        gap, leaves = max(max(each.gaps) for each in steps.histories), len({each.name for each in steps.histories})
        check.status = OutcomeStatus.PASSED
        check.note = words.agreement_note(steps.count, leaves, gap, steps.left_out, without_epsilon)
        if training.before_step and steps.clipping.by == "nothing":
            check.note += f". {words.NEVER_CLIPPED}"
        if steps.is_rate_changing:
            check.note += f". {words.RATE_CHANGING}"
        elif training.scheduler is not None:
            check.note += f". {words.RATE_MAY_CHANGE}"
    return steps


def _add_difference(
    steps: PairedSteps, training: TorchTraining, optax: WideOptax, check: Outcome, stages: Stages
) -> bool:
    """Add the finding. Returns False, and adds none, if the gaps only come from constants rounded to float32."""
    differing = steps.differing
    first = min(each.first_difference for each in differing)
    worst = max(differing, key=lambda each: each.gaps[first])
    leaves = list(dict.fromkeys(each.name for each in differing))
    evidence = StepsDiffer(
        step=first + 1,
        steps=steps.count,
        worst=worst.name,
        gap=worst.gaps[first],
        leaves=leaves,
        unexplained=leaves,
        is_sampled=any(each.sample.size < each.piece.at.size for each in differing),
    )
    check.status, check.note = OutcomeStatus.FAILED, words.difference_note(evidence)
    update = stages.add(evidence)  # now, in case time runs out during the search
    with stages.attempt(Stage.SETTINGS):
        causes, unexplained = find_causes(steps, rule_of(training.optimizer), optax.constants)
        if not causes and not unexplained:
            stages.report.findings.pop()
            return False
        if steps.count >= LEAST_STEPS:
            update(dataclasses.replace(evidence, causes=causes, unexplained=unexplained))
    return True
