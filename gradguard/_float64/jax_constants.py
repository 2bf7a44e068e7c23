"""What JAX's own constants would be in 64 bits, in equations that can't be traced again.

A call of one of its functions can be, but differentiation leaves further equations around that, with constants that
JAX chose for the dtype. The slope of `exp(-x**2 / 2)` is set to 0 unless `abs(x) < 16`, which in float64 reads
`abs(x) < 40`. So the derivative is traced in both dtypes, and where the two differ only in constants, those are paired.
"""

import collections
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from .._jax.arrays import is_inexact
from .._jax.config import allow_promotion, enable_x64
from .._jax.equations import jaxpr_and_consts
from .._jax.source_files import is_jax
from .._jaxpr.compile.constants import as_written
from .._jaxpr.identify.functions import stack
from .._jaxpr.identify.jax_calls import OriginalFunction, original_of
from .._jaxpr.sites import CUSTOM, Site, all_sites

Scalar = tuple[str, float]  # a constant operand: the name of its primitive, and its value


def scalar_of(eqn: core.JaxprEqn, atom: Any) -> Scalar | None:
    """None unless an operand is a real constant."""
    aval: Any = atom.aval
    if not isinstance(atom, core.Literal) or np.ndim(atom.val) or not jnp.issubdtype(aval.dtype, jnp.floating):
        return None
    with np.errstate(all="ignore"):  # a Python float in a jaxpr may be beyond its dtype's range
        return eqn.primitive.name, float(np.asarray(atom.val).astype(aval.dtype))


def written_factors(eqn: core.JaxprEqn) -> dict[int, float]:
    """For a product or quotient in 16 bits: each constant operand that was rounded, by position, as it was written.

    `k * 12**-0.5` is 0.13% too large in bfloat16, which is an error of that line like any other rounding. Constants
    that are added or compared stay rounded, since an input may have been rounded to the very same number.
    """
    if eqn.primitive.name not in ("mul", "div"):
        return {}
    operands: list[Any] = [*eqn.invars]
    factors = {}
    for i, atom in enumerate(operands):
        if scalar_of(eqn, atom) and atom.aval.dtype.itemsize <= 2 and (number := as_written(atom.val)) is not None:
            factors[i] = number.real
    return factors


def mathematical_constant(site: Site, atom: Any) -> float | None:
    """The number such as pi or eps that an operand was rounded from, where JAX has done that itself and left no note.

    It matters in the tails: with float32's pi, the Cauchy distribution function ends at 1.4e-8 and not at 0.
    """
    scalar = scalar_of(site.eqn, atom)
    if scalar is None or as_written(atom.val) is not None:
        return None
    dtype = atom.aval.dtype
    is_eps = dtype == np.float32 and scalar[1] == np.finfo(dtype).eps  # `gmres` takes a shorter vector for 0
    number = _rounded_constants(dtype).get(abs(scalar[1])) if dtype.itemsize in (2, 4) else None
    if is_eps:
        number = float(np.finfo(np.float64).eps)
    if number is None:
        return None
    # `jnp.log10` and `jnp.deg2rad` are a product that leaves no frame. In 16 bits, too many factors would look alike.
    is_factor = site.name == "mul" and dtype == np.float32 and not is_eps
    is_jaxs = any(is_jax(f.file) and (f.is_from("scipy") or f.is_from("nn")) for f in stack(site))
    return math.copysign(number, scalar[1]) if is_factor or is_jaxs else None


@functools.cache
def _rounded_constants(dtype: Any) -> dict[float, float]:
    bases = [math.pi, 2 * math.pi, math.pi / 2, math.pi / 180, 2, 10, math.log(2), math.log(10)]
    numbers = [x for base in bases for x in (base, math.sqrt(base), abs(math.log(base)), abs(math.log(base)) / 2)]
    numbers += [1 / x for x in numbers if x != 10] + [2 / math.sqrt(math.pi), np.euler_gamma]
    rounded = {float(np.asarray(x).astype(dtype)): x for x in reversed(numbers)}
    return {key: x for key, x in rounded.items() if key != x and not (16 * key).is_integer()}


def wide_scalars(eqn: core.JaxprEqn) -> dict[Scalar, float]:
    """For a call of a JAX function: each constant in its derivative that differs in 64 bits, with that value."""
    original = original_of(eqn)
    if original is None or (eqn.primitive.name == "jit" and not original.is_differentiated):
        return {}
    return _paired(original, tuple(atom.aval for atom in eqn.invars))


@functools.lru_cache(maxsize=256)
def _paired(original: OriginalFunction, avals: tuple[Any, ...]) -> dict[Scalar, float]:
    wide_avals = [a.update(dtype=np.promote_types(a.dtype, np.float64)) if is_inexact(a) else a for a in avals]
    narrow, wide = _scalars_of_slope(original, avals, x64=False), _scalars_of_slope(original, wide_avals, x64=True)
    if [name for name, _ in narrow] != [name for name, _ in wide]:
        return {}
    pairs = set(zip(narrow, wide))
    meanings = collections.Counter(scalar for scalar, _ in pairs)
    return {scalar: value for scalar, (_, value) in pairs if meanings[scalar] == 1 and value != scalar[1]}


def _scalars_of_slope(fun: OriginalFunction, avals: Sequence[Any], x64: bool) -> list[Scalar]:
    def slope(position: int, *args: Any) -> Any:
        def restricted(x: Any) -> list[Any]:
            return fun(*args[:position], x, *args[position + 1 :])

        return jax.jvp(restricted, [args[position]], [args[position]])

    scalars = []
    for position in [i for i, aval in enumerate(avals) if is_inexact(aval)]:
        try:
            with enable_x64(x64), allow_promotion(), jax.disable_jit(False):
                jaxpr, _ = jaxpr_and_consts(jax.make_jaxpr(functools.partial(slope, position))(*avals))
        except (NotImplementedError, TypeError, ValueError):  # it has no derivative in this argument
            continue
        # A custom call stays whole under differentiation, and is traced again by itself.
        sites = [site for site in all_sites(jaxpr) if CUSTOM.isdisjoint(outer.name for outer in site.lineage)]
        scalars += [scalar_of(site.eqn, atom) for site in sites for atom in site.eqn.invars]
    return [scalar for scalar in scalars if scalar and not np.isnan(scalar[1])]
