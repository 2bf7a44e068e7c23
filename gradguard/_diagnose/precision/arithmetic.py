"""The two rounding models for `SwitchedRounding`: the program's own rounding, and that of a simulated narrow format."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._float64.jax_constants import written_factors
from ..._float64.widen import is_narrow, wide, wide_results
from ..._jax.arrays import is_inexact
from ..._jax.equations import bind
from ..._jaxpr.devices import TF32_EPS
from ..._jaxpr.sites import MOVES, STEPS, Site
from ..._verify.rounding import has_default_precision, unit_roundoff

# These never round: each entry of the result is a whole number, or a copy of an operand's entry but for its sign.
_EXACT = (MOVES | STEPS) - {"convert_element_type"} | set(
    """abs clamp complex conj cummax cummin imag max min neg optimization_barrier real reduce_max reduce_min
    reduce_window_max reduce_window_min scatter select_n sort top_k""".split()
)
# These give the nearest number to their exact result. So it is enough to round that, which is quicker to compile than
# the two further runs of the operation that the others need.
_CORRECTLY_ROUNDED = frozenset({"add", "add_any", "convert_element_type", "div", "mul", "sqrt", "square", "sub"})
_COMPARISONS = frozenset({"eq", "ge", "gt", "le", "lt", "ne"})
_FLOAT32 = np.finfo(np.float32)  # XLA flushes its subnormal numbers to zero, and those of any format with its range


class Format(NamedTuple):
    """A floating-point format.

    Attributes:
        rounding: The largest relative error of one rounding.
        smallest: The least positive number, which is subnormal.
        normal: The least positive number that has all the format's digits.
    """

    name: str
    rounding: float
    smallest: float
    normal: float
    largest: float

    @staticmethod
    def of(dtype: Any) -> "Format":
        info = jnp.finfo(dtype)
        figures = map(float, (info.smallest_subnormal, info.tiny, info.max))
        return Format(str(info.dtype), unit_roundoff(dtype), *figures)

    def round(self, x: Any) -> jax.Array:
        """Round to this format's nearest number, and keep the dtype of `x`. XLA would drop a cast there and back."""
        if jnp.iscomplexobj(x):
            return lax.complex(self.round(x.real), self.round(x.imag))
        mantissa_bits = round(-np.log2(self.rounding)) - 1
        if self.normal == _FLOAT32.tiny:
            return lax.reduce_precision(x, _FLOAT32.nexp, mantissa_bits)
        y = lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, mantissa_bits)  # it knows no subnormal numbers
        y = jnp.where(jnp.abs(x) < self.normal, jnp.round(x / self.smallest) * self.smallest, y)
        return jnp.where(jnp.abs(y) > self.largest, y * np.inf, y)


TENSOR_FLOAT = Format.of(np.float32)._replace(name="tf32", rounding=TF32_EPS / 2)


def _avals(variables: Sequence[Any]) -> list[Any]:
    return [var.aval for var in variables]


def _float_dtypes(variables: Sequence[Any]) -> list[Any]:
    return [aval.dtype for aval in _avals(variables) if is_inexact(aval)]


class OwnRounding:
    """Values are held in 64 bits. An operation that is switched on adds the error that it makes in its own dtypes.

    It doesn't round its operands too. If it did, every later 16-bit line would share the blame for a narrow cast.
    With all switches on, each value is a narrow one anyway, and the run is the user's own, one operation at a time.
    """

    def carried(self, value: Any) -> Any:
        return wide(value)

    def rounds(self, site: Site) -> bool:
        results = _float_dtypes(site.eqn.outvars)
        if not results or site.name in _EXACT or jnp.finfo(results[0]).bits == 64:
            return False
        if site.name == "convert_element_type":
            return not _holds_all_of(results[0], _avals(site.eqn.invars)[0].dtype)
        return not is_narrow(site)

    def format_of(self, site: Site) -> Format:
        return Format.of(_float_dtypes(site.eqn.outvars)[0])

    def exact(self, site: Site, operands: Sequence[Any]) -> list[Any]:
        factors = written_factors(site.eqn)
        return wide_results(site, [np.float64(factors[i]) if i in factors else x for i, x in enumerate(operands)])

    def rounded(self, site: Site, operands: Sequence[Any]) -> list[Any]:
        if site.name in _CORRECTLY_ROUNDED:
            return [self.format_of(site).round(x) for x in wide_results(site, operands)]
        avals = _avals(site.eqn.invars)
        stored = [_in_format_of(aval, wide(x)) for x, aval in zip(operands, avals)]
        narrow = bind(site.eqn, [x.astype(a.dtype) if is_inexact(a) else x for x, a in zip(stored, avals)])
        results = []
        each = zip(self.exact(site, operands), narrow, self.exact(site, stored), _avals(site.eqn.outvars))
        for exact, own, from_stored, aval in each:
            # The operation's own error is its narrow result less its exact result, both from the same narrow operands.
            if is_inexact(aval):
                own = _in_format_of(aval, wide(own))
                exact = jnp.where(jnp.isfinite(from_stored), exact + (own - from_stored), exact)
            results.append(exact)
        return results


def _holds_all_of(dtype: Any, source: Any) -> bool:
    """Whether a cast from `source` to a floating-point `dtype` is always exact."""
    if not jnp.issubdtype(source, jnp.inexact):
        return source == jnp.bool_ or jnp.iinfo(source).bits <= jnp.finfo(dtype).nmant + 1
    return jnp.finfo(source).nmant <= jnp.finfo(dtype).nmant and jnp.finfo(source).nexp <= jnp.finfo(dtype).nexp


def _in_format_of(aval: Any, value: Any) -> Any:
    if not is_inexact(aval) or jnp.finfo(aval.dtype).bits == 64:
        return value
    return Format.of(aval.dtype).round(value)


class Simulated:
    """A program in its own dtypes. An operation that is switched on has its operands and results rounded.

    Sums inside one operation stay wide, as they do in an accelerator's matrix products and in `jnp.sum`. A scatter,
    such as an embedding's gradient, adds into its result, and so does round at every term. Nothing rounds inside a
    sampler: it would draw another dropout mask, which is no error.

    Args:
        products_only: Round only the operands of matrix products and convolutions.
    """

    def __init__(self, narrow: Format, products_only: bool) -> None:
        self._format, self._products_only = narrow, products_only

    def carried(self, value: Any) -> Any:
        return value

    def rounds(self, site: Site) -> bool:
        if site.in_sampler or not any(map(self._is_wider, _avals([*site.eqn.invars, *site.eqn.outvars]))):
            return False
        if self._products_only:
            return has_default_precision(site)
        return site.name in _COMPARISONS or (bool(_float_dtypes(site.eqn.outvars)) and site.name not in _EXACT)

    def _is_wider(self, aval: Any) -> bool:
        return is_inexact(aval) and jnp.finfo(aval.dtype).bits >= 32

    def format_of(self, site: Site) -> Format:
        return self._format

    def exact(self, site: Site, operands: Sequence[Any]) -> list[Any]:
        # A Python number would be taken for 64 bits here.
        typed = [jnp.asarray(x, a.dtype) if is_inexact(a) else x for x, a in zip(operands, _avals(site.eqn.invars))]
        # Left to itself, an accelerator rounds a product's operands, and that rounding would then show no error.
        options = {"precision": (lax.Precision.HIGHEST,) * 2} if has_default_precision(site) else {}
        results = zip(bind(site.eqn, typed, **options), _avals(site.eqn.outvars))
        return [x if x.dtype == aval.dtype else x.astype(aval.dtype) for x, aval in results]

    def rounded(self, site: Site, operands: Sequence[Any]) -> list[Any]:
        operands = self._each_rounded(operands, site.eqn.invars)
        if self._products_only:
            return self.exact(site, operands)
        if site.name == "scatter-add" and not jnp.iscomplexobj(operands[0]):
            return [self._scattered(site, *operands)]
        return self._each_rounded(self.exact(site, operands), site.eqn.outvars)

    def _each_rounded(self, values: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        each = zip(values, _avals(variables))
        return [self._narrowed(jnp.asarray(x, aval.dtype)) if self._is_wider(aval) else x for x, aval in each]

    def _narrowed(self, x: jax.Array) -> jax.Array:
        """An attention mask fills with `finfo(dtype).min`, which in a narrower model is still finite."""
        is_extreme = jnp.abs(x) == jnp.finfo(x.dtype).max
        return jnp.where(is_extreme, jnp.sign(x) * self._format.largest, self._format.round(x))

    def _scattered(self, site: Site, into: jax.Array, indices: jax.Array, terms: jax.Array) -> jax.Array:
        dtype, params = self._format.name, site.eqn.params
        total = lax.scatter_add(
            into.astype(dtype), indices, terms.astype(dtype), params["dimension_numbers"], mode=params["mode"]
        )
        return total.astype(into.dtype)
