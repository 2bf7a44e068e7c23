"""`checked_grad` and `checked_value_and_grad`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .._calls.call import Layout
from .._calls.derivative import Argnums, Differentiated, as_loss, as_real_loss, check_function
from .._calls.subject import Subject
from .._calls.wrapping import wraps
from .._delivery import channel
from .._delivery.channel import OnFault
from .._device.detect import Status, are_together, marks
from .._device.tripwire import is_set
from .._jax.arrays import is_traced
from .._jax.meshes import summed
from .._jaxpr.flat import substituted, value_and_grads
from .._jaxpr.rewrite.local import NotReplayable
from .._safe import global_norm
from .._settings import settings
from .raised import explaining_errors, send_ahead_of_errors
from .recording import Recorder, Recording
from .selection import Selection, Selector
from .spot_check import USES_NUMPY, give_up_in_step, host_verifier, is_found_wrong, is_left_to_host, is_picked
from .step import Signals
from .wrapper import Watch, Wrapper, failed, status


def _signals(loss: Any, grads: list[Any], low: float | None, high: float | None, free: tuple[bool, ...]) -> Signals:
    signals = Signals(marks([loss]), marks(grads), lax.stop_gradient(loss))
    if low is None and high is None:
        return signals
    norms = [global_norm([lax.stop_gradient(summed(grad))]) for grad in grads]
    small = [] if low is None else [(norm <= low) & watched for norm, watched in zip(norms, free)]
    return signals._replace(norms=norms, small=small, large=[] if high is None else [norm > high for norm in norms])


_compiled_signals = jax.jit(_signals, static_argnums=(2, 3, 4), inline=True)


def _check_options(min_norm: Any, max_norm: Any, verify: Any) -> None:
    for name, bound in (("min_norm", min_norm), ("max_norm", max_norm)):
        if bound is not None and not (isinstance(bound, int | float) and bound >= 0):
            raise ValueError(f"{name} must be a number that is zero or positive, but got {bound!r}.")
    if not isinstance(verify, int | float) or not verify >= 0:
        raise ValueError(f"verify must be True, False or a number of steps, but got {verify!r}.")


def checked_value_and_grad(
    fun: Callable[..., Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    on_fault: OnFault = "raise",
    min_norm: float | None = None,
    max_norm: float | None = None,
    frozen: Selection = (),
    verify: bool | float = False,
) -> Callable[..., Any]:
    """`jax.value_and_grad`, which reports the guilty line when the value or the gradient is NaN or infinite.

    ```python
    def loss(w, x):
        return jnp.mean((x @ w) ** 2)

    @jax.jit
    def step(w, x):
        value, grads = gg.checked_value_and_grad(loss)(w, x)
        return w - 0.1 * grads, value

    w, value = step(jnp.ones(3), jnp.ones((2, 3)))
    ```

    Args:
        fun: The loss. Leaves of its arguments that aren't arrays get None for a gradient, as in Equinox.
        argnums: The positional argument or arguments to differentiate by, as in JAX.
        has_aux: Whether `fun` returns `(loss, aux)`, as in JAX.
        holomorphic: Whether `fun` is promised to be holomorphic, as in JAX.
        allow_int: Whether to allow differentiating by integers, as in JAX.
        on_fault: `"raise"`, `"warn"`, a function that takes the `Report`, or `"status"`: that compiles no callback,
            and returns `(result, Status)`.
        min_norm: Also report a leaf whose gradient's norm is at most this. 0 watches for zero gradients alone.
        max_norm: Also warn of a leaf whose gradient's norm is above this.
        frozen: Leaves that are meant to get no gradient: parts of their names, or a test of a name.
        verify: Report a wrong or inaccurate gradient: at every step if True, or at about one step in this many.

    Returns:
        A function that takes the arguments of `fun` and returns `(value, grads)`, or `((value, aux), grads)` with
        `has_aux`. With `on_fault="status"` it returns a pair of that and a `Status`.
    """
    check_function(fun, argnums)
    channel.check_policy(on_fault)
    _check_options(min_norm, max_norm, verify)
    selector, loss_fun = Selector(frozen, "frozen"), (as_real_loss if holomorphic else as_loss)(fun, has_aux)
    wrapper, record = Wrapper(fun, on_fault), Recorder(fun)
    # Steps that pass a threshold have their own run, so that a flood of them can't crowd out a NaN.
    by_norm = None if min_norm is None and max_norm is None else Wrapper(fun, on_fault, "norms", quiet=True)
    by_error = Wrapper(fun, on_fault, "errors", quiet=True)
    share = min(verify, 1 / verify) if verify else 0
    by_sample = Wrapper(fun, on_fault, "samples", quiet=True) if share else None

    def finished(wrt: Differentiated, layout: Layout, outs: Sequence[Any], grads: Sequence[Any]) -> Any:
        value = layout.result(outs, wrt.call.given)
        return value[1] if holomorphic else value, wrt.tree(grads)

    def unchecked(wrt: Differentiated) -> Any:
        flat, layout = wrt.call.flat()
        outs, grads = value_and_grads(flat, wrt.chosen)(*wrt.call.arrays)
        result = finished(wrt, layout, outs, grads)
        return (result, Status(jnp.bool_(True), {})) if on_fault == "status" else result

    def watched(wrt: Differentiated, recording: Recording) -> Any:
        indices, chosen = [recording.offset + k for k in wrt.chosen], wrt.chosen
        is_frozen = selector.among(lambda: wrt.names)
        subject = lambda traced, _=None: Subject(traced, wrt=[traced.closed + k for k in chosen])
        send_ahead_of_errors(by_error, recording, subject)
        if verify and recording.log:  # a custom rule's arithmetic on NumPy's arrays would not show in the log
            recording.values = substituted(
                recording.values, indices, [jnp.asarray(recording.values[i]) for i in indices]
            )
        with explaining_errors(wrapper, lambda on_request: subject(recording.replayer(on_request)(recording.values))):
            outs, grads = value_and_grads(recording.run, indices)(*recording.values)
        free = (
            () if min_norm is None else tuple(not is_frozen(name) and g.size > 0 for name, g in zip(wrt.names, grads))
        )
        measure = _compiled_signals if are_together([outs[0], *grads]) else _signals
        signals = measure(outs[0], grads, min_norm, max_norm, free)
        signals = signals._replace(check=outs.pop() if recording.checks else None)
        verifies_on_host = bool(verify and grads) and is_left_to_host(recording, share, on_fault != "status")
        if verify and grads and not verifies_on_host:
            try:
                if recording.log and not recording.log.holds_at_other_inputs:
                    raise NotReplayable(USES_NUMPY)
                traced = recording.trace(recording.values)
                signals = signals._replace(wrong=is_found_wrong(traced, wrt.indices(traced), outs[0], grads, share))
            except Exception as error:  # a check that can't be made must not stop training
                verifies_on_host = give_up_in_step(error, on_fault != "status")
        names = lambda: (["the loss"], wrt.names)
        if on_fault == "status":
            return finished(wrt, recording.layout, outs, grads), status(signals, names)
        grave = signals._replace(norms=(), small=(), large=())
        through, alarms = [*outs, *grads], [(wrapper, grave, failed(grave), indices)]
        if by_norm:
            sizes = Signals(norms=signals.norms, small=signals.small, large=signals.large)
            alarms.append((by_norm, sizes, failed(sizes) & ~alarms[0][2], []))
        for to, seen, flag, state in alarms:
            if not is_traced([flag]) and not is_set(flag):
                to.channel.was_healthy()
                continue
            watch = Watch(to, recording, is_frozen)
            through, _ = watch.trip(through, flag, seen, recording.values, names, subject, state)
        if verifies_on_host and by_sample:
            picked = is_picked(outs[0], grads, share) & ~alarms[0][2]
            watch = Watch(by_sample, recording, is_frozen, confirm_wrong=host_verifier())
            through, _ = watch.trip(through, picked, Signals(wrong=picked), recording.values, names, subject)
        return finished(wrt, recording.layout, through[: len(outs)], through[len(outs) :])

    @wraps(fun)
    def value_and_grad(*args: Any, **kwargs: Any) -> Any:
        wrt = Differentiated(loss_fun, argnums, args, kwargs, holomorphic, allow_int)
        if not settings.enabled:
            return unchecked(wrt)
        for each in filter(None, (wrapper, by_error, by_norm, by_sample)):
            each.channel.raise_pending()
        return watched(wrt, record(wrt.call))

    return value_and_grad


def checked_grad(
    fun: Callable[..., Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    on_fault: OnFault = "raise",
    min_norm: float | None = None,
    max_norm: float | None = None,
    frozen: Selection = (),
    verify: bool | float = False,
) -> Callable[..., Any]:
    """`jax.grad`, checked. See `checked_value_and_grad`, whose arguments it takes.

    ```python
    grad = gg.checked_grad(lambda x: jnp.sqrt(x))
    assert grad(4.0) == 0.25
    try:
        grad(0.0)
    except gg.GradientError as error:
        print(error.report)
    ```

    Args:
        fun: The loss. Leaves of its arguments that aren't arrays get None for a gradient, as in Equinox.
        argnums: The positional argument or arguments to differentiate by, as in JAX.
        has_aux: Whether `fun` returns `(loss, aux)`, as in JAX.
        holomorphic: Whether `fun` is promised to be holomorphic, as in JAX.
        allow_int: Whether to allow differentiating by integers, as in JAX.
        on_fault: `"raise"`, `"warn"`, a function that takes the `Report`, or `"status"`: that compiles no callback,
            and returns `(result, Status)`.
        min_norm: Also report a leaf whose gradient's norm is at most this. 0 watches for zero gradients alone.
        max_norm: Also warn of a leaf whose gradient's norm is above this.
        frozen: Leaves that are meant to get no gradient: parts of their names, or a test of a name.
        verify: Report a wrong or inaccurate gradient: at every step if True, or at about one step in this many.

    Returns:
        A function that takes the arguments of `fun` and returns `grads`, or `(grads, aux)` with `has_aux`. With
        `on_fault="status"` it returns a pair of that and a `Status`.
    """
    both = checked_value_and_grad(
        fun,
        argnums,
        has_aux,
        holomorphic,
        allow_int,
        on_fault=on_fault,
        min_norm=min_norm,
        max_norm=max_norm,
        frozen=frozen,
        verify=verify,
    )

    @wraps(fun)
    def grad(*args: Any, **kwargs: Any) -> Any:
        result = both(*args, **kwargs)
        (value, grads), *rest = result if on_fault == "status" else (result,)
        found = (grads, value[1]) if has_aux else grads
        return (found, *rest) if rest else found

    return grad
