"""`gg.explain` and `gg.gradient_flow`, which diagnose a loss at given arguments."""

from collections.abc import Callable
from typing import Any

import jax

from .._calls.call import Call
from .._calls.derivative import Argnums, check_function
from .._calls.subject import Subject
from .._calls.wrapping import wraps
from .._checked.checked import watched_outputs
from .._checked.nnx_state import watched_state
from .._checked.selection import Selection, Selector
from .._diagnose.entry_points import explain_subject, loss_subject
from .._diagnose.pipeline import DiagnosisOptions
from .._report import Report


def explain(
    fun: Callable[..., Any],
    argnums: Argnums | None = 0,
    has_aux: bool = False,
    *,
    verify: bool = False,
    frozen: Selection = (),
    float16: bool = False,
) -> Callable[..., Report]:
    """Make a function that diagnoses a loss at given arguments. It returns a `Report`, and never raises for a fault.

    It looks for NaN and inf, and for zero, vanishing and exploding gradients. It stops at Ctrl-C, and at the
    `time_budget` of `gg.configure`, with what it has found by then.

    ```python
    def loss(w):
        return jnp.sum(jnp.sqrt(w))

    report = gg.explain(loss)(jnp.array([0.0, 4.0]))
    report.show(path=True)
    report.save("report.html")
    ```

    Args:
        fun: The loss.
        argnums: As for `jax.grad`. With None, `fun` may return anything, and only its outputs and the NNX
            variables that it changes are looked at.
        has_aux: Whether `fun` returns `(loss, aux)`, as for `jax.grad`.
        verify: Also compare the gradient with finite differences and with its value in 64 bits. This names the line
            at which it is wrong or loses its digits, and tells where it is right but misleading, as in chaos.
        frozen: Leaves that are meant to get no gradient: parts of their names, or a test of a name.
        float16: Warn where values or gradients would underflow or overflow in float16, whatever their dtype.

    Returns:
        A function that takes the arguments of `fun` and returns a `Report`. It needs concrete arrays, so call it
        outside `jit`, `vmap` and `grad`.
    """
    check_function(fun, 0 if argnums is None else argnums)
    selector = Selector(frozen, "frozen")

    @wraps(fun)
    def explain_fun(*args: Any, **kwargs: Any) -> Report:
        if argnums is not None:
            subject = loss_subject(fun, argnums, has_aux, args, kwargs)
            is_frozen = selector.among(lambda: subject.leaves)
            return explain_subject(
                subject, DiagnosisOptions(eager=True, flow=True, verify=verify, float16=float16, frozen=is_frozen)
            )
        traced = Call(fun, args, kwargs).noting_changes().trace_to_diagnose()
        watched = watched_outputs(traced.layout, [var.aval for var in traced.jaxpr.outvars]) | watched_state(traced)
        return explain_subject(
            Subject(traced, watched, mesh=jax.sharding.get_abstract_mesh()), DiagnosisOptions(eager=True)
        )

    return explain_fun


def gradient_flow(
    fun: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False, *, frozen: Selection = ()
) -> Callable[..., Report]:
    """Like `explain`, with two tables: statistics of each parameter, and of the value that each line computes.

    Both have the gradient's rounding error, which is also charted by line.

    ```python
    def loss(w, x):
        hidden = jnp.tanh(x @ w)
        return jnp.mean(hidden**2)

    print(gg.gradient_flow(loss)(jnp.eye(3), jnp.ones((2, 3))))
    ```

    Args:
        fun: The loss.
        argnums: The positional argument or arguments to differentiate by, as for `jax.grad`.
        has_aux: Whether `fun` returns `(loss, aux)`.
        frozen: Leaves that are meant to get no gradient: parts of their names, or a test of a name.

    Returns:
        A function that takes the arguments of `fun` and returns a `Report`, with the two tables in its `tables`.
    """
    check_function(fun, argnums)
    selector = Selector(frozen, "frozen")

    @wraps(fun)
    def flow_fun(*args: Any, **kwargs: Any) -> Report:
        subject = loss_subject(fun, argnums, has_aux, args, kwargs)
        is_frozen = selector.among(lambda: subject.leaves)
        return explain_subject(subject, DiagnosisOptions(eager=True, flow=True, tables=True, frozen=is_frozen))

    return flow_fun
