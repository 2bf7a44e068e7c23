"""Messages for gradients that are right but useless."""

import math
from typing import NamedTuple

from ..enums import Kind, Severity
from ..evidence.misleading import Chaos, MovingSwitch, Switch
from ..finding import Finding
from ..phrases import at, listed, starting_with
from ..scalars import number, show
from .dispatch import to_finding
from .place import at_place


class _SwitchWords(NamedTuple):
    """What the gradient misses, what the operation does (with a place for the leaves), and the fix."""

    missed: str
    does: str
    fix: str


_SCORE = (
    "use a score-function (REINFORCE) gradient: put lax.stop_gradient on the samples, and weigh the gradient of their "
    "log-density by their loss minus its mean."
)
_SWITCHES = {
    Switch.TIME: _SwitchWords(
        "a switch that moves",
        "switches at a time that moves with {}, and the loss jumps whenever that time moves by a step.",
        "Make the time of the switch differentiable: interpolate to the moment at which its condition turns, and split "
        "the step there, or use a solver that finds events. Or make the switch smooth, with a spring for a contact or "
        "a sigmoid for a gate. A smaller time step doesn't help.",
    ),
    Switch.ACCEPTANCE: _SwitchWords(
        "which samples are chosen",
        "chooses among random values. The choices change with {}, and the loss jumps whenever one does.",
        "If this accepts or rejects proposals, draw without rejection where you can, as jax.random.truncated_normal "
        f"and an inverse CDF do. Otherwise {_SCORE} More samples don't help.",
    ),
    Switch.THRESHOLD: _SwitchWords(
        "the samples that cross a threshold",
        "tests many samples. They cross its threshold with a change of {}, and the loss jumps whenever one does.",
        "Smooth the step: weigh its two sides by `jax.nn.sigmoid((value - threshold) / width)`, with a width that "
        f"spans many samples. For no bias at all, {_SCORE} More samples don't help.",
    ),
    Switch.EDGE: _SwitchWords(
        "an edge that moves",
        "draws a hard edge that moves with {}, and the loss jumps whenever it passes a point of the grid.",
        "Give the points at the edge a share of both sides: weigh them by `jax.nn.sigmoid(distance / width)`, with the "
        "signed distance to the edge and a width of about one cell. A finer grid doesn't help.",
    ),
    Switch.BIN: _SwitchWords(
        "the values that change bins",
        "puts many values into bins. They move with {}, and the loss jumps whenever one enters another bin.",
        "Share each value between its two nearest bins, in proportion to how near it is, or read between the bins "
        "with jnp.interp. For a quantiser, let the gradient go around it: `x + jax.lax.stop_gradient(rounded - x)`. "
        "Finer bins don't help.",
    ),
}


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
    words = _SWITCHES[found.switch]
    cause = (
        f"{starting_with(found.place.operation)} {words.does.format(listed(found.leaves))} The gradient is right "
        f"between the jumps, and leaves them out. {subject}, the gradient is {show(found.gradient, 3)}, but the slope "
        f"over ±{step} is {show(found.slope, 3)}."
    )
    fix = words.fix
    if found.place.library_frames:
        fix = (
            "That line is the library's, so look for a smooth option or variant of this call. Or take the slope for "
            f"{listed(found.leaves)} from finite differences, over steps of about that size."
        )
    finding = Finding(
        Kind.MISLEADING,
        cause,
        fix,
        severity=Severity.WARNING,
        title=f"The gradient of {listed(found.leaves)} misses {words.missed}",
        leaves=list(found.leaves),
        details={"analytic": number(found.gradient), "numeric": number(found.slope), "step": number(found.step)},
    )
    return at_place(found.place, finding)
