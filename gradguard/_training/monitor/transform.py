"""`gg.monitor`: statistics of each leaf over a run. Between two records, a step computes only its gradient's norm."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._checked.selection import Selection, Selector
from ..._delivery import channel
from ..._device.tripwire import trip
from ..._jax.arrays import is_array, is_traced
from ..._jax.meshes import manual_axes
from ..._jaxpr.flat import substituted
from ..._settings import settings
from ..guard.transform import GuardState
from ..records import RecordSink, SinkGroup
from ..traced_step import trace_if_staging
from ..wrapping import MonitorFields, as_transformation, check_is_own, check_state, states_of
from . import sharded, worst_gradient
from .alarm import VERSION, MonitorAlarm, MonitorHostState, MonitorObservation, Observe
from .frozen import FrozenDetector
from .measures import LeafArrays, floats_by_path, leaves_of
from .record_keys import AppliedRatios, LeafInfo, MonitorCounters
from .stacks import Path, guessed_stacks
from .trends import TrendDetector

if TYPE_CHECKING:
    import optax


class MonitorState(MonitorFields):
    """The monitor's state: plain arrays, and the inner optimizer's state.

    ```python
    state = gg.monitor(gg.guard(optax.adam(1e-3))).init(jnp.ones(3))
    assert state.step == 0 and isinstance(state.inner, gg.GuardState)
    ```

    Attributes:
        step: The calls of `update` so far.
        inner: The state of the wrapped optimizer.
    """

    __slots__ = ()

    @property
    def version(self) -> jax.Array:  # pyright: ignore[reportIncompatibleVariableOverride]
        """The format of this state.

        ```python
        assert gg.monitor(optax.adam(1e-3)).init(jnp.ones(3)).version == 1
        ```
        """
        # The array's other bits hold the worst gradient since the last record. In a tree of shardings it is no array.
        packed = self[0]
        return packed & worst_gradient.FORMAT_BITS if is_array(packed) and packed.dtype.kind == "i" else packed


# Pickles of a checkpoint then name the public path, which stays valid wherever the class is defined.
MonitorState.__module__ = "gradguard"


def _observed(grads: Any, updates: Any, params: Any, old: Any, new: Any) -> MonitorObservation:
    """What the monitor looks at in a step of the inner optimizer, from its `old` state to the `new`."""
    import optax

    guards = states_of(GuardState, new)
    accumulators = zip(states_of(optax.MultiStepsState, old), states_of(optax.MultiStepsState, new))
    applied = [after.gradient_step != before.gradient_step for before, after in accumulators]
    return MonitorObservation(
        leaves_of(grads, updates, params),
        skipped=sum(guard.skipped for guard in guards) if guards else None,
        applied=jnp.stack(applied) if applied else None,
    )


def _last_update(step: jax.Array, every: Any, state: Any, applied: Callable[[], jax.Array]) -> tuple[jax.Array, int]:
    """Whether this step may be the last to apply an accumulated gradient before the next record.

    Such a step is sent to the host too, for its update ratios. A `MultiSteps` that applies a gradient now has a
    `mini_step` of k - 1, and applies the next in k steps. So its `state` rules out most steps, and `applied` settles
    the rest. Also returns the most steps that are picked for each record, or 0 if that is not known.
    """
    import optax

    mini_steps = jnp.stack([each.mini_step for each in states_of(optax.MultiStepsState, state)])
    is_near = -step % every <= mini_steps
    if not states_of(GuardState, state):
        return jnp.any(is_near & applied()), len(mini_steps)
    # With a guard, `applied` repeats the guard's test, and so belongs in a branch. But on several devices that branch
    # would hold collectives, and cost a wait in every step. There the host is left to sort the steps out.
    if jax.device_count() > 1:
        return jnp.any(is_near), 0
    never = lambda: jnp.zeros_like(jax.eval_shape(applied))
    return jnp.any(is_near & lax.cond(jnp.any(is_near), applied, never)), len(mini_steps)


def _described(grads: dict[Path, jax.Array], leaves: list[LeafArrays], stacked: Selector | None) -> list[LeafInfo]:
    names = {path: jax.tree_util.keystr(path, simple=True, separator="/") or "params" for path in grads}
    if stacked is None:
        stacks = guessed_stacks({path: grad.shape for path, grad in grads.items()})
    else:
        is_stacked = stacked.among(lambda: list(names.values()))
        stacks = {path for path, grad in grads.items() if grad.ndim and is_stacked(names[path])}
    return [
        LeafInfo(names[path], grad.size, leaf.param is not None, len(grad) if path in stacks else 0)
        for (path, grad), leaf in zip(grads.items(), leaves)
    ]


def _check_every(every: Any) -> None:
    """Refuse a bad `every`. `optax.inject_hyperparams` passes it as an array, which is traced under `jit`."""
    if is_traced([every]):
        return
    value = np.asarray(every)
    if value.ndim or value.dtype.kind not in "biu" or value < 1:
        raise ValueError(f"every must be a whole number of steps, at least 1, but got {every!r}.")


def monitor(
    optimizer: "optax.GradientTransformation",
    *sinks: RecordSink,
    every: int | jax.Array = 100,
    stacked: Selection | None = None,
) -> "optax.GradientTransformationExtraArgs":
    """Wrap an optimizer so that it records each leaf's gradient norm, update ratio, share of zeros and histogram.

    A record also has the worst gradient since the last one, and the skips of a guard inside. The monitor warns of
    a gradient that is zero, fades or grows, and of a leaf that has one and never moves. `gg.wait()` waits for the
    records of finished steps.

    ```python
    params, records = {"w": jnp.ones(3)}, []
    optimizer = gg.monitor(optax.sgd(0.1), records.append, gg.sinks.jsonl("run.jsonl"))
    optimizer.update({"w": jnp.ones(3)}, optimizer.init(params), params)
    gg.wait()
    assert np.isclose(records[0]["update_ratio/w"], 0.1)
    ```

    Args:
        optimizer: Any optax transformation. Put the monitor outermost, around a guard and `MultiSteps` too. The update
            ratio needs `params` to be passed to `update`.
        *sinks: Functions that take a `Record`, which is a flat dict, such as those in `gradguard.sinks`.
        every: Record steps 0, `every`, 2 × `every` and so on.
        stacked: The leaves whose first axis runs over the layers of a `scan`, which are then recorded one by one too:
            parts of their names, a test of a name, True for all or False for none. By default it is a guess.

    Returns:
        An optax transformation with the updates of `optimizer`, whose state is a `MonitorState`.
    """
    import optax

    _check_every(every)
    inner, selector = as_transformation(optimizer), None if stacked is None else Selector(stacked, "stacked")
    host = MonitorHostState(
        SinkGroup(sinks), TrendDetector(), FrozenDetector(), AppliedRatios(), channel.Channel("raise")
    )
    period = 1 if is_traced([every]) else int(np.asarray(every))

    def init(params: Any) -> MonitorState:
        host.sinks.note_caller()
        return MonitorState(jnp.full((), VERSION, jnp.int32), jnp.zeros((), jnp.int32), inner.init(params))

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, MonitorState]:
        check_is_own(state, MonitorState._fields, "monitor")
        packed = state[0]  # `version` with all of its bits; see `worst_gradient.py`
        check_state(packed, VERSION, worst_gradient.FORMAT_BITS)
        grads, step = updates, state.step
        if not settings.enabled or not (floats := floats_by_path(grads)):
            updates, stepped = inner.update(grads, state.inner, params, **extra)
            return updates, MonitorState(packed, step + 1, stepped)
        host.sinks.note_caller()
        splits = sharded.splits_of(leaves_of(grads, params, params))
        norm, is_nonfinite = worst_gradient.of_step(list(floats.values()), splits)
        counters = MonitorCounters(packed, step, step % every == 0, norm, is_nonfinite)
        if not manual_axes():
            # A record computes these two again. On a GPU, a loop whose records took them from here would need three
            # more copies of the parameters.
            counters = counters._replace(norm=jnp.zeros((), jnp.float32), is_nonfinite=jnp.zeros((), bool))

        def inner_step() -> tuple[Any, Any, MonitorObservation]:
            updates, stepped = inner.update(grads, state.inner, params, **extra)
            return updates, stepped, _observed(grads, updates, params, state.inner, stepped)

        def record(through: list[Any], arrays: list[Any], like: MonitorObservation, observe: Observe) -> list[Any]:
            """Add the tripwire, which `observe`s the `arrays` if a record is due. Returns `through`, routed past it."""
            # The host also has to hear of a state from a newer release, so that it can refuse it.
            due = counters.is_recorded | (packed & worst_gradient.FORMAT_BITS > VERSION)
            arrays = lax.stop_gradient(arrays)
            steps_between = period
            if like.applied is not None:
                is_last, count = _last_update(step, every, state.inner, lambda: observe(arrays).applied)
                due = due | is_last
                steps_between = max(1, period // (1 + count)) if count else 1
            alarm = MonitorAlarm(_described(floats, like.leaves, selector), splits, observe, host, steps_between)
            return trip(through, due, [*counters, *arrays], alarm)[0]

        version = worst_gradient.with_step(packed, norm, is_nonfinite, counters.is_recorded)
        traced = trace_if_staging(inner_step)
        if traced and traced.is_cheap:
            # The tripwire gets the step's inputs before they are overwritten, and repeats the step for a record.
            repeat, inputs = traced.repeater(), traced.inputs
            ids = set(map(id, floats.values()))
            gradients = [i for i, x in enumerate(inputs) if id(x) in ids]
            through = [step, *(inputs[i] for i in gradients)]
            counted, *passed = record(through, inputs, traced.variables()[2], lambda arrays: repeat(arrays)[2])
            updates, stepped, _ = traced.run(substituted(inputs, gradients, passed))
        else:
            # The step is taken once, and a record is made from its results.
            updates, stepped, observed = traced.run(traced.inputs) if traced else inner_step()
            arrays, tree = jax.tree.flatten(observed)
            (counted,) = record([step], arrays, observed, tree.unflatten)
        return updates, MonitorState(version, counted + 1, stepped)

    return optax.GradientTransformationExtraArgs(init, update)
