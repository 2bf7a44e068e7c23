"""Assertions for tests. Each failure is an `AssertionError` that holds the report."""

import os
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ._calls.call import Call
from ._calls.derivative import Argnums
from ._calls.names import leaf_names
from ._calls.wrapping import wraps
from ._checked.selection import Selection
from ._compare.compare import compare
from ._compare.side import ForeignReference
from ._delivery.budget import Budget
from ._delivery.deadline import OutOfTime
from ._diagnose.entry_points import explain_subject, loss_subject
from ._diagnose.pipeline import DiagnosisOptions
from ._diagnose.stages import why_not
from ._explain.explain import explain
from ._jax.arrays import is_array, is_key
from ._jax.compile_events import record_compilations
from ._report import Report, printable, show
from ._verify.api import verifier
from ._verify.result import Verification
from ._verify.verdicts import verify_traced

__all__ = [
    "assert_close",
    "assert_equivalent",
    "assert_finite_grads",
    "assert_grads",
    "assert_no_recompile",
    "assert_nonzero_grads",
]

_Function = TypeVar("_Function", bound=Callable[..., Any])

# (rtol, atol) by the bits of the mantissa: bfloat16, float16, float32 and float64
_TOLERANCES = {7: (1.6e-2, 1e-5), 10: (1e-3, 1e-5), 23: (1.3e-6, 1e-5), 52: (1e-7, 1e-7)}


def assert_grads(
    fun: Callable[..., Any],
    *args: Any,
    argnums: Argnums = 0,
    has_aux: bool = False,
    allow: Collection[str] = (),
    **options: Any,
) -> None:
    """Assert that finite differences confirm the gradient of `fun` at `args`. A failure names the line.

    ```python
    gg.testing.assert_grads(lambda x: jnp.sum(x**3), jnp.array([1.0, 2.0]))
    ```

    Args:
        fun: A function with a scalar result.
        *args: The arguments to call it with.
        argnums: The positional argument or arguments to differentiate by, as for `jax.grad`.
        has_aux: Whether `fun` returns `(loss, aux)`.
        allow: Verdicts to accept besides "right", such as "deliberate" or "not differentiable".
        **options: For `gg.verify_grad`.

    Raises:
        AssertionError: If a leaf gets any other verdict, or the time budget runs out first.
    """
    __tracebackhide__ = True
    budget = Budget(jax.tree.leaves(args))

    def verify_in_time(*arguments: Any, **options: Any) -> Verification:
        return budget.run("verifying the gradient", lambda: verify_traced(*arguments, **options))

    try:
        result = verifier(fun, argnums, has_aux, True, verify_in_time, **options)(*args)
    except OutOfTime as error:
        raise AssertionError(f"The gradient is not confirmed: {why_not(error)}") from None
    accepted = {"right", allow} if isinstance(allow, str) else {"right", *allow}
    if all(leaf.verdict in accepted for leaf in result.leaves.values()):
        return
    blame = Report()
    if result.verdict in ("wrong", "inaccurate"):
        blame = explain_subject(
            loss_subject(fun, argnums, has_aux, args, {}), DiagnosisOptions(eager=True, verify=True), budget
        )
    raise AssertionError(f"{result}\n\n{'' if blame.ok else blame}".strip())


def assert_equivalent(
    reference: Callable[..., Any] | ForeignReference | str | os.PathLike[str],
    candidate: Callable[..., Any],
    *args: Any,
    argnums: Argnums | None = 0,
    has_aux: bool = False,
) -> None:
    """Assert that `candidate` computes what `reference` does at `args`, with no tolerance. A failure names the line.

    ```python
    gg.testing.assert_equivalent(lambda x: jnp.log(jnp.sum(jnp.exp(x))), jax.nn.logsumexp, jnp.array([0.1, 0.7]))
    ```

    Args:
        reference: What is taken to be right, as for `gg.compare`: a function, a PyTorch model or a file.
        candidate: The function that should agree with it.
        *args: The arguments to call both with.
        argnums: As for `gg.compare`. Pass None for functions that aren't losses.
        has_aux: Whether the functions return `(loss, aux)`.

    Raises:
        AssertionError: If the formulas differ, the candidate loses digits, or the comparison couldn't be made.
    """
    __tracebackhide__ = True
    report = compare(reference, candidate, argnums, has_aux)(*args)
    if not report.ok:
        raise AssertionError(str(report))


def assert_finite_grads(fun: Callable[..., Any], *args: Any, argnums: Argnums = 0, has_aux: bool = False) -> None:
    """Assert that the value and the gradient of `fun` at `args` are finite, both eagerly and under `jit`.

    ```python
    gg.testing.assert_finite_grads(lambda x: gg.safe_norm(x), jnp.zeros(3))
    ```

    Args:
        fun: A function with a scalar result.
        *args: The arguments to call it with.
        argnums: The positional argument or arguments to differentiate by, as for `jax.grad`.
        has_aux: Whether `fun` returns `(loss, aux)`.

    Raises:
        AssertionError: If either holds a NaN or an infinity, if a `gg.check` in `fun` fails, or if one of these
            questions is left open, as when the time budget runs out.
    """
    __tracebackhide__ = True
    report = explain_subject(loss_subject(fun, argnums, has_aux, args, {}), DiagnosisOptions(eager=True))
    if not report.ok:
        raise AssertionError(str(report))


def assert_nonzero_grads(
    fun: Callable[..., Any], *args: Any, argnums: Argnums = 0, has_aux: bool = False, frozen: Selection = ()
) -> None:
    """Assert that every parameter gets a gradient, but those that are `frozen` or whose zero is harmless.

    ```python
    params = {"scale": jnp.ones(3), "spare": jnp.ones(3)}
    gg.testing.assert_nonzero_grads(lambda params: jnp.sum(params["scale"] ** 2), params, frozen="spare")
    ```

    Args:
        fun: A function with a scalar result.
        *args: The arguments to call it with.
        argnums: The positional argument or arguments to differentiate by, as for `jax.grad`.
        has_aux: Whether `fun` returns `(loss, aux)`.
        frozen: Leaves that are meant to get no gradient: parts of their names, or a test of a name.

    Raises:
        AssertionError: If `gg.explain` finds any error, so for a NaN too, or leaves something unverified.
    """
    __tracebackhide__ = True
    report = explain(fun, argnums, has_aux, frozen=frozen)(*args)
    failures = [finding for finding in report.findings if finding.severity == "error" or finding.kind == "unverified"]
    if failures:
        raise AssertionError(str(Report(failures)))


def _to_numpy(leaf: Any) -> np.ndarray:
    return np.asarray(jax.random.key_data(leaf) if is_array(leaf) and is_key(leaf) else leaf)


def _mismatch(actual: Any, expected: Any, rtol: float | None, atol: float | None) -> str | None:
    """Describe how two leaves differ, or return None if they agree."""
    if not all(is_array(x) or isinstance(x, int | float | complex) for x in (actual, expected)):
        return None if actual == expected else f"{actual!r}, expected {expected!r}"
    a, b = _to_numpy(actual), _to_numpy(expected)
    if a.shape != b.shape:
        return f"shape {a.shape}, expected {b.shape}"
    widths = [jnp.finfo(x.dtype).nmant for x in (a, b) if jnp.issubdtype(x.dtype, jnp.inexact)]
    default = _TOLERANCES.get(min(widths), (0.25, 1e-5)) if widths else (0, 0)
    rtol, atol = default[0] if rtol is None else rtol, default[1] if atol is None else atol
    if widths or rtol or atol:
        a, b = (x.astype(np.complex128 if np.iscomplexobj(x) else np.float64) for x in (a, b))
        wrong = ~np.isclose(a, b, rtol, atol)
    else:
        wrong = a != b
    if not np.any(wrong):
        return None
    with np.errstate(invalid="ignore"):
        # Nested in one expression, NumPy's overloads take pyright two minutes.
        distance: np.ndarray = np.abs(a * 1.0 - b)
        distance = np.nan_to_num(distance, nan=np.inf)
    gap = np.where(wrong, distance, -1)
    index = np.unravel_index(np.argmax(gap), a.shape)
    return (
        f"{int(np.sum(wrong))} of {a.size} entries differ (rtol {rtol:g}, atol {atol:g}); the worst is "
        f"{show(a[index], 8)}, expected {show(b[index], 8)}" + (f", at {[int(i) for i in index]}" if index else "")
    )


def assert_close(actual: Any, expected: Any, *, rtol: float | None = None, atol: float | None = None) -> None:
    """Assert that two pytrees agree as closely as the narrower dtype of each leaf allows. NaN never agrees.

    ```python
    gg.testing.assert_close({"w": jnp.full(3, 0.1, jnp.float16)}, {"w": np.full(3, 0.1)})
    ```

    Args:
        actual: Any pytree. Leaves that are neither numbers nor arrays are compared with `==`.
        expected: A pytree with the same structure and shapes.
        rtol: The difference allowed, as a share of the expected magnitude. By default 1e-7 in float64, 1.3e-6 in
            float32, 1e-3 in float16, 1.6e-2 in bfloat16, 0.25 in narrower floats, and 0 between integers or booleans.
        atol: The difference allowed on top of that. By default 1e-7 in float64, 1e-5 in narrower floats, and 0
            between integers or booleans.

    Raises:
        AssertionError: If they don't agree. It names each leaf that differs, with its worst entry.
    """
    __tracebackhide__ = True
    if jax.tree.structure(actual) != jax.tree.structure(expected):
        raise AssertionError(
            f"The structures differ: {jax.tree.structure(actual)}, expected {jax.tree.structure(expected)}"
        )
    pairs = zip(leaf_names(actual, "actual"), jax.tree.leaves(actual), jax.tree.leaves(expected))
    if lines := [printable(f"{name}: {words}") for name, a, b in pairs if (words := _mismatch(a, b, rtol, atol))]:
        raise AssertionError("\n".join(lines))


def _describe_argument(leaf: Any) -> str:
    """The properties of a leaf on which `jit`'s cache depends."""
    if not is_array(leaf):
        return repr(leaf)
    text = f"{leaf.dtype}{list(leaf.shape)}"
    if jax.typeof(leaf).weak_type:
        text += " (weakly typed)"
    if len(getattr(getattr(leaf, "sharding", None), "device_set", ())) > 1:
        text += f" on {leaf.sharding}"
    return text


class _ArgumentTypes:
    """The structure and the types of a call's arguments. It doesn't keep their arrays alive."""

    def __init__(self, call: Call) -> None:
        self.tree = call.tree
        self.leaves = dict(zip(call.leaf_names, map(_describe_argument, call.leaves)))

    def changes_since(self, before: "_ArgumentTypes") -> list[str]:
        changes = []
        for name in before.leaves | self.leaves:
            old, new = before.leaves.get(name, "absent"), self.leaves.get(name, "absent")
            if old != new:
                changes.append(f"{name}: {old} -> {new}")
        if not changes and before.tree != self.tree:
            changes.append(f"the structure: {before.tree} -> {self.tree}")
        return changes


def assert_no_recompile(step: _Function) -> _Function:
    """Wrap a jitted function so that any call after the first fails if it compiles, and says which argument changed.

    ```python
    step = gg.testing.assert_no_recompile(jax.jit(lambda w, batch: w - 0.1 * batch.mean()))
    w = jnp.ones(3)
    for batch in np.ones((4, 2), np.float32):
        w = step(w, batch)
    ```

    Args:
        step: A jitted function, or one that calls jitted functions.

    Returns:
        A function with the arguments and the result of `step`. A later call that compiles runs to its end, and then
        raises an `AssertionError`.
    """
    latest: _ArgumentTypes | None = None

    @wraps(step)
    def watched(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        nonlocal latest
        now = _ArgumentTypes(Call(step, args, kwargs))
        with record_compilations() as compilations:
            result = step(*args, **kwargs)
        before, latest = latest, now
        if before and compilations:
            lines = now.changes_since(before) or [
                "no argument changed: is the function built or jitted anew on each call, or an array moved to a device?"
            ]
            raise AssertionError("\n  ".join(["The step compiled again.", *map(printable, lines)]))
        return result

    return watched  # pyright: ignore[reportReturnType]
