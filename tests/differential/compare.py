"""How a checked run differs from what it should be. Each difference is a pair: its kind, and its details."""

import jax
import jax.numpy as jnp
import numpy as np
from support import blames

from .observe import Array

ROUNDINGS = 16  # a check changes what XLA fuses, and so where it rounds and in which order it sums


def close(ours, theirs, precision):
    if not jnp.issubdtype(theirs.dtype, jnp.inexact):
        return np.array_equal(ours, theirs)
    limits = max(jnp.finfo(precision), jnp.finfo(theirs.dtype), key=lambda limits: float(limits.eps))
    ours, theirs = ours.astype(complex), theirs.astype(complex)
    # Numbers in these programs are about 1. A result near 0 comes from cancellation, and has the error of its terms.
    scale = max(np.abs(theirs).max(initial=0), 1 / max(theirs.size, 1))
    return np.allclose(ours, theirs, rtol=0, atol=ROUNDINGS * float(limits.eps) * max(scale, float(limits.tiny)))


def leaf_differences(ours, theirs, precision):
    if not (isinstance(ours, Array) and isinstance(theirs, Array)):
        if type(ours) is not type(theirs) or ours != theirs:
            yield "value", f"{ours}, not {theirs}"
        return
    for field in ("kind", "dtype", "shape", "weak_type"):
        if getattr(ours, field) != getattr(theirs, field):
            yield field, f"{getattr(ours, field)}, not {getattr(theirs, field)}"
    if ours.shape != theirs.shape:
        return
    if ours.sharding and theirs.sharding and not ours.sharding.is_equivalent_to(theirs.sharding, len(ours.shape)):
        yield "sharding", f"{ours.sharding}, not {theirs.sharding}"
    if theirs.values is not None and not close(ours.values, theirs.values, precision):
        yield "value", f"{ours.values.ravel()[:4]}, not {theirs.values.ravel()[:4]}"


def result_differences(ours, theirs, precision):
    for part in theirs:
        if jax.tree.structure(ours[part]) != jax.tree.structure(theirs[part]):
            yield f"structure of {part}", f"{jax.tree.structure(ours[part])}, not {jax.tree.structure(theirs[part])}"
            continue
        for (path, a), b in zip(jax.tree.leaves_with_path(ours[part]), jax.tree.leaves(theirs[part])):
            for kind, details in leaf_differences(a, b, precision):
                # `ok` is made by the form, so only its value counts.
                if part != "ok" or kind == "value":
                    yield f"{kind} of {part}", f"{part}{jax.tree_util.keystr(path)} is {details}"


def healthy_differences(checked, plain, precision):
    for report in checked.reports:
        yield "a false report", str(report)
    for warning in checked.warnings - plain.warnings:
        yield "a new warning", warning
    for ours, theirs in zip(checked.calls, plain.calls):
        yield from result_differences(ours.out, theirs.out, precision)
        if ours.traces > theirs.traces:
            yield "more traces", f"the loss ran {ours.traces} times, not {theirs.traces}"
        if ours.compiled.count("jit(step)") > max(theirs.compiled.count("jit(step)"), 1):
            yield "the step compiles twice", str(ours.compiled)
    if len(checked.calls) == len(plain.calls):
        ours, theirs = checked.calls[-1].compiled, plain.calls[-1].compiled
        if len(ours) > len(theirs):
            yield "a repeated call compiles", f"{ours}, not {theirs}"


def faulty_differences(checked, policy):
    """One call with a planted fault gives one report, of the planted line. A status is False instead."""
    expected = 0 if policy == "status" else 1
    if len(checked.reports) != expected:
        yield f"{len(checked.reports)} reports of a fault", "\n".join(map(str, checked.reports))
    elif policy == "status":
        if checked.calls[0].out["ok"].values.all():
            yield "the status misses a fault", ""
    elif not blames(checked.reports[0].findings[0]):
        yield "the report misses the line", str(checked.reports[0])
