"""NumPy in place of XLA, for the plainest operations of a replay on a CPU.

XLA takes about 25 ms to compile even a single transpose, and a transformer's gradient has over a hundred distinct
operations, most of which run in well under 1 ms. So those that only move entries, or whose result IEEE 754 defines, are
left to NumPy. They give the same bits as XLA does. Sums and matrix products may add in another order, as they also do
between any two programs that XLA compiles. Functions such as `exp` are XLA's, except in float64: that is what other
results are judged by, and its last bit doesn't matter.

A fault that depends on such rounding doesn't show this way, and is then looked for in the compiled program.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from .._jax.equations import jaxpr_and_consts
from .._jaxpr.devices import current_device, devices_of

# NumPy makes several passes on one core. For larger arrays, XLA's speed pays for its compilation.
MAX_ENTRIES = 1 << 20

_CHUNK = 1 << 15  # entries; several passes over this many stay in a core's cache
_FLOATS = (np.dtype(np.float32), np.dtype(np.float64))

Kernel = Callable[..., Any]  # gets the operands and, by keyword, the parameters; None leaves the operation to XLA


def can_stand_in(values: Iterable[Any]) -> bool:
    """Whether NumPy may be used for a program that starts from these values."""
    if current_device().platform != "cpu":
        return False
    for value in values:
        devices = devices_of(value)
        if len(devices) > 1 or any(device.platform != "cpu" for device in devices):
            return False
        # XLA reads a subnormal number as zero, and NumPy doesn't. Neither makes any here, so only inputs can hold one.
        dtype = getattr(jax.typeof(value), "dtype", None)
        if isinstance(dtype, np.dtype) and dtype in _FLOATS and _has_subnormal(np.asarray(value, dtype)):
            return False
    return True


def _has_subnormal(x: np.ndarray) -> bool:
    """With the sign shifted out, a float's bits order as its size does. Taking 1 away then wraps 0 to the very top."""
    unsigned = f"u{x.itemsize}"
    bits = x.ravel(order="K").view(unsigned)
    smallest_normal = (np.finfo(x.dtype).tiny.view(unsigned) << 1) - 1
    for start in range(0, x.size, _CHUNK):
        sizes = bits[start : start + _CHUNK] << 1
        sizes -= 1
        if sizes.min() < smallest_normal:
            return True
    return False


def compute(eqn: core.JaxprEqn, operands: Sequence[Any]) -> list[np.ndarray] | None:
    """The results of an equation, or None if it is left to XLA."""
    name = eqn.primitive.name
    kernel = _MOVES.get(name) or _EXACT.get(name) or _ROUNDED.get(name) or _IN_FLOAT64.get(name)
    avals: list[Any] = [var.aval for var in [*eqn.invars, *eqn.outvars]]
    if kernel is None or not all(_is_plain(aval) and aval.size <= MAX_ENTRIES for aval in avals):
        return None
    results_avals = avals[len(operands) :]
    is_rounded, dtypes = name in _ROUNDED or name in _IN_FLOAT64, {aval.dtype for aval in avals}
    if is_rounded and (len(dtypes) > 1 or dtypes.isdisjoint(_FLOATS if name in _ROUNDED else [np.dtype(np.float64)])):
        return None

    arrays = [np.asarray(operand, aval.dtype) for operand, aval in zip(operands, avals)]
    with np.errstate(all="ignore"):
        results = kernel(*arrays, **eqn.params)
        if results is None:
            return None
        if not eqn.primitive.multiple_results:
            results = [results]
        results = [np.asarray(result, aval.dtype) for result, aval in zip(results, results_avals, strict=True)]
        return [_flushed(result) for result in results] if is_rounded else results


def _is_plain(aval: Any) -> bool:
    """Whether a type is that of an array of booleans, whole bytes of integers, float32 or float64."""
    dtype = getattr(aval, "dtype", None)
    return isinstance(dtype, np.dtype) and (dtype.kind in "biu" or dtype in _FLOATS)


def _flushed(result: np.ndarray) -> np.ndarray:
    """XLA's CPU code rounds subnormal results to zero. That underflow is the cause of many a division by zero."""
    if not _has_subnormal(result):
        return result
    return np.where(np.abs(result) < np.finfo(result.dtype).tiny, np.copysign(0, result), result)


def _ufunc(function: np.ufunc) -> Kernel:
    return lambda *operands, **params: function(*operands)


def _broadcast_in_dim(x: np.ndarray, *, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: Any) -> Any:
    if list(broadcast_dimensions) != sorted(broadcast_dimensions):
        return None
    new_axes = tuple(axis for axis in range(len(shape)) if axis not in broadcast_dimensions)
    return np.broadcast_to(np.expand_dims(x, new_axes), shape)


def _reshape(x: np.ndarray, *, new_sizes: Sequence[int], dimensions: Sequence[int] | None, **_: Any) -> np.ndarray:
    return np.reshape(x if dimensions is None else x.transpose(dimensions), new_sizes)


def _slice(x: np.ndarray, *, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> np.ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _iota(*, shape: Sequence[int], dimension: int, **_: Any) -> np.ndarray:
    return np.broadcast_to(np.indices(shape, sparse=True)[dimension], shape)


def _convert(x: np.ndarray, *, new_dtype: np.dtype, **_: Any) -> np.ndarray | None:
    """Only conversions that can't overflow or underflow, since XLA has its own rules for those."""
    is_integer_to_float = x.dtype.kind in "iu" and x.dtype.itemsize <= 4 and new_dtype in _FLOATS
    return x if is_integer_to_float or np.can_cast(x.dtype, new_dtype) else None


def _select(which: np.ndarray, *cases: np.ndarray) -> np.ndarray | None:
    return np.where(which, cases[-1], cases[0]) if which.dtype == bool else None


def _extreme(function: np.ufunc, tie: np.ufunc) -> Kernel:
    """XLA orders -0.0 below 0.0, and NumPy takes whichever comes first. So equal operands have their bits joined."""

    def kernel(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        if x.dtype not in _FLOATS:
            return function(x, y)
        bits = f"u{x.dtype.itemsize}"
        return np.where(x == y, tie(x.view(bits), y.view(bits)).view(x.dtype), function(x, y))

    return kernel


def _largest_or_least(function: np.ufunc) -> Kernel:
    """A result of 0 is left to XLA, for the sake of its sign, and so is that of no entries."""

    def kernel(x: np.ndarray, *, axes: Sequence[int], **_: Any) -> np.ndarray | None:
        result = function.reduce(x, tuple(axes)) if x.size else None
        return None if result is None or (x.dtype in _FLOATS and not np.all(result)) else result

    return kernel


def _for_flags(function: np.ufunc) -> Kernel:
    return lambda x, *, axes, **_: function.reduce(x, tuple(axes)) if x.dtype == bool else None


def _reduce(*operands: np.ndarray, jaxpr: Any, dimensions: Sequence[int], **_: Any) -> list[np.ndarray] | None:
    """Several sums or extremes at once, each of its own operand."""
    body, count = jaxpr_and_consts(jaxpr)[0], len(operands) // 2
    functions = [{"add": np.add, "max": np.maximum, "min": np.minimum}.get(eqn.primitive.name) for eqn in body.eqns]
    wiring = [(eqn.invars, eqn.outvars) for eqn in body.eqns]
    if wiring != [([body.invars[i], body.invars[count + i]], [body.outvars[i]]) for i in range(count)]:
        return None
    if None in functions or any(x.dtype not in _FLOATS for x in operands):
        return None
    pairs = zip(filter(None, functions), operands, operands[count:])
    return [_flushed(np.asarray(fun.reduce(x, tuple(dimensions), initial=start))) for fun, x, start in pairs]


def _small_power(x: np.ndarray, *, y: int) -> np.ndarray | None:
    """Up to the third power, there is only one order to multiply in."""
    return math.prod([x] * (y - 1), start=x) if y in (2, 3) else None


def _dot_general(x: np.ndarray, y: np.ndarray, *, dimension_numbers: Any, precision: Any, **_: Any) -> Any:
    if isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return None
    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    x_free = [axis for axis in range(x.ndim) if axis not in (*x_summed, *x_batch)]
    y_free = [axis for axis in range(y.ndim) if axis not in (*y_summed, *y_batch)]
    product = np.matmul(_as_matrices(x, x_batch, x_free, x_summed), _as_matrices(y, y_batch, y_summed, y_free))
    return product.reshape([x.shape[axis] for axis in (*x_batch, *x_free)] + [y.shape[axis] for axis in y_free])


def _as_matrices(x: np.ndarray, *groups: Sequence[int]) -> np.ndarray:
    """An array with each group of its axes merged into one."""
    sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
    return np.ascontiguousarray(x.transpose([axis for group in groups for axis in group])).reshape(sizes)


_MOVES: dict[str, Kernel] = {
    "broadcast_in_dim": _broadcast_in_dim,
    "concatenate": lambda *arrays, dimension: np.concatenate(arrays, dimension),
    "convert_element_type": _convert,
    "iota": _iota,
    "reshape": _reshape,
    "rev": lambda x, *, dimensions: np.flip(x, dimensions),
    "select_n": _select,
    "slice": _slice,
    "split": lambda x, *, sizes, axis: np.split(x, np.cumsum(sizes[:-1], dtype=int), axis),
    "squeeze": lambda x, *, dimensions: np.squeeze(x, dimensions),
    "stop_gradient": lambda x: x,
    "stack": lambda *arrays, axis: np.stack(arrays, axis),
    "transpose": lambda x, *, permutation: x.transpose(permutation),
}
_EXACT: dict[str, Kernel] = {
    "abs": _ufunc(np.abs),
    "and": _ufunc(np.bitwise_and),
    "eq": _ufunc(np.equal),
    "ge": _ufunc(np.greater_equal),
    "gt": _ufunc(np.greater),
    "is_finite": _ufunc(np.isfinite),
    "le": _ufunc(np.less_equal),
    "lt": _ufunc(np.less),
    "max": _extreme(np.maximum, np.bitwise_and),
    "min": _extreme(np.minimum, np.bitwise_or),
    "ne": _ufunc(np.not_equal),
    "neg": _ufunc(np.negative),
    "not": _ufunc(np.invert),
    "or": _ufunc(np.bitwise_or),
    "reduce": _reduce,
    "reduce_and": _for_flags(np.logical_and),
    "reduce_max": _largest_or_least(np.maximum),
    "reduce_min": _largest_or_least(np.minimum),
    "reduce_or": _for_flags(np.logical_or),
}
# Only for operands and results of one floating-point dtype.
_ROUNDED: dict[str, Kernel] = {
    "add": _ufunc(np.add),
    "add_any": _ufunc(np.add),
    "div": _ufunc(np.divide),
    "dot_general": _dot_general,
    "integer_pow": _small_power,
    "mul": _ufunc(np.multiply),
    "reduce_sum": lambda x, *, axes, **_: np.sum(x, tuple(axes)),
    "square": _ufunc(np.square),
    "sub": _ufunc(np.subtract),
}
_IN_FLOAT64: dict[str, Kernel] = {
    "exp": _ufunc(np.exp),
    "log": _ufunc(np.log),
    "log1p": _ufunc(np.log1p),
    "rsqrt": lambda x, **_: 1 / np.sqrt(x),
    "sqrt": _ufunc(np.sqrt),
}
