"""How `checked` judges the NNX variables that a function changes in place.

An NNX train step returns only its loss: the parameters, the optimizer's state and the batch statistics leave it through
its arguments. So those are watched too. But state may hold an infinity on purpose, as a best loss so far does, or NaN
for "not set yet". A variable therefore fails only if it comes out further from finite than it went in.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from .._calls.call import TracedCall
from .._calls.layout import ResultLayout, VariableChange
from .._device.detect import nonfinite_flags
from .._jax.arrays import is_inexact
from .._jaxpr.finiteness import FINITE, INF, NAN, Finiteness, worst
from .donation import is_deleted
from .selection import Selector


def all_names(layout: ResultLayout) -> list[str]:
    """The names that `allow_inf=` chooses from."""
    return [*map(layout.name, range(layout.count)), *(change.name for change in layout.changes)]


def state_limits(layout: ResultLayout, allow_inf: Selector | None) -> dict[VariableChange, Finiteness]:
    """The changed variables that aren't also returned, with the worst that each may be whatever the inputs hold."""
    if not layout.changes:
        return {}
    may_be_infinite = allow_inf.among(lambda: all_names(layout)) if allow_inf else lambda name: False
    # Variables that hold the same array share an output, which is checked under the name of the first.
    by_output = {change.output: change for change in reversed(layout.changes) if change.output >= layout.count}
    changes = [by_output[output] for output in sorted(by_output)]
    return {change: max(change.held, INF if may_be_infinite(change.name) else FINITE) for change in changes}


def without_inherited(change: VariableChange, new: Any, arrays: Sequence[Any]) -> Any:
    """A variable's new value, with NaNs and infinities set to 0 if its old value, among `arrays`, had some too.

    An old NaN excuses both, and an old infinity only infinities. They are not matched entry by entry, since a buffer
    that is padded with `-inf` may be sorted or rolled.
    """
    if change.input is None:
        return jnp.zeros_like(new) if change.held == NAN else new
    old = arrays[change.input]
    if is_deleted(old):  # it was donated somewhere inside the function, and may have held an infinity
        return jnp.where(jnp.isinf(new), 0, new)
    if not is_inexact(old) and not isinstance(old, float | complex):
        return new
    held_either, held_nan = (nonfinite_flags([old], (only_nan,)).any for only_nan in (False, True))
    return jnp.where(held_nan | (held_either & jnp.isinf(new)), 0, new)


def watched_state(traced: TracedCall, allow_inf: Selector | None = None) -> dict[int, Finiteness]:
    """The changed variables that a replay is to check, by their flat outputs, with the worst that each may be.

    A replay's inputs are concrete, so it can tell from them what each variable held before.
    """
    watched = {}
    for change, allowed in state_limits(traced.layout, allow_inf).items():
        held = FINITE if change.input is None else worst(traced.values[traced.closed + change.input])
        if (limit := max(held, allowed)) < NAN:
            watched[change.output] = limit
    return watched
