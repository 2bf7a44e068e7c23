"""Dividing by the gaps between eigenvalues in a derivative, and what to do where rounding spoils that.

Written in the basis of the eigenvectors V, a change of the matrix moves the eigenvalues w by its diagonal. Its other
entries, each divided by a gap `w[j] - w[i]`, rotate the eigenvectors: the code calls that rotation a *turn*.

Take the loss `sum(G * (V f(w) V^T))`, with G symmetric and in that basis. The cotangents are

    of the eigenvalues:  slopes[j]  = G[j, j] * f'(w[j])
    of the turn:         pull[i, j] = G[i, j] * f(w[j]) * 2

and for two close eigenvalues the gradient needs `G[i, j] * f'(w)`. There are two ways to get that:

- The *quotient* `(pull[i, j] - pull[j, i]) / gap` is right for any loss. But it cancels, so it fails if the gap is
  too short for the rounding of the loss's products.
- The *fit* finds `f' / f` from the diagonals of the cotangents, and multiplies `pull` by it. That needs no gap, but
  holds only if the loss uses one function of the matrix. Whether it does shows in how well the diagonals fit.

Reverse mode estimates the error of both, takes the better, and gives NaN if that is still too large. Forward mode
learns nothing of the loss. It has only the quotient, and gives NaN where the gap is too short for an ordinary loss.
The same holds for singular values. A *run* is a group of neighbouring values that are tied: see `ties.py`.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .._jaxpr.devices import DEFAULT_PRODUCT_EPS, TF32_EPS, current_platform
from .._jaxpr.rewrite.paired import paired
from .ties import TIE_ROUNDINGS, Ties

Array = jax.Array

MAX_ERROR = 0.05  # a derivative whose estimated error is a larger share of its norm is NaN
MAX_CLOSE = 1 / 16  # of the largest value. Even in bfloat16, a longer gap gives a better quotient than a fit
MAX_ROUNDING = 0.03  # no product rounds more than this, so a larger asymmetry of `pull` is the loss's own
# A fit overrules a quotient that ought to be accurate if they differ by this many times the fit's error. That happens
# if the loss has coarser products than its dtype shows. Two values fit by chance more easily than more of them do.
OVERRULE, OVERRULE_FOR_TWO = 30, 100
# A few points of several functions often lie near a line by chance, and the fit is then far worse than they show. So
# the scatter that a single function wouldn't have counts this many times.
UNEXPLAINED = 30
MAX_EXCESS = 10  # in an irregular basis, the entries of a run's gradient are of one size, to within this factor
_FULL_PRODUCTS = ("highest", "float32", "F32_F32_F32", "F64_F64_F64", "BF16_BF16_F32_X6", "TF32_TF32_F32_X3")


class LossPrecision(NamedTuple):
    """How precisely the code that uses a decomposition computes.

    Attributes:
        eps: The machine epsilon of its matrix products. On a GPU or a TPU that may be larger than its dtype's.
        mantissa: The number of mantissa bits of the dtype in which it gets the eigenvalues.
        least: The smallest normal number of that dtype.
    """

    eps: float
    mantissa: int
    least: float

    @classmethod
    def of(cls, dtype: Any) -> "LossPrecision":
        info, platform = jnp.finfo(dtype), current_platform()
        eps = float(info.eps)
        if info.bits == 32 and platform != "cpu" and jax.default_matmul_precision.value not in _FULL_PRODUCTS:
            eps = DEFAULT_PRODUCT_EPS.get(platform, TF32_EPS)
        return cls(eps, int(info.nmant), float(info.tiny))

    @property
    def typical(self) -> float:
        """The root mean square of one rounding's relative error."""
        return self.eps / 4


def adjoint(x: Array) -> Array:
    return jnp.conj(jnp.swapaxes(x, -1, -2))


def inverse(x: Array) -> Array:
    """The reciprocal, or 0 if there is none."""
    small = jnp.abs(x) < jnp.finfo(x.dtype).tiny
    return jnp.where(small, 0, 1 / jnp.where(small, 1, x))


def _rows(x: Array) -> Array:
    return x[..., :, None]


def _columns(x: Array) -> Array:
    return x[..., None, :]


def _gaps(values: Array) -> Array:
    return _columns(values) - _rows(values)


def _diagonal(x: Array) -> Array:
    return jnp.diagonal(x, axis1=-2, axis2=-1).real


def _length(x: Array, axis: int | tuple[int, int]) -> Array:
    return jnp.sqrt(jnp.sum((x * jnp.conj(x)).real, axis, keepdims=True))


def _unit(x: Array) -> Array:
    """The largest size in each matrix, or 1 if that is no number to divide by."""
    largest = jnp.max(jnp.abs(lax.stop_gradient(x)), (-2, -1), keepdims=True)
    return jnp.where((largest > 0) & jnp.isfinite(largest), largest, 1)


def _norm(x: Array) -> Array:
    """The Frobenius norm of each matrix, without overflow. It is only for estimates, and has no derivative."""
    return _unit(x) * _length(jnp.abs(lax.stop_gradient(x)) / _unit(x), (-2, -1))


def _largest(values: Array) -> Array:
    """The largest eigenvalue of each matrix in size. For a matrix of zeros it is 1."""
    largest = jnp.max(jnp.abs(lax.stop_gradient(values)), axis=-1)[..., None, None]
    return jnp.where(largest <= 2 * jnp.finfo(values.dtype).tiny ** 0.5, 1, largest)


def turns(is_singular: bool, values: Array, change: Array) -> list[Array]:
    """The tangent of the values, and the turn of the vectors. Singular vectors also turn against each other."""
    together = (change + adjoint(change)) / 2 * inverse(_gaps(values)).astype(change.dtype)
    if not is_singular:
        return [_diagonal(change), together]
    return [_diagonal(change), together, _apart(values, change)]


def _apart(values: Array, x: Array) -> Array:
    """How the left and right singular vectors turn against each other. This linear function is its own transpose."""
    apart = (x - adjoint(x)) / 2 * inverse(_columns(values) + _rows(values)).astype(x.dtype)
    # A real diagonal is zero already, but reverse mode would add and subtract a term of size 1/s there.
    return apart if jnp.iscomplexobj(x) else jnp.where(jnp.eye(x.shape[-1], dtype=bool), 0, apart)


def checked_turns(
    is_singular: bool, rounding: LossPrecision, ties: Ties, values: Array, change: Array, fixed_change: Array
) -> list[Array]:
    """`turns`, with a derivative that is either right or NaN, in forward and in reverse mode.

    Args:
        fixed_change: The same as `change`, but computed from vectors that have no derivative. A correction that reverse
            mode sends back this way leaves the second derivative alone.
    """
    dtype = change.dtype

    def forward(values: Array, run: Array, at_zero: Array, change: Array, _: Array) -> list[Array]:
        return _forward(is_singular, rounding, values, run, at_zero, change)

    def backward(values: Array, run: Array, at_zero: Array, slopes: Any, *pulls: Any) -> list[Array | None]:
        uses_values_alone = slopes is not None and pulls[0] is None
        correction = _toward_the_mean(Ties(run, at_zero), slopes).astype(dtype) if uses_values_alone else None
        return [_backward(rounding, values, run, at_zero, slopes, *pulls).astype(dtype), correction]

    slopes = jax.typeof(values).to_tangent_aval()
    avals = [slopes, *[jax.typeof(change)] * (2 if is_singular else 1)]
    return paired(forward, backward, [values, *ties], [change, fixed_change], avals, through=0)


@jax.jit
def _toward_the_mean(ties: Ties, slopes: Array) -> Array:
    """A diagonal matrix that takes the slopes of tied values to their mean.

    The loss has seen the values moved apart, by as much up as down. So the mean is its slope at the tie itself, which
    matters near a minimum, as for an elastic energy at rest. Zeros move only up, and hardly at all.
    """
    slopes, tied = lax.stop_gradient(slopes), ties.pairs() & ~_rows(ties.at_zero)
    steps = jnp.sum(jnp.where(tied, _gaps(slopes), 0), axis=-1) / (jnp.sum(tied, axis=-1) + 1).astype(slopes.dtype)
    return jnp.where(jnp.eye(slopes.shape[-1], dtype=bool), _columns(steps), 0)


@jax.custom_jvp
def _last_derivative(source: Array, where: Array) -> Array:
    """An array of ones whose derivative is NaN `where`. Multiply by it what must not be differentiated once more."""
    # Under `vmap`, JAX needs the result to be mapped whenever its tangent is. So it has to read both arguments.
    return jnp.where(where & jnp.isnan(source), source, 1)


@_last_derivative.defjvp
def _last_derivative_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    ones = _last_derivative(*primals)
    return ones, jnp.where(primals[1], jnp.nan, 0 * ones) * tangents[0]


def _as_seen(values: Array, rounding: LossPrecision) -> Array:
    """The eigenvalues, rounded to the dtype in which the loss gets them."""
    return lax.reduce_precision(values, jnp.finfo(values.dtype).nexp, rounding.mantissa)


def _close_pairs(values: Array, ties: Ties, rounding: LossPrecision) -> Array:
    is_close = jnp.abs(_gaps(values)) <= min(TIE_ROUNDINGS * rounding.eps, MAX_CLOSE) * _largest(values)
    return ties.pairs() | (is_close & ~jnp.eye(values.shape[-1], dtype=bool))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _forward(
    is_singular: bool, rounding: LossPrecision, values: Array, run: Array, at_zero: Array, change: Array
) -> list[Array]:
    ties, seen = Ties(run, at_zero), _as_seen(values, rounding)
    dvalues, together, *apart = turns(is_singular, seen, change)

    # An ordinary loss changes over a distance like the values' own size. Zeros have none, and so get the largest's.
    is_coarse = rounding.eps > jnp.finfo(values.dtype).eps
    reach = jnp.where(_columns(at_zero) | is_coarse, _largest(values), _columns(jnp.abs(values)))
    amplified = rounding.typical * reach / jnp.abs(_gaps(seen))
    # A change that keeps a tie, as every change of `x` does for the zeros of `x.T @ x`, turns nothing there.
    size = _norm(change)
    keeps_tie = ties.pairs() & (jnp.abs(change) <= TIE_ROUNDINGS * jnp.finfo(values.dtype).eps * size)
    is_short = _close_pairs(values, ties, rounding) & (amplified > MAX_ERROR / 10)
    error = jnp.where(is_short & ~keeps_tie & (change != 0), amplified * jnp.abs(change), 0)
    is_lost = (error > 0) & (_norm(error) > MAX_ERROR * size)
    together, *apart = (jnp.where(is_short & keeps_tie, 0, turn) for turn in (together, *apart))
    together = jnp.where(is_lost, jnp.nan, together) * _last_derivative(_gaps(values), ties.pairs()).astype(
        change.dtype
    )
    has_short_tie = jnp.any(ties.pairs() & is_short, axis=-1)
    return [dvalues * _last_derivative(values, has_short_tie), together, *apart]


class _Fit(NamedTuple):
    """For each value, a straight line through points that belong to it and to those close to it.

    Attributes:
        scatter: How far a point typically is from the line. It is infinite if there are too few to tell.
        leverage: How far apart the points are along the line.
    """

    slope: Array
    scatter: Array
    leverage: Array

    def error(self, x: Array) -> Array:
        """That of the slope times `x`, for each pair of values."""
        error = jnp.where((self.scatter == 0) | (x == 0), self.scatter, self.scatter * (1 + jnp.abs(x) / self.leverage))
        return jnp.maximum(error, jnp.swapaxes(error, -1, -2))

    def distrusted(self, explained: Array) -> "_Fit":
        """The same fit, with the scatter beyond `explained` counted `UNEXPLAINED` times."""
        return self._replace(scatter=self.scatter + UNEXPLAINED * jnp.maximum(self.scatter - explained, 0))


def _fit(x: Array, y: Array, close: Array) -> _Fit:
    """The better of a line through zero and any line. An offset comes from a term of the loss that has only values."""
    members = close | jnp.eye(x.shape[-1], dtype=bool)
    count = jnp.sum(members, axis=-1, keepdims=True).astype(x.dtype)
    points = [jnp.where(members, _columns(each), 0) for each in (x, y)]
    centred = [jnp.where(members, each - jnp.sum(each, axis=-1, keepdims=True) / count, 0) for each in points]

    def line(xs: Array, ys: Array, spare: Array) -> _Fit:
        length = _length(xs, -1)
        unit = xs * inverse(length)
        along = jnp.sum(unit * ys, axis=-1, keepdims=True)
        scatter = jnp.where(spare > 0, _length(ys - along * unit, -1) * lax.rsqrt(jnp.maximum(spare, 1)), jnp.inf)
        return _Fit(along * inverse(length), scatter, length)

    through_zero, with_offset = line(points[0], points[1], count - 1), line(centred[0], centred[1], count - 2)
    # The offset is taken only if it is needed, since it makes a fit by chance more likely.
    has_offset = with_offset.scatter < through_zero.scatter / 4
    slope = jnp.where(has_offset, with_offset.slope, through_zero.slope)
    return _Fit(slope, jnp.where(has_offset, with_offset.scatter, through_zero.scatter), with_offset.leverage)


def _quotient(values: Array, pull: Array) -> Array:
    return (pull - adjoint(pull)) / 2 * inverse(_gaps(values)).astype(pull.dtype)


def _choose(
    rounding: LossPrecision, ties: Ties, values: Array, slopes: Array, pull: Array, strength: Array
) -> tuple[Array, Array, Array]:
    """The gradient's entries by the fit, where those are better than the quotient, and the error of the better one.

    Args:
        values: As shares of the largest.
        strength: For each entry of `pull`, the typical size of the terms that it is a sum of.
    """
    close, gaps = _close_pairs(values, ties, rounding), _gaps(values)
    even, odd = (pull + adjoint(pull)) / 2, (pull - adjoint(pull)) / 2
    quotient = _quotient(values, pull)
    sizes, slope_gaps = jnp.abs(values), jnp.abs(_gaps(slopes))
    noise = rounding.typical * (strength + jnp.minimum(_rows(sizes), _columns(sizes)) * slope_gaps)
    quotient_error = jnp.where(noise == 0, 0, noise / jnp.abs(gaps))

    # Where `f` is about 0, `pull` doesn't show its rounding: near zero `exp(w) - 1` is all rounding, and `w` has none.
    # An accurate `f` is then in proportion to its slope times the value.
    value_eps = 2.0**-rounding.mantissa
    are_small = close if value_eps > jnp.finfo(values.dtype).eps else ties.pairs() & _rows(ties.at_zero)
    hidden_noise = value_eps * slope_gaps
    # With one function, a fit's points scatter only by rounding, and by how much its slope changes between the values.
    spread = jnp.max(jnp.where(close, jnp.abs(gaps), 0), axis=-1, keepdims=True) * inverse(_rows(sizes))
    explained = max(rounding.eps, TF32_EPS) + 2 * value_eps + jnp.where(_rows(ties.at_zero), 0, 2 * spread)
    misfit = _fit(_diagonal(pull) * inverse(values), slopes, are_small).distrusted(explained * jnp.abs(_rows(slopes)))
    hidden_error = jnp.fmin(misfit.error(even * _columns(inverse(values))), hidden_noise / 4 / jnp.abs(gaps))
    quotient_error += jnp.where(are_small & (strength <= TIE_ROUNDINGS * hidden_noise), hidden_error, 0)

    fit = _fit(_diagonal(pull), slopes, close)
    fitted = even * ((fit.slope + jnp.swapaxes(fit.slope, -1, -2)) / 2).astype(pull.dtype)
    typical_slope = jnp.abs(fit.slope) * strength
    error_of = lambda fit: fit._replace(scatter=fit.scatter + rounding.typical * typical_slope).error(even)
    fit_error = error_of(fit)
    is_possible = close & (jnp.abs(odd - fitted * gaps.astype(pull.dtype)) <= MAX_ROUNDING * strength)

    # Whether the products are coarser than expected is asked of a whole run, since one entry may agree by chance.
    def of_run(x: Array) -> Array:
        by_row = _length(jnp.where(ties.pairs(), x, 0), -1)
        return jnp.maximum(by_row, jnp.swapaxes(by_row, -1, -2))

    are_two = jnp.sum(ties.pairs(), axis=-1, keepdims=True) == 1
    is_overruled = ties.pairs() & (
        of_run(quotient - fitted) > jnp.where(are_two, OVERRULE_FOR_TWO, OVERRULE) * of_run(fit_error)
    )
    # Without a fit, such products still show in a quotient that is far larger than anything else of its run.
    expected = of_run(jnp.abs(_rows(slopes)) + jnp.abs(_columns(slopes)) + jnp.abs(fitted))
    is_implausible = is_possible & ties.pairs() & (of_run(quotient) > MAX_EXCESS * expected)
    quotient_error += jnp.where(is_implausible, jnp.abs(quotient), 0)
    is_overruled &= quotient_error <= fit_error
    fit_error = jnp.where(is_overruled, fit_error, error_of(fit.distrusted(explained * typical_slope)))
    is_fitted = is_possible & ((fit_error < quotient_error) | is_overruled)
    return fitted, is_fitted, jnp.where(is_fitted, fit_error, jnp.where(close, quotient_error, 0))


@functools.partial(jax.jit, static_argnums=0)
def _backward(rounding: LossPrecision, values: Array, run: Array, at_zero: Array, slopes: Any, *pulls: Any) -> Array:
    """The transpose of `turns`. A cotangent that is known to be zero is None."""
    ties, seen, size = Ties(run, at_zero), _as_seen(values, rounding), values.shape[-1]
    slopes = jnp.zeros_like(values) if slopes is None else slopes
    gradient = jnp.where(jnp.eye(size, dtype=bool), _columns(slopes), 0)

    # The next derivative of a loss of the values alone is a quotient of their slopes, which may be too short too.
    over_gaps = inverse(_gaps(values))
    spoiled = jnp.where(ties.pairs() & _rows(at_zero), rounding.typical * _columns(slopes) * over_gaps, 0)
    is_last = _norm(spoiled) > MAX_ERROR * _norm(_gaps(slopes) * over_gaps)

    if pulls[0] is not None:
        # The estimates square what they get, so they work in units in which values and cotangents are about 1.
        largest = _largest(values)
        unit = _unit(jnp.abs(gradient) + sum(map(jnp.abs, pulls)) / largest)
        scaled = [lax.stop_gradient(pull) / (unit * largest).astype(pull.dtype) for pull in pulls]
        by_column = sum(_length(pull, -2) for pull in scaled) / size**0.5
        strength = (by_column + jnp.swapaxes(by_column, -1, -2)) / 2
        in_units = lax.stop_gradient((seen / largest[..., 0], slopes / unit[..., 0]))
        fitted, is_fitted, error = _choose(rounding, ties, *in_units, scaled[0], strength)
        fitted *= unit.astype(fitted.dtype)
        fitted *= _last_derivative(
            pulls[0] + (_columns(slopes) + _gaps(values)).astype(fitted.dtype), is_fitted & (fitted != 0)
        )
        between = jnp.where(is_fitted, fitted, _quotient(seen, pulls[0]))
        gradient = gradient.astype(between.dtype) + between
        if len(pulls) == 2:
            # At zeros, what is left of a cotangent that cancels is rounding. Over so small a sum it would be large.
            cancels = (
                jnp.abs(scaled[1] - adjoint(scaled[1])) <= min(TIE_ROUNDINGS * rounding.eps, MAX_ROUNDING) * strength
            )
            gradient += jnp.where(_rows(at_zero) & _columns(at_zero) & cancels, 0, _apart(seen, pulls[1]))
        # Even well separated values leave some rounding, which is all that a gradient of zero consists of.
        unavoidable = rounding.typical * _length(strength, (-2, -1))
        is_lost = (error > 0) & ~(_norm(error) <= MAX_ERROR * _norm(gradient) / unit + unavoidable)
        gradient = jnp.where(is_lost, jnp.nan, gradient)
        # A difference of differences is all rounding, however the step is chosen.
        is_tied = jnp.any(ties.pairs(), axis=-1)
        involved = _columns(is_tied) | _rows(is_tied & at_zero)
        is_last |= jnp.any(involved & (sum(map(jnp.abs, pulls)) != 0), axis=(-2, -1), keepdims=True)
    return gradient * _last_derivative(_columns(values), is_last).astype(gradient.dtype)
