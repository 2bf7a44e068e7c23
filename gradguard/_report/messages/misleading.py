"""Messages for gradients that are right but useless."""

import math

from ..enums import Kind, Severity
from ..evidence.misleading import Chaos, MovingSwitch
from ..finding import Finding
from ..phrases import at, listed, starting_with
from ..scalars import number, show
from .dispatch import to_finding
from .place import at_place


@to_finding.register
def chaos(found: Chaos) -> Finding:
    digits = 2 + max(math.ceil(-math.log10(found.rate - 1)), 1)  # so that 1.00045 isn't shown as 1.0
    cause = (
        f"This loop is chaotic: a small change grows {found.rate:.{digits}g}× a step, while the state stays bounded. "
        f"The gradient means something for about {found.horizon:,} steps, in which a change of {found.step:.0%} grows "
        f"as large as the state, and the loop takes {found.length:,}. For such a change the gradient predicts that "
        f"the loss moves by {show(found.promised, 3)}, and it moves by {show(found.real, 3)}."
    )
    fix = (
        f"Differentiate through at most {found.horizon:,} steps at a time: shorten the rollout, restart it from data "
        "(multiple shooting), or put lax.stop_gradient on the state between windows. For a long-time average, use "
        "finite differences over many starts, or a shadowing method. Clipping hides the size, and leaves the direction "
        "as random as it is."
    )
    finding = Finding(
        Kind.MISLEADING,
        cause,
        fix,
        severity=Severity.WARNING,
        title=f"Chaos makes the gradient of {listed(found.leaves)} useless",
        leaves=list(found.leaves),
        details={"rate": number(found.rate), "horizon": found.horizon, "length": found.length},
    )
    return at_place(found.place, finding)


@to_finding.register
def moving_switch(found: MovingSwitch) -> Finding:
    if found.element is None:
        subject, step = f"Moving all of {listed(found.probed)} uphill", f"{100 * found.step:.3g}% of each entry"
    else:
        subject, step = f"For {listed(found.probed)}{at(found.element)}", show(found.step, 3)
    cause = (
        f"{starting_with(found.place.operation)} switches at a time that moves with {listed(found.leaves)}, and the "
        "loss jumps whenever that time moves by a step. The gradient is right between the jumps, and leaves them out. "
        f"{subject}, the gradient is {show(found.gradient, 3)}, but the slope over ±{step} is {show(found.slope, 3)}."
    )
    fix = (
        "Make the time of the switch differentiable: interpolate to the moment at which its condition turns, and split "
        "the step there, or use a solver that finds events. Or make the switch smooth, with a spring for a contact or "
        "a sigmoid for a gate. A smaller time step doesn't help."
    )
    finding = Finding(
        Kind.MISLEADING,
        cause,
        fix,
        severity=Severity.WARNING,
        title=f"The gradient of {listed(found.leaves)} misses a switch that moves",
        leaves=list(found.leaves),
        details={"analytic": number(found.gradient), "numeric": number(found.slope), "step": number(found.step)},
    )
    return at_place(found.place, finding)
