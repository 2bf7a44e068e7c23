"""`gg.check`, `check_range`, `check_balance` and `check_shape`. All but the last set a tripwire."""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._calls.names import leaf_names
from .._delivery import channel
from .._delivery.faults import PlainFault, Receive
from .._device.alarm import Alarm, Levels
from .._device.tripwire import trip
from .._jax.arrays import is_array, is_key
from .._jax.placement import Placement
from .._jax.tracebacks import current_traceback
from .._jaxpr.entries import first_failure
from .._jaxpr.flat import substituted
from .._report import Report
from .._report.evidence.checks import FailedCheck
from .._report.evidence.place import Place
from .._report.messages import describe
from .._settings import settings
from .._source.frames import user_frames
from .observer import at_element

Tree = TypeVar("Tree")

MAX_SHOWN = 6  # the most values that a report shows beside a failed check


class _CheckAlarm(Alarm):
    """Sends the position of a check's first failing entry, and the values to show there. That needs no replay."""

    has_user_check = may_raise = stops_loops = True

    def __init__(self, message: str, operation: str, labels: Sequence[str]) -> None:
        self.message, self.operation, self.labels = message, operation, labels
        self._traceback = current_traceback()
        self._channel = channel.channel(message, "raise")
        self._channel.raise_pending()

    def prepares_early(self, payload: list[Any], levels: Levels, placement: Placement) -> bool:
        return True  # it picks out a few numbers, so the arrays that they come from need not outlive their use

    def prepare(self, flag: Any, payload: list[Any], levels: Levels, placement: Placement) -> tuple[Any, Receive]:
        message = self.message or ""
        index, payload = first_failure(flag, payload, levels)
        shard = {str(axis): lax.axis_index(axis) for axis, _ in placement.axes}
        data = index, at_element(payload, flag.shape[len(levels) :], index[len(levels) :]), shard

        def explain(received: Any) -> Report:
            index, values, shard = received
            index = np.asarray(index).tolist()
            lanes, element = index[: len(levels)], tuple(index[len(levels) :])
            frames, shard = user_frames([self._traceback]), {axis: int(i) for axis, i in shard.items()}
            place = Place(self.operation, frames, lanes=lanes, shard=shard)
            shown = dict(zip(self.labels, map(np.asarray, values)))
            return Report([describe(FailedCheck(place, message, element, shown, lacks_iteration=placement.in_loop))])

        line = f"gradguard: a check failed: {self.message}" if placement.compiled else None
        return data, self._channel.receiver(lambda thunk: PlainFault(line, thunk, explain, is_check=True), placement)


def _check(x: Tree, condition: Any, message: str, operation: str, shown: dict[str, Any]) -> Tree:
    if not isinstance(message, str):
        raise TypeError(f"The message must be text, but got {message!r}.")
    if callable(condition) or jnp.result_type(condition) != jnp.bool_:
        raise TypeError(
            f"The condition must be a boolean, or an array of them, that is true when all is well; got {condition!r}."
        )
    if not settings.enabled:
        return x
    leaves, tree = jax.tree.flatten(x)
    positions = [i for i, leaf in enumerate(leaves) if is_array(leaf) or isinstance(leaf, float)]
    if not positions:
        raise TypeError("A check is tied to a value, so its first argument must hold an array.")
    labels, payload = [], []
    for name, value in shown.items():
        for label, leaf in zip(leaf_names(value, name), jax.tree.leaves(value)):
            is_numeric = isinstance(leaf, int | float) or (is_array(leaf) and not is_key(leaf))
            if is_numeric and len(labels) < MAX_SHOWN:
                labels.append(label)
                payload.append(lax.stop_gradient(jnp.asarray(leaf)))
    alarm = _CheckAlarm(message, operation, labels)
    through, _ = trip([leaves[i] for i in positions], ~jnp.asarray(condition), payload, alarm)
    return tree.unflatten(substituted(leaves, positions, through))


def check(x: Tree, condition: Any, message: str, /, **values: Any) -> Tree:
    """Return `x`, and report a fault if any entry of `condition` is false. The result needn't be used.

    ```python
    def drain(level, outflow):
        return gg.check(level - outflow, outflow <= level, "the tank can't be overdrawn", level=level, outflow=outflow)

    assert drain(3.0, 1.0) == 2.0
    ```

    By itself a failed check raises. Inside a checked function it follows that function's `on_fault`, names its loop
    iteration, and ignores the batch elements that a vmapped `cond` or `while_loop` discards.

    Args:
        x: Any pytree that holds an array or a float.
        condition: True where all is well.
        message: What the condition means.
        **values: Values to show at the failing entry, instead of `x`.

    Returns:
        `x`, with the same values.
    """
    return _check(x, condition, message, "gg.check", values or {"x": x})


def check_range(x: Tree, low: Any = None, high: Any = None, name: str = "x") -> Tree:
    """Check that every array in `x` lies between `low` and `high`, ends included, and holds no NaN.

    ```python
    fractions = gg.check_range(jnp.array([0.0, 0.3, 1.0]), 0, 1, name="fractions")
    ```

    Args:
        x: Any pytree. Its arrays and numbers are checked.
        low: The lowest value allowed, or None for no limit. An array is broadcast against each leaf.
        high: The highest value allowed, in the same way.
        name: What a report calls `x`.

    Returns:
        `x`, with the same values.
    """
    phrases, array_bounds = [], {}  # a number is written into the message, and an array is shown at the failing entry
    for label, relation, bound in (("low", "at least", low), ("high", "at most", high)):
        if isinstance(bound, int | float):
            phrases.append(f"{relation} {bound:g}")
        elif bound is not None:
            phrases.append(f"{relation} {label}")
            array_bounds[label] = bound
    requirement = " and ".join(phrases) or "a number"

    def check_leaf(path: Any, leaf: Any) -> Any:
        is_int = type(leaf) is int
        if not (is_array(leaf) or isinstance(leaf, float) or is_int):
            return leaf
        label = name + jax.tree_util.keystr(path)
        inside = (leaf == leaf) & (True if low is None else leaf >= low) & (True if high is None else leaf <= high)
        tied_to = float(leaf) if is_int else leaf  # a check can't be tied to a Python integer
        shown = {label: leaf} | array_bounds
        checked = _check(tied_to, inside, f"{label} must be {requirement}", "gg.check_range", shown)
        return leaf if is_int else checked

    return jax.tree.map_with_path(check_leaf, x)


def check_balance(
    x: Tree, inflow: Any, outflow: Any, name: str = "mass", *, rtol: float = 1e-6, atol: float = 0.0
) -> Tree:
    """Return `x`, and check that `inflow` equals `outflow`. Either may be a list of terms, which are added up.

    ```python
    feed = jnp.array(10.0)
    top, bottom = 0.25 * feed, 0.75 * feed
    top = gg.check_balance(top, inflow=feed, outflow=[top, bottom])
    ```

    Args:
        x: The value that the check is tied to: any pytree that holds an array or a float.
        inflow: A number or an array, or a list or tuple of them. Arrays are compared entry by entry.
        outflow: The other side, in the same form.
        name: What must balance, for the report.
        rtol: The difference allowed, as a share of the larger side's magnitude.
        atol: The difference allowed on top of that.

    Returns:
        `x`, with the same values.
    """
    if not (rtol >= 0 and atol >= 0):
        raise ValueError(f"rtol and atol must be zero or positive, but got {rtol!r} and {atol!r}.")
    into, out = (sum(side) if isinstance(side, list | tuple) else side for side in (inflow, outflow))
    gap = jnp.abs(into - out)
    balanced = jnp.isfinite(gap) & (gap <= atol + rtol * jnp.maximum(jnp.abs(into), jnp.abs(out)))
    shown = {"inflow": into, "outflow": out, "difference": into - out}
    return _check(x, balanced, f"{name} must balance", "gg.check_balance", shown)


def check_shape(x: Tree, shape: Sequence[Any] | None = None, dtype: Any = None) -> Tree:
    """Return `x`, having asserted its shape and dtype with chex. These are known when tracing, so it raises at once.

    In `shape`, None stands for any size and `...` for any number of axes.

    ```python
    images = gg.check_shape(jnp.zeros((8, 28, 28), jnp.float32), (None, 28, 28), jnp.float32)
    ```

    Args:
        x: An array.
        shape: The shape that it must have. By default any will do.
        dtype: The dtype that it must have, as for `chex.assert_type`. By default any will do.

    Returns:
        `x` itself.

    Raises:
        AssertionError: If the shape or the dtype is another.
    """
    import chex  # slow to import, and needed only here

    if settings.enabled and shape is not None:
        chex.assert_shape(x, tuple(shape))  # pyright: ignore[reportArgumentType]
    if settings.enabled and dtype is not None:
        chex.assert_type(x, dtype)  # pyright: ignore[reportArgumentType]
    return x
