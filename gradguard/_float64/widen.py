"""Evaluating a jaxpr with every floating-point operation in 64 bits: "widening" it.

Casting the inputs isn't enough. Dtypes are also written into parameters and constants, some operations exist only in
their own dtype (they are "narrow"), and many of JAX's functions choose their algorithm by dtype while they are traced.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from .._jax.arrays import is_inexact
from .._jax.config import allow_promotion, enable_x64
from .._jax.equations import bind, is_closed, is_high, is_jaxpr, jaxpr_and_consts
from .._jax.kernel_names import KERNELS
from .._jaxpr.compile.constants import as_written, is_lost
from .._jaxpr.devices import TF32_EPS
from .._jaxpr.flat import lower
from .._jaxpr.identify.jax_calls import FlatFunction, OriginalFunction, original_of
from .._jaxpr.identify.kernels import (
    ORDINARY,
    foreign_body,
    is_foreign,
    lowers_to_plain_operations,
    only_raises,
    try_tracing,
)
from .._jaxpr.interpreter import Interpreter
from .._jaxpr.rewrite.side_effects import PASS_THROUGH, quiet_rule
from .._jaxpr.sites import PRODUCTS, Site, all_sites, binders, bodies
from .._report import Frame
from .jax_constants import Scalar, mathematical_constant, scalar_of, wide_scalars, written_factors

FLOAT64_CALL = "in_float64"  # the primitive of `primitive.py`
_BITCAST = "bitcast_convert_type"
# These are tied to the bits of their dtype, or to code that JAX can't see. `is_narrow` finds others by trial.
# A sampler would draw other numbers in 64 bits.
NARROW = KERNELS | {_BITCAST, "random_gamma"}
# A 32-bit algorithm is this close to the true value, wherever it holds at all.
_AGREEMENT = 1e-4
_DTYPE_PARAMS = ("dtype", "new_dtype", "out_dtype", "preferred_element_type")


def wide_dtype(dtype: Any) -> Any:
    if not jnp.issubdtype(dtype, jnp.inexact):
        return dtype
    return np.dtype(np.complex128 if jnp.issubdtype(dtype, jnp.complexfloating) else np.float64)


def wide(value: Any) -> Any:
    """A floating-point value in 64 bits, and any other as it is."""
    aval = jax.typeof(value)
    return lax.convert_element_type(value, wide_dtype(aval.dtype)) if is_inexact(aval) else value


def _wide_jaxpr(closed: Any) -> Any:
    jaxpr, consts = jaxpr_and_consts(closed)
    shapes = [jax.ShapeDtypeStruct(var.aval.shape, wide_dtype(var.aval.dtype)) for var in jaxpr.invars]
    traced = jax.make_jaxpr(lambda *args: widened(jaxpr)(*consts, *args))(*shapes)
    return traced if is_closed(closed) else traced.jaxpr


def is_narrow(site: Site) -> bool:
    """Whether an operation has to run in the dtype that it was traced with."""
    eqn = site.eqn
    if site.name in NARROW or (site.name == "nextafter" and site.in_sampler):
        return True
    if site.name == FLOAT64_CALL:
        return eqn.params["opaque"] is not None
    if bodies(eqn):
        return False
    if any(map(_holds_arrays, eqn.params.values())):
        return True
    if site.name in ORDINARY or site.name.startswith(PASS_THROUGH) or not _float_dtypes(site):
        return False
    if (inner := foreign_body(site)) is not None:
        # Libraries often wrap a kernel in a second primitive, which carries its batching and sharding rules.
        return any(map(_is_kernel, all_sites(inner[0])))
    return _fails_in_64_bits(site)


def _is_kernel(site: Site) -> bool:
    """Whether a narrow operation does floating-point work, unlike a bitcast or the callback that raises an error."""
    return (
        site.name not in (_BITCAST, "nextafter")
        and bool(_float_dtypes(site))
        and is_narrow(site)
        and not only_raises(site)
    )


def _float_dtypes(site: Site) -> list[Any]:
    avals: list[Any] = [var.aval for var in [*site.eqn.invars, *site.eqn.outvars]]
    return [aval.dtype for aval in avals if is_inexact(aval)]


def _fails_in_64_bits(site: Site) -> bool:
    """Try an unknown primitive: it must take 64-bit operands, give 64-bit results, and call no foreign code."""
    eqn = site.eqn
    avals: list[Any] = [var.aval for var in eqn.invars]
    if not all(isinstance(aval, jax.core.ShapedArray) for aval in avals):
        return False
    own_shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
    wide_shapes = [jax.ShapeDtypeStruct(aval.shape, wide_dtype(aval.dtype)) for aval in avals]
    with enable_x64(True), allow_promotion():
        # A failure is put down to the dtype only if the same trial passes in the primitive's own. A collective, for
        # one, fails both, since it is taken out of its mesh.
        own = try_tracing(lambda *args: bind(eqn, args), own_shapes)
        if own is None:
            return False
        trial = try_tracing(lambda *args: _bind_wide(eqn, args), wide_shapes)
        if trial is None or any(out.dtype != wide_dtype(out.dtype) for out in trial.out_info):
            return True
        is_plain = lowers_to_plain_operations(trial)
        if is_plain is None:
            return is_foreign(site) or lowers_to_plain_operations(own) is not None
        return not is_plain


def narrow_precision(site: Site, moving: Sequence[bool]) -> float:
    """The machine epsilon of a narrow operation: the largest among its results and its `moving` operands."""
    operands = [var for var, moves in zip(site.eqn.invars, moving) if moves]
    avals: list[Any] = [var.aval for var in [*operands, *site.eqn.outvars]]
    steps = [float(jnp.finfo(aval.dtype).eps) for aval in avals if is_inexact(aval)]
    if site.eqn.params.get("cudnn_allow_tf32"):
        steps.append(TF32_EPS)
    return max(steps, default=0.0)


def _holds_arrays(param: Any) -> bool:
    return is_jaxpr(param) and any(var.aval.shape for var in jaxpr_and_consts(param)[0].invars)


def _bind_wide(eqn: Any, args: Sequence[Any]) -> list[Any]:
    """Apply a primitive to 64-bit operands, with the parameters that name a dtype changed to match."""
    changes = {name: wide_dtype(eqn.params[name]) for name in _DTYPE_PARAMS if eqn.params.get(name) is not None}
    changes |= {name: _wide_jaxpr(value) for name, value in eqn.params.items() if is_jaxpr(value)}
    if "precision" in eqn.params:
        changes["precision"] = None
    if "weak_type" in eqn.params and is_inexact(eqn.outvars[0].aval):
        changes["weak_type"] = False
    return bind(eqn, args, **changes)


def wide_results(site: Site, args: Sequence[Any]) -> list[Any]:
    """One operation that holds no sub-program, in 64 bits if it can be."""
    eqn: Any = site.eqn
    if is_narrow(site):
        narrow = [jnp.asarray(x, var.aval.dtype) if is_inexact(var.aval) else x for x, var in zip(args, eqn.invars)]
        return [wide(x) for x in bind(eqn, narrow)]
    if site.name == FLOAT64_CALL:
        return _as_wide_results(eqn, wide_call(args, **eqn.params))
    args = [wide(x) for x in args]
    if (inner := foreign_body(site)) is not None:
        return widened(inner[0])(*inner[1], *args)
    if site.name == "reduce_precision":
        return args
    return _as_wide_results(eqn, _bind_wide(eqn, args))


def wide_call(
    args: Sequence[Any],
    jaxpr: core.Jaxpr,
    exact_constants: bool,
    in_any_dtype: FlatFunction | None = None,
    opaque: FlatFunction | None = None,
) -> list[Any]:
    """The results of the primitive in `primitive.py`, before they are rounded. That file explains the parameters."""
    if opaque:
        return opaque(*args)
    if in_any_dtype:
        return in_any_dtype(*map(wide, args))
    consts: list[Any] = []
    if is_high(jaxpr):
        avals: list[Any] = [var.aval for var in binders(jaxpr)]
        with enable_x64(any(aval.dtype in (np.float64, np.complex128, np.int64) for aval in avals)):
            jaxpr, consts = lower(Interpreter(jaxpr), avals)
    return widened(jaxpr, exact_constants)(*consts, *args)


def _as_wide_results(eqn: Any, outs: Sequence[Any]) -> list[Any]:
    """Widen an equation's floating-point results. Integers get back the dtype that the program was traced with."""
    return [
        wide(x) if is_inexact(var.aval) or x.dtype == var.aval.dtype else x.astype(var.aval.dtype)
        for x, var in zip(outs, eqn.outvars)
    ]


def _in_64_bits(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
    if not bodies(site.eqn):
        return wide_results(site, args)
    args = [wide(x) for x in args]
    original = original_of(site.eqn)
    if original and not original.is_differentiated:
        return _as_wide_results(site.eqn, original(*args))
    outs = [wide(x) for x in interpreter.enter(site, args)]
    # Of several results, one may mean nothing by itself, as the numerator of `expm`'s approximant doesn't.
    return _checked_by(original, site, args, outs) if original and original.values == 1 else outs


def _checked_by(original: OriginalFunction, site: Site, args: list[Any], outs: list[Any]) -> list[Any]:
    """The results of a call of one of JAX's functions that has already been differentiated.

    Such a call returns the function's values, and what the backward pass needs. The values come from `original`, traced
    again in 64 bits. The rest can only come from `outs`, the 32-bit algorithm run in 64 bits. Where that algorithm
    misses the true value, its slope can't be trusted either, and so is made NaN.
    """
    values = original(*args)
    mixes_entries = any(inner.name in PRODUCTS for inner in all_sites(bodies(site.eqn)[0].jaxpr))
    misses = []
    for value, own in zip(values, outs):
        if value is not None and is_inexact(jax.typeof(value)):
            scale = jnp.max(jnp.abs(value), initial=0) if mixes_entries else jnp.abs(value)
            tolerance = max(_AGREEMENT, 8 * narrow_precision(site, []))
            misses.append(jnp.abs(own - value) > tolerance * scale)

    def kept(own: Any) -> Any:
        for miss in misses if is_inexact(jax.typeof(own)) else ():
            own = jnp.where(miss if miss.shape == own.shape else miss.any(), np.nan, own)
        return own

    return _as_wide_results(site.eqn, [kept(own) if value is None else value for value, own in zip(values, outs)])


class _Widener(Interpreter):
    """The interpreter behind `widened`. It also gives constants the values that they would have in a 64-bit trace."""

    def __init__(self, jaxpr: core.Jaxpr, exact_constants: bool, inline: bool) -> None:
        super().__init__(jaxpr, lambda site: quiet_rule(site) or self._rule, inline=inline)
        self._exact_constants = exact_constants
        # The equations of a derivative have the same lines as the call that they come from.
        self._scalars: dict[Scalar, dict[tuple[Frame, ...], float]] = {}
        for site in self.sites:
            for eqn in site.eqn.params["jaxpr"].eqns if site.eqn.params.get("in_any_dtype") else [site.eqn]:
                for scalar, value in wide_scalars(eqn).items():
                    self._scalars.setdefault(scalar, {})[tuple(site.frames)] = value

    def _rule(self, interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
        for i, factor in written_factors(site.eqn).items():
            args[i] = np.float64(factor)
        for i, atom in enumerate(site.eqn.invars):
            scalar = scalar_of(site.eqn, atom)
            if scalar in self._scalars and tuple(site.frames) in self._scalars[scalar]:
                args[i] = np.float64(self._scalars[scalar][tuple(site.frames)])
            elif scalar and (number := mathematical_constant(site, atom)):
                args[i] = np.float64(number)
        return _in_64_bits(self, site, args)

    def literal(self, atom: core.Literal) -> Any:
        number = as_written(atom.val)
        if number is not None and (self._exact_constants or is_lost(atom.val)):
            return np.asarray(number, wide_dtype(atom.val.dtype))
        return super().literal(atom)

    def body(self, site: Site, branch: int, args: Sequence[Any]) -> list[Any]:
        return [wide(x) for x in super().body(site, branch, args)]


def widened(jaxpr: core.Jaxpr, exact_constants: bool = False, inline: bool = True) -> Callable[..., list[Any]]:
    """The program on 64-bit values. Call it only with 64-bit types switched on, and don't differentiate it.

    Args:
        exact_constants: Give every constant the value that the user wrote. Otherwise only those get it that their dtype
            has turned into 0 or infinity, and 16-bit factors. A reference must leave this off: its inputs were rounded
            too, and `norm(x - 0.3)` at `x = float32(0.3)` would miss its kink.
        inline: As for `Interpreter`. An operation inside an inlined call loses the line of that call.
    """
    interpreter = _Widener(jaxpr, exact_constants, inline)
    return lambda *values: [wide(x) for x in interpreter(*values)]  # an input is widened where it is used
