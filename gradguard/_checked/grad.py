"""`checked_grad` and `checked_value_and_grad`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .._calls.derivative import Argnums, DifferentiatedCall, as_loss, as_real_loss, check_function
from .._calls.layout import ResultLayout
from .._calls.subject import Subject
from .._calls.wrapping import wraps
from .._delivery import channel
from .._delivery.channel import OnFault
from .._device.detect import are_together, nonfinite_flags
from .._jax.meshes import summed
from .._jaxpr.flat import substituted, value_and_grads
from .._safe.backward import global_norm
from .._settings import settings
from .flags import StepFlags, is_known_clear
from .raised import explaining_errors, send_ahead_of_errors
from .recording import CallRecorder, Recording
from .reporter import Reporter
from .selection import Selection, Selector
from .status import Status
from .tripwires import CallTripwires
from .verify_option import host_verifier, is_picked, verify_in_step


def _gradient_flags(
    loss: Any, grads: list[Any], min_norm: float | None, max_norm: float | None, needs_gradient: tuple[bool, ...]
) -> StepFlags:
    flags = StepFlags(nonfinite_flags([loss]), nonfinite_flags(grads), lax.stop_gradient(loss))
    if min_norm is None and max_norm is None:
        return flags
    norms = [global_norm([lax.stop_gradient(summed(grad))]) for grad in grads]
    small = [] if min_norm is None else [(norm <= min_norm) & needed for norm, needed in zip(norms, needs_gradient)]
    large = [] if max_norm is None else [norm > max_norm for norm in norms]
    return flags._replace(norms=norms, small=small, large=large)


_jitted_gradient_flags = jax.jit(_gradient_flags, static_argnums=(2, 3, 4), inline=True)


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
    share = min(verify, 1 / verify) if verify else 0  # of the steps that are verified
    reporter, record = Reporter(fun, on_fault), CallRecorder(fun)
    # Other kinds of fault are counted separately, so that a flood of large norms, say, can't crowd out a NaN.
    error_reporter = Reporter(fun, on_fault, "errors", quiet=True)
    norm_reporter = None if min_norm is None and max_norm is None else Reporter(fun, on_fault, "norms", quiet=True)
    sample_reporter = Reporter(fun, on_fault, "samples", quiet=True) if share else None

    def as_result(wrt: DifferentiatedCall, layout: ResultLayout, outs: Sequence[Any], grads: Sequence[Any]) -> Any:
        value = layout.result(outs, wrt.call.given)
        return value[1] if holomorphic else value, wrt.tree(grads)

    def run_unchecked(wrt: DifferentiatedCall) -> Any:
        flat, layout = wrt.call.flat()
        outs, grads = value_and_grads(flat, wrt.chosen)(*wrt.call.arrays)
        result = as_result(wrt, layout, outs, grads)
        return (result, Status(jnp.bool_(True), {})) if on_fault == "status" else result

    def run_checked(wrt: DifferentiatedCall, recording: Recording) -> Any:
        chosen = wrt.chosen  # `subject` outlives the trace, so it can't refer to `wrt`, which holds tracers
        indices = [recording.offset + k for k in chosen]
        is_frozen = selector.among(lambda: wrt.names)
        subject = lambda traced, _=None: Subject(traced, wrt=[traced.closed + k for k in chosen])
        subject_of_error = lambda on_request: subject(recording.trace_maker(on_request)(recording.values))

        # Compute the value and the gradient.
        send_ahead_of_errors(error_reporter, recording, subject)
        if verify and recording.log:  # a custom rule's arithmetic on NumPy's arrays would not show in the log
            as_jax = [jnp.asarray(recording.values[i]) for i in indices]
            recording.values = substituted(recording.values, indices, as_jax)
        with explaining_errors(reporter, subject_of_error):
            outs, grads = value_and_grads(recording.run, indices)(*recording.values)

        # Test them.
        loss, needs_gradient = outs[0], ()
        if min_norm is not None:
            needs_gradient = tuple(not is_frozen(name) and grad.size > 0 for name, grad in zip(wrt.names, grads))
        flags_of = _jitted_gradient_flags if are_together([loss, *grads]) else _gradient_flags
        flags = flags_of(loss, grads, min_norm, max_norm, needs_gradient)
        flags = flags._replace(check=outs.pop() if recording.checks else None)
        if verify and grads:
            flags = flags._replace(wrong=verify_in_step(recording, wrt, loss, grads, share, on_fault != "status"))
        names = lambda: (["the loss"], wrt.names)
        if on_fault == "status":
            return as_result(wrt, recording.layout, outs, grads), flags.as_status(*names())

        # Pass them through a tripwire for each reporter. A step with a NaN goes only to the first.
        def trip(to: Reporter, through: list[Any], flag: Any, details: StepFlags, state: Sequence[int]) -> list[Any]:
            if is_known_clear(flag):
                to.channel.was_healthy()
                return through
            tripwires = CallTripwires(to, recording, is_frozen)
            return tripwires.trip(through, flag, details, recording.values, names, subject, state=state)[0]

        without_norms = flags._replace(norms=(), small=(), large=())
        has_failed = without_norms.any_set()
        through = trip(reporter, [*outs, *grads], has_failed, without_norms, indices)
        if norm_reporter:
            only_norms = StepFlags(norms=flags.norms, small=flags.small, large=flags.large)
            through = trip(norm_reporter, through, only_norms.any_set() & ~has_failed, only_norms, ())
        if sample_reporter and grads and flags.wrong is None:
            picked = is_picked(loss, grads, share) & ~has_failed
            tripwires = CallTripwires(sample_reporter, recording, is_frozen, confirm_wrong=host_verifier())
            through, _ = tripwires.trip(through, picked, StepFlags(wrong=picked), recording.values, names, subject)
        return as_result(wrt, recording.layout, through[: len(outs)], through[len(outs) :])

    @wraps(fun)
    def value_and_grad(*args: Any, **kwargs: Any) -> Any:
        wrt = DifferentiatedCall(loss_fun, argnums, args, kwargs, holomorphic, allow_int)
        if not settings.enabled:
            return run_unchecked(wrt)
        for each in filter(None, (reporter, error_reporter, norm_reporter, sample_reporter)):
            each.channel.raise_pending()
        return run_checked(wrt, record(wrt.call))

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
