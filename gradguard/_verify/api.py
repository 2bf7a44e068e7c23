"""The verifiers as transforms."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._program import compat
from .._program.calls import Traced, is_traced
from .._program.deadline import check_deadline, current_deadline
from .._program.derivative import Argnums, Differentiated, as_loss, check_function
from .._program.graph import is_inexact
from .._program.widen import in_64_bits
from .._report.progress import track
from .compare import Comparison, worst
from .differences import EVALUATIONS
from .problem import Problem
from .result import Code, LeafCheck, Verification

MAX_INPUTS = 20_000
MAX_ENTRIES = 4_000_000
SMALL_INPUTS, SMALL_OUTPUTS = 32, 64  # up to here, checking every entry is the default
CHUNK = 128

Mode = Literal["reverse", "forward"]


def _shapes(*shape: int) -> Any:
    whole, real = (jax.ShapeDtypeStruct(shape, dtype) for dtype in (jnp.int32, jnp.result_type(float)))
    fields: list[Any] = [whole, real, whole, real, real, real]
    return LeafCheck(*fields)


def _every_element(problem: Problem, seed: int) -> LeafCheck:
    """Verdicts of shape (inputs, outputs)."""
    size = min(CHUNK, problem.size)

    def chunk(start: jax.Array, iterations: jax.Array, *values: Any) -> LeafCheck:
        comparison = Comparison(problem, values, iterations, True, seed)
        return lax.map(comparison.element, jnp.minimum(start + jnp.arange(size), problem.size - 1))

    run = in_64_bits(chunk, _shapes(size, problem.out_size))
    arguments = [problem.iterations(), *problem.values]
    starts = np.arange(0, problem.size, size, dtype=np.int32)
    if is_traced(problem.values) or compat.is_staging():
        found = jax.tree.map(jnp.concatenate, lax.map(lambda start: run(start, *arguments), starts))
    else:
        # A diagnosis has a progress line of its own.
        shown = len(starts) > 1 and sys.stderr.isatty() and not current_deadline()
        parts = []
        for start in track(starts, "Verifying", shown):
            check_deadline()
            parts.append(jax.block_until_ready(run(start, *arguments)))
        found = jax.tree.map(lambda *xs: jnp.concatenate(xs), *parts)
    return jax.tree.map(lambda x: x[: problem.size], found)


def _sampled(problem: Problem, seed: int) -> tuple[LeafCheck, jax.Array]:
    arguments = [problem.iterations(), *problem.values]

    def run(narrow: bool) -> tuple[LeafCheck, jax.Array]:
        check_deadline()
        sample = lambda iterations, *values: Comparison(problem, values, iterations, False, seed).sample(narrow)
        return in_64_bits(sample, (_shapes(len(problem.shapes)), jax.ShapeDtypeStruct((), jnp.int32)))(*arguments)

    if not is_traced(problem.values) and not compat.is_staging() and (quick := run(False))[1]:
        return quick
    return run(True)


def _worst_of(checks: LeafCheck) -> LeafCheck:
    flat = jax.tree.map(jnp.ravel, checks)
    position = worst(flat)
    return jax.tree.map(lambda x: x[position], flat)


def _check(
    problem: Problem, exhaustive: bool | None, seed: int, finite: bool
) -> tuple[list[LeafCheck], Any, LeafCheck | None]:
    """Each leaf's verdict, the number of evaluations and, if every entry was checked, each entry's verdict."""
    spans, entries = list(zip(problem.bounds, problem.bounds[1:])), None
    if exhaustive or (exhaustive is None and problem.size <= SMALL_INPUTS and problem.out_size <= SMALL_OUTPUTS):
        entries, cost = _every_element(problem, seed), jnp.int32(2 * EVALUATIONS * problem.size)
    else:
        sampled, cost = _sampled(problem, seed)

    @jax.jit
    def summarise(found: LeafCheck, values: list[Any]) -> list[LeafCheck]:
        leaves = []
        flags = [True] * len(spans) if finite else problem.finite(lax.stop_gradient(values))
        for i, ((lo, hi), flag) in enumerate(zip(spans, flags)):
            part = slice(lo, hi) if entries else slice(i, i + 1)
            leaf = _worst_of(jax.tree.map(lambda x, part=part: x[part], found))
            code = jnp.where(flag | (leaf.code == Code.NO_VALUE), leaf.code, jnp.int32(Code.NONFINITE))
            leaves.append(
                dataclasses.replace(leaf, code=code, index=jnp.where(leaf.index < 0, -1, leaf.index - int(lo)))
            )
        return leaves

    return summarise(entries or sampled, problem.values), cost, entries  # pyright: ignore[reportPossiblyUnboundVariable]


def _check_options(mode: str, order: int) -> None:
    if mode not in ("reverse", "forward"):
        raise ValueError(f"mode must be 'reverse' or 'forward', but got {mode!r}.")
    if order not in (1, 2):
        raise ValueError(f"order must be 1 or 2, but got {order!r}.")


@compat.lenient()
def verify_traced(
    traced: Traced,
    indices: Sequence[int],
    outs: Sequence[int] = (0,),
    *,
    mode: Mode = "reverse",
    order: int = 1,
    exhaustive: bool | None = None,
    seed: int = 0,
    finite: bool = False,
) -> Verification:
    """Verify outputs `outs` against inputs `indices`. The whole Jacobians, if any, are lists by output, then input.

    `finite` says that the derivative is already known to be finite in the user's own precision.
    """
    filled = [i for i in indices if jnp.size(traced.values[i])]
    out_avals: list[Any] = [traced.jaxpr.outvars[i].aval for i in outs]
    inputs, outputs = sum(jnp.size(traced.values[i]) for i in filled), sum(aval.size for aval in out_avals)
    if not inputs or not outputs:
        raise ValueError("There is nothing to verify: the function has no floating-point input or output entries.")
    if exhaustive and (inputs > MAX_INPUTS or inputs * max(outputs, inputs * (order - 1)) > MAX_ENTRIES):
        raise ValueError(
            f"An exhaustive check is limited to {MAX_INPUTS:,} inputs and {MAX_ENTRIES:,} derivatives, but this has "
            f"{inputs:,} inputs and {outputs:,} outputs. Leave exhaustive out: random directions cost the same at any "
            "size, and narrow down to the element on failure."
        )
    problem = Problem(traced.jaxpr, traced.values, filled, outs, mode, 1)
    leaves, cost, entries = _check(problem, exhaustive, seed, finite)
    if order == 2:
        second, more, _ = _check(Problem(traced.jaxpr, traced.values, filled, outs, mode, 2), exhaustive, seed, False)
        leaves = [_worst_of(jax.tree.map(lambda *xs: jnp.stack(xs), *pair)) for pair in zip(leaves, second)]
        cost += more

    def jacobians(matrix: jax.Array) -> list[list[Any]]:
        blocks = []
        for rows in jax.vmap(problem.outputs, out_axes=-1)(matrix):
            lead = rows.shape[:-1]
            parts = dict(zip(filled, jax.vmap(problem.leaves)(rows.reshape(-1, problem.size))))
            whole = lambda i, x: x[:, 0] - 1j * x[:, 1] if jnp.iscomplexobj(traced.values[i]) else x
            shape = lambda i, lead=lead: (*lead, *jnp.shape(traced.values[i]))
            blocks.append(
                [whole(i, parts[i]).reshape(shape(i)) if i in parts else jnp.zeros(shape(i)) for i in indices]
            )
        return blocks

    names = [str(traced.names[i]) for i in filled]
    code = jnp.max(jnp.stack([leaf.code for leaf in leaves]))
    places = [f"{what} at {site.frames[0].place}" if site.frames else what for site, what in problem.deliberate]
    limit = f"{problem.limit} can't be widened to 64 bits, so only errors above the uncertainty shown can be seen"
    return Verification(
        ok=code == Code.RIGHT,
        code=code,
        leaves=dict(zip(names, leaves)),
        evaluations=cost,
        analytic=entries and jax.jit(jacobians)(entries.analytic),
        numeric=entries and jax.jit(jacobians)(entries.numeric),
        shapes=tuple(zip(names, problem.shapes)),
        deliberate=", ".join(dict.fromkeys(places)),
        note=limit if problem.limit else "",
    )


def verifier(
    fun: Callable[..., Any],
    argnums: Argnums,
    has_aux: bool,
    scalar: bool,
    run: Callable[..., Verification] = verify_traced,
    **options: Any,
) -> Callable[..., Verification]:
    """`verify_grad` if `scalar`, and otherwise `verify_jacobian`. `run` stands in for `verify_traced`."""
    check_function(fun, argnums)
    _check_options(options.get("mode", "reverse"), options.get("order", 1))

    @functools.wraps(fun, updated=())
    def main(*args: Any, **kwargs: Any) -> Any:
        result = (as_loss(fun, has_aux) if scalar else fun)(*args, **kwargs)
        return result[0] if has_aux else result

    @functools.wraps(fun, updated=())
    def verify(*args: Any, **kwargs: Any) -> Verification:
        wrt = Differentiated(main, argnums, args, kwargs)
        traced = wrt.call.trace_anyhow()
        count = len(traced.jaxpr.outvars)
        outs = [i for i in range(traced.layout.count) if is_inexact(traced.jaxpr.outvars[i].aval)]
        result = run(traced, wrt.indices(traced), outs, **options)

        def nested(blocks: Any) -> Any:
            by_output = dict(zip(outs, map(wrt.tree, blocks)))
            return traced.layout.result([by_output.get(i) for i in range(count)])

        if result.analytic is None:
            return result
        return dataclasses.replace(result, analytic=nested(result.analytic), numeric=nested(result.numeric))

    return verify


def verify_grad(
    fun: Callable[..., Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    mode: Mode = "reverse",
    order: int = 1,
    exhaustive: bool | None = None,
    seed: int = 0,
) -> Callable[..., Verification]:
    """Make a function that compares `jax.grad(fun)` with 64-bit finite differences, also under `jit` and `vmap`.

    ```python
    result = gg.verify_grad(lambda x: jnp.sum(x**3))(jnp.array([1.0, 2.0]))
    print(result)   # a table, leaf by leaf
    assert result.ok
    ```

    Args:
        fun: A function with a scalar result.
        argnums: The positional argument or arguments to differentiate by, as for `jax.grad`.
        has_aux: Whether `fun` returns a pair, of which only the first part is differentiated.
        mode: Check `"reverse"`-mode or `"forward"`-mode derivatives.
        order: With 2, check second derivatives too.
        exhaustive: Check every entry, not random directions. By default this is done for up to 32 inputs. It is
            refused above 20,000 inputs or 4 million derivatives.
        seed: Chooses the random directions.

    Returns:
        A function that takes the arguments of `fun` and returns a `Verification`.
    """
    return verifier(fun, argnums, has_aux, True, mode=mode, order=order, exhaustive=exhaustive, seed=seed)


def verify_jacobian(
    fun: Callable[..., Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    mode: Mode = "reverse",
    order: int = 1,
    exhaustive: bool | None = None,
    seed: int = 0,
) -> Callable[..., Verification]:
    """Like `verify_grad`, for a function that returns any pytree of arrays.

    ```python
    result = gg.verify_jacobian(jnp.sin)(jnp.zeros(2))
    assert result.ok and jnp.allclose(result.numeric, jnp.eye(2))
    ```

    Args:
        fun: A function whose floating-point results are checked.
        argnums: The positional argument or arguments to differentiate by, as for `jax.grad`.
        has_aux: Whether `fun` returns a pair, of which only the first part is differentiated.
        mode: Check `"reverse"`-mode or `"forward"`-mode derivatives.
        order: With 2, check second derivatives too.
        exhaustive: Check every entry, not random directions. By default this is done for up to 32 inputs and 64
            outputs. It is refused above 20,000 inputs or 4 million derivatives.
        seed: Chooses the random directions.

    Returns:
        A function that takes the arguments of `fun` and returns a `Verification`.
    """
    return verifier(fun, argnums, has_aux, False, mode=mode, order=order, exhaustive=exhaustive, seed=seed)
