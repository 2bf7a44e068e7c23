"""`gg.audit_step`, and the list of its checks."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

from ..._calls.derivative import check_function
from ..._calls.wrapping import wraps
from ..._checked.selection import Selection, Selector
from ..._delivery.budget import Budget
from ..._delivery.deadline import begin_stage
from ..._report import Report
from ..._watch.watch import WatchedStep
from ..running import Checked, DiagnosisFailed, names_to_skip, run_checks
from . import batch_split, frozen, keys, replicas, slope
from .context import ONE_PROCESS, StepUnderAudit
from .train_step import TrainStep

CHECKS: dict[str, Callable[[StepUnderAudit], Checked]] = {
    "replicas": replicas.replicas,
    "batch_split": batch_split.batch_split,
    "loss_slope": slope.loss_slope,
    "key_reuse": keys.key_reuse,
    "frozen_leaves": frozen.frozen_leaves,
}


def audit_step(
    train_step: Callable[..., Any],
    *,
    loss: Callable[[Any], Any] | None = None,
    frozen: Selection = (),
    skip: Collection[str] = (),
) -> Callable[..., Report]:
    """Make a function that checks a train step for faults that leave it finite, with no reference to compare with.

    ```python
    def loss(w, x):
        return jnp.mean((x @ w - 1) ** 2)

    def train_step(w, x):
        losses, grads = jax.vmap(jax.value_and_grad(loss), (None, 0))(w, x.reshape(4, -1, 2))
        return w - 0.1 * grads.sum(0), losses.mean()   # a sum, and a mean

    report = gg.audit_step(train_step)(jnp.zeros(2), jnp.arange(16.0).reshape(8, 2) / 16)
    assert report.findings[0].details["factor"] == 4
    ```

    Args:
        train_step: Any step that `gg.watch` can replay. Its state is each argument that it returns anew, and each NNX
            object. Prints and checks in it are left out. If it isn't jitted, its Python code may run a few times.
        loss: Picks the loss from the step's result, as for `gg.watch`.
        frozen: Leaves that are meant not to move.
        skip: The names of checks to leave out, of `replicas`, `batch_split`, `loss_slope`, `key_reuse` and
            `frozen_leaves`.

    Returns:
        A function that takes the step's arguments and returns a `Report`, with an `Outcome` for each check. It needs
        concrete arrays, and neither changes nor donates them.
    """
    check_function(train_step)
    if loss is not None and not callable(loss):
        raise TypeError(f"loss must be a function that picks it from the step's result, but got {loss!r}.")
    skip, selector = names_to_skip(skip, CHECKS), Selector(frozen, "frozen")
    step = train_step.__wrapped__ if isinstance(train_step, WatchedStep) else train_step  # pyright: ignore[reportAttributeAccessIssue]

    @wraps(step)
    def audit_fun(*args: Any, **kwargs: Any) -> Report:
        return audit_call(TrainStep(step, loss, args, kwargs), selector, skip)

    return audit_fun


def audit_call(step: TrainStep, frozen: Selector, skip: Collection[str] = (), repeated: Sequence[str] = ()) -> Report:
    """Run the checks on a traced step. `repeated` is as for `StepUnderAudit`."""
    if not step.state:
        raise TypeError(
            "The step returns none of its arguments anew and changes no NNX object, so it has no state to audit. "
            "Pass the function that takes the parameters and returns the new ones."
        )
    audited = StepUnderAudit(step, frozen.among(lambda: [leaf.name for leaf in step.state]), repeated)
    budget = Budget(step.traced.values)
    return run_checks({name: functools.partial(run_check, name, audited, budget) for name in CHECKS}, skip, budget)


def run_check(name: str, audited: StepUnderAudit, budget: Budget) -> Checked:
    """Run one check on a thread of its own, so that it can be given up when the time is spent."""

    def check() -> Checked | None:
        begin_stage("taking the first steps")
        if not audited.first_steps.is_finite:
            return None
        begin_stage(f"running the check {name}")
        return CHECKS[name](audited)

    if (checked := budget.replay(check)) is None:
        raise DiagnosisFailed(audited.why_not_finite(budget), "the step is not finite")
    if audited.has_pmap_of_one_process:
        return checked._replace(note=f"{checked.note}. {ONE_PROCESS}")
    return checked
