"""How `checked` judges the NNX variables that a function changes in place.

An NNX train step returns only its loss: the parameters, the optimizer's state and the batch statistics leave it through
its arguments. So those are watched too. But state may hold an infinity on purpose, as a best loss so far does, or NaN
for "not set yet". A variable therefore fails only if it comes out further from finite than it went in.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._calls.call import Change, Layout, Traced
from .._device.detect import marks
from .._jax.arrays import is_inexact, is_tracer
from .._jaxpr.finiteness import FINITE, INF, NAN, Finiteness, worst
from .selection import Selector

Allowed = Callable[[Change], Finiteness]  # the worst that the user allows a variable to be


def watched_changes(layout: Layout) -> list[Change]:
    """One change for each flat output that is not part of the result, and so isn't watched as that."""
    first = {change.output: change for change in reversed(layout.changes) if change.output >= layout.count}
    return [first[output] for output in sorted(first)]


def all_names(layout: Layout) -> list[str]:
    """The names that `allow_inf=` chooses from."""
    return [*map(layout.name, range(layout.count)), *(change.name for change in layout.changes)]


def allowance(layout: Layout, allow_inf: Selector | None) -> Allowed:
    if allow_inf is None or not layout.changes:
        return lambda change: change.held
    may_be_infinite = allow_inf.among(lambda: all_names(layout))
    return lambda change: max(change.held, INF if may_be_infinite(change.name) else FINITE)


def _is_deleted(array: Any) -> bool:
    return isinstance(array, jax.Array) and not is_tracer(array) and array.is_deleted()


def without_inherited(change: Change, new: Any, arrays: Sequence[Any]) -> Any:
    """A variable's new value, with zeros for the kinds of non-finite entry that it held among the call's `arrays`.

    They are not matched entry by entry, since a buffer that is padded with `-inf` may be sorted or rolled.
    """
    if change.input is None:
        return jnp.zeros_like(new) if change.held == NAN else new
    old = arrays[change.input]
    if _is_deleted(old):  # it was donated somewhere inside the function, and may have held an infinity
        return jnp.where(jnp.isinf(new), 0, new)
    if not is_inexact(old) and not isinstance(old, float | complex):
        return new
    held_either, held_nan = (marks([old], (only_nan,)).any for only_nan in (False, True))
    return jnp.where(held_nan | (held_either & jnp.isinf(new)), 0, new)


def watched_state(traced: Traced, allow_inf: Selector | None = None) -> dict[int, Finiteness]:
    """For a replay, whose inputs are known: the worst that each changed variable may be, by its flat output."""
    allowed, watched = allowance(traced.layout, allow_inf), {}
    for change in watched_changes(traced.layout):
        held = FINITE if change.input is None else worst(traced.values[traced.closed + change.input])
        if (limit := max(held, allowed(change))) < NAN:
            watched[change.output] = limit
    return watched
