"""`gg.compare` and `gg.save_fingerprints`."""

import os
from collections.abc import Callable
from typing import Any

from .._calls.derivative import Argnums, check_function
from .._calls.wrapping import wraps
from .._delivery.budget import Budget
from .._delivery.deadline import OutOfTime
from .._diagnose.entry_points import report_within
from .._diagnose.stages import why_not
from .._jaxpr.rewrite.side_effects import NotReplayable
from .._report import Report
from .agreement import Agreement
from .itself.compare import compare_with_itself
from .pair import compare_programs
from .program import Program, trace_subject
from .side import ForeignReference, LiveSide
from .stored import StoredSide, write_side


def compare(
    reference: Callable[..., Any] | ForeignReference | str | os.PathLike[str],
    candidate: Callable[..., Any] | None = None,
    argnums: Argnums | None = 0,
    has_aux: bool = False,
) -> Callable[..., Report]:
    """Make a function that tells whether two programs agree at given arguments and, if not, on which line they part.

    Both are run in 64 bits, so there is no tolerance to choose. The report has no finding if they are the same, an
    `"inaccurate"` one if a line of the candidate loses the digits, and a `"differs"` one if the formulas differ.

    ```python
    def reference(w, x):
        return jnp.mean(jnp.tanh(x @ w) ** 2)

    def candidate(w, x):
        hidden = jnp.tanh(jnp.einsum("bi,ij->bj", x, w))
        return jnp.vdot(hidden, hidden) / hidden.size

    report = gg.compare(reference, candidate)(jnp.eye(3) / 3, jnp.ones((2, 3)))
    assert report.ok
    ```

    Args:
        reference: The function that is taken to be right, a PyTorch model from `gradguard.torch.reference`, or a file
            from `gg.save_fingerprints`.
        candidate: The function that should agree with it. Without one, `reference` is compared with itself: eager
            against `jit`, `vmap` against a loop, with and without remat, sharded against one device, and at the
            default against the highest matmul precision.
        argnums: As for `jax.grad`: the functions are losses, and their gradients are compared too. With None they may
            return anything, such as a train step's new state.
        has_aux: Whether the losses return `(loss, aux)`. The auxiliary results are compared too.

    Returns:
        A function that takes the programs' arguments and returns a `Report`. It needs concrete arrays, so call it
        outside `jit`, `vmap` and `grad`. It leaves the arguments as they are.

    Raises:
        ValueError: If the file is damaged, or was saved for other arguments or another `argnums`.
    """
    shown: Any = reference if candidate is None else candidate
    if isinstance(shown, ForeignReference):
        raise TypeError("The PyTorch reference comes first, and then its port: gg.compare(reference(...), jax_loss).")
    check_function(shown, 0 if argnums is None else argnums)
    source = reference if callable(reference) or isinstance(reference, ForeignReference) else _stored(reference)

    @wraps(shown)
    def compare_fun(*args: Any, **kwargs: Any) -> Report:
        if candidate is None:
            return compare_with_itself(shown, argnums, has_aux, args, kwargs)
        if isinstance(source, ForeignReference):
            source._check_arguments((args, kwargs))
        traced = lambda fun: Program(trace_subject(fun, argnums, has_aux, args, kwargs))
        first, second = LiveSide(traced(source)) if callable(source) else source, traced(candidate)
        if isinstance(first, ForeignReference):
            return first._compare_with(second)
        if isinstance(first, StoredSide):
            first.check_call(second)
        measure = lambda: Agreement(first, LiveSide(second))
        return report_within(Budget(second.subject.traced.values), lambda stages: compare_programs(measure, stages))

    return compare_fun


def save_fingerprints(
    fun: Callable[..., Any], path: str | os.PathLike[str], argnums: Argnums | None = 0, has_aux: bool = False
) -> Callable[..., None]:
    """Make a function that saves what `gg.compare` needs of `fun` at given arguments, to be the reference later.

    The file holds sketches of the results, samples of the intermediate values, and the source lines. It holds no code,
    and not the arguments: the later comparison must be given the same ones.

    ```python
    def loss(w):
        return jnp.sum(jnp.tanh(w) ** 2)

    gg.save_fingerprints(loss, "loss.fingerprints")(jnp.ones(3) / 3)
    assert gg.compare("loss.fingerprints", loss)(jnp.ones(3) / 3).ok   # after an upgrade, or on other hardware
    ```

    Args:
        fun: The function.
        path: The file to write. One that is there is replaced only once the new one is complete.
        argnums: As for `gg.compare`.
        has_aux: As for `gg.compare`.

    Returns:
        A function that takes the arguments of `fun`, and writes the file.

    Raises:
        RuntimeError: If `fun` can't be replayed, or the time budget runs out.
    """
    check_function(fun, 0 if argnums is None else argnums)

    @wraps(fun)
    def save_fun(*args: Any, **kwargs: Any) -> None:
        program = Program(trace_subject(fun, argnums, has_aux, args, kwargs))
        try:
            Budget(program.subject.traced.values).replay(lambda: write_side(path, LiveSide(program)))
        except (NotReplayable, OutOfTime) as error:
            raise RuntimeError(f"No fingerprints were saved: {why_not(error)}") from None

    return save_fun


def _stored(path: Any) -> StoredSide:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"The reference must be a function, a PyTorch reference or the path of a file, but got {path!r}."
        )
    return StoredSide(path)
