"""How a line loses its digits: by cancellation, absorption, a cast, underflow, overflow or bad conditioning.

First the line's operation with the largest error is found. One more run then looks at what that operation does to its
own result, which shows an underflow, or a term that is lost in a sum. If it makes just one ordinary rounding, something
later must magnify that. So the run also looks for a sum whose result is far worse than its operands: a cancellation.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._float64.noise import sketch
from ..._float64.widen import wide
from ..._jax.arrays import is_inexact
from ..._jaxpr.identify.libraries import library_frames
from ..._jaxpr.observe import Observer, Visit
from ..._jaxpr.sites import PRODUCTS, Site
from ..._ops import Trait, has_trait
from ..._replay.replay import expression_of
from ..._replay.switched import SwitchedRounding
from ..._report import Frame
from ..._report.evidence.precision import Mechanism
from .arithmetic import Format
from .search import Measure, RankedGroup, Ranking, grouped

MAX_SUMS = 32  # the nearest after the operation; a cancellation is seldom far from the rounding that it magnifies
_ORDINARY = 8  # roundings; an operation whose own result is no further off has done nothing wrong
_ADDS = frozenset({"add", "add_any", "sub"})
_ACCUMULATES = PRODUCTS | {"cumsum", "reduce_sum", "reduce_window_sum", "scatter-add"}
_CASTS = frozenset({"convert_element_type", "iota", "reduce_precision"})
_MOST_ENTRIES = 1 << 18  # about as many of a sum's are looked at; all of them, in 64 bits, could outweigh the model
_FLOOR = 1e-300  # keeps the logarithm of 0 finite


class DigitLoss(NamedTuple):
    """The operation that `rounds`, and how that spoils the gradient.

    Attributes:
        cancels: For a cancellation, the sum. It may be the same operation.
        factor: How many times larger the terms of a sum are than what is left, or than the term that is lost. For
            an operation that is itself ill-conditioned, how many roundings its result is off by.
    """

    mechanism: Mechanism
    rounds: Site
    format: Format
    cancels: Site | None = None
    factor: float | None = None


class _OwnError(NamedTuple):
    """What an operation does to its own result. Each field is a sum of squares, over all entries and iterations."""

    error: Any
    result: Any
    underflowed: Any  # the error at the entries that are too small for the format
    overflowed: Any  # a count
    terms: Any  # the result if no terms had opposite signs
    smaller_term: Any


class _SumSketches(NamedTuple):
    """Sketches of the operands of a sum and then of its result: of the entries' sizes, and of their logarithms."""

    sizes: list[Any]
    logarithms: list[Any]


class _RoundingRecord(NamedTuple):
    own: _OwnError | None
    sketches: _SumSketches | None


def _squares(x: Any) -> jax.Array:
    return jnp.sum(jnp.where(jnp.isfinite(x), jnp.abs(wide(x)) ** 2, 0))


def _stride(size: int) -> int:
    """The step with which a large array is sampled. It is odd, so that it doesn't keep to a few columns of a matrix."""
    return size // _MOST_ENTRIES | 1


def _sample(x: Any) -> jax.Array:
    return jnp.ravel(x)[:: _stride(jnp.size(x))]


class _RoundingObserver(Observer[_RoundingRecord]):
    """Records the own error of the `suspects`, and sketches of the `sums` that follow them."""

    def __init__(self, program: SwitchedRounding, suspects: Sequence[Site], sums: Sequence[Site]) -> None:
        self._arithmetic = program.arithmetic
        self._suspects, self._sums = ({site.path for site in sites} for sites in (suspects, sums))

    def watches(self, site: Site) -> bool:
        return site.path in self._suspects or site.path in self._sums

    def start(self, site: Site) -> _RoundingRecord:
        sketches = None
        if site.path in self._sums:
            avals: list[Any] = [var.aval for var in [*site.eqn.invars, *site.eqn.outvars]]
            shapes = [jax.ShapeDtypeStruct(aval.shape, float) for aval in avals]
            parts = [jax.eval_shape(lambda x: sketch(_sample(x)), shape) for shape in shapes]
            sketches = _SumSketches(*[[np.zeros(each.shape) for each in parts]] * 2)
        return _RoundingRecord(
            _OwnError(*np.zeros(len(_OwnError._fields))) if site.path in self._suspects else None, sketches
        )

    def note(self, record: _RoundingRecord, visit: Visit) -> _RoundingRecord:
        sketches = None
        if record.sketches:
            sizes = [jnp.nan_to_num(jnp.abs(wide(_sample(x))), posinf=0) for x in [*visit.operands, *visit.results]]
            sketches = _SumSketches(list(map(sketch, sizes)), [sketch(jnp.log(x + _FLOOR)) for x in sizes])
        return jax.tree.map(jnp.add, record, _RoundingRecord(record.own and self._own(visit), sketches))

    def _own(self, visit: Visit) -> _OwnError:
        site, narrow = visit.site, self._arithmetic.format_of(visit.site)
        exact, found = wide(self._arithmetic.exact(site, visit.operands)[0]), wide(visit.results[0])
        exact, found = (x if is_inexact(x) else x.astype(float) for x in (exact, found))
        sizes = [jnp.abs(x).astype(x.dtype) if is_inexact(x) else x for x in map(jnp.asarray, visit.operands)]
        terms, smaller = exact, jnp.zeros(())
        if site.name in _ADDS:
            terms, smaller = wide(sizes[0]) + wide(sizes[1]), jnp.minimum(*(jnp.abs(wide(x)) for x in sizes))
        elif site.name in _ACCUMULATES:
            terms = self._arithmetic.exact(site, sizes)[0]
        return _OwnError(
            error=_squares(found - exact),
            result=_squares(exact),
            underflowed=_squares(jnp.where(jnp.abs(exact) < narrow.normal, found - exact, 0)),
            overflowed=jnp.sum(jnp.isfinite(exact) & ~jnp.isfinite(found), dtype=float),
            terms=_squares(terms),
            smaller_term=_squares(jnp.broadcast_to(smaller, exact.shape)),
        )


def source_of(site: Site) -> tuple[Frame | None, ...]:
    """The user's expression that an operation comes from and, inside a library, the library's own."""
    return expression_of(site), *library_frames(site)[:1]


def how_digits_are_lost(program: SwitchedRounding, line: RankedGroup, measure: Measure) -> DigitLoss:
    """How a line loses its digits. `measure` gives the error of the gradient if only some operations round."""
    operations = grouped(line.sites, lambda site: (source_of(site), site.name, site.transposed))
    suspects, error = next(iter(Ranking(operations, measure))) if len(operations) > 1 else line
    sums = _sums_after(program, suspects)
    observer = _RoundingObserver(program, suspects, sums)
    records = program(suspects, observer=observer).records
    site = max(suspects, key=lambda each: _ratio(records[each.path].own.error, records[each.path].own.result))
    narrow = program.arithmetic.format_of(site)
    error = min(error, 1.0)
    if found := _by_itself(site, narrow, records[site.path].own, error):
        return found

    exact = program([], observer=observer).records
    gains = [(each, _gain(each, records[each.path].sketches, exact[each.path].sketches, narrow)) for each in sums]
    enough = max(math.sqrt(error / narrow.rounding), _ORDINARY)  # at least half of the digits that are lost
    if cancelling := [(each, gain) for each, gain in gains if gain >= enough]:
        return DigitLoss(Mechanism.CANCELLATION, site, narrow, *_nearest_of_the_worst(cancelling))

    # A cast that does as much harm is the cause: it is why the rest of the line is narrow.
    casts = [group for group in operations if group[0].name in _CASTS]
    if casts and (cast := next(iter(Ranking(casts, measure)))).error > error / 2:
        return DigitLoss(Mechanism.CAST, cast.sites[0], program.arithmetic.format_of(cast.sites[0]))
    return DigitLoss(Mechanism.CONDITIONING, site, narrow)


def _nearest_of_the_worst(gains: Sequence[tuple[Site, float]]) -> tuple[Site, float]:
    """Of the cancellations that one rounding feeds, the first that is about as bad as the worst.

    Those that the user wrote come before those of the backward pass.
    """
    written = [(site, gain) for site, gain in gains if not site.transposed] or gains
    largest = max(gain for _, gain in written)
    return next((site, gain) for site, gain in written if gain >= largest / _ORDINARY)


def _sums_after(program: SwitchedRounding, sites: Sequence[Site]) -> list[Site]:
    graph, paths = program.replay.graph, {site.path for site in sites}
    results = [slot for node in graph.nodes if node.site.path in paths for slot in node.outs]
    later = (node for node in graph.search(results, forward=True) if has_trait(node.name, Trait.SUMS))
    return [node.site for node in itertools.islice((n for n in later if is_inexact(graph.avals[n.outs[0]])), MAX_SUMS)]


def _ratio(squares: float, of: float) -> float:
    return math.sqrt(squares / of) if of else 0.0


def _by_itself(site: Site, narrow: Format, own: _OwnError, error: float) -> DigitLoss | None:
    """The mechanism, if the operation's own result shows it. `error` is what the operation does to the gradient."""
    own_error = _ratio(own.error, own.result)
    is_ordinary = own_error <= _ORDINARY * narrow.rounding
    if own.overflowed:
        return DigitLoss(Mechanism.OVERFLOW, site, narrow)
    if own.underflowed > own.error / 2:
        return DigitLoss(Mechanism.UNDERFLOW, site, narrow)
    if site.name in _CASTS:
        return DigitLoss(Mechanism.CAST, site, narrow)
    # A good part of the gradient's error is already there in the smaller term.
    if _ratio(own.error, own.smaller_term) > max(error / _ORDINARY, _ORDINARY * narrow.rounding):
        return DigitLoss(Mechanism.ABSORPTION, site, narrow, factor=_ratio(own.result, own.smaller_term))
    if is_ordinary:
        return None
    if site.name not in _ADDS | _ACCUMULATES:
        is_enough = own_error > error / _ORDINARY
        factor = min(own_error, 1) / narrow.rounding
        return DigitLoss(Mechanism.CONDITIONING, site, narrow, factor=factor) if is_enough else None
    cancelled = _ratio(own.terms, own.result)
    if own_error <= _ORDINARY * narrow.rounding * cancelled:
        return DigitLoss(Mechanism.CANCELLATION, site, narrow, site, cancelled)
    return DigitLoss(Mechanism.ABSORPTION, site, narrow)


def _gain(site: Site, rounded: _SumSketches, exact: _SumSketches, narrow: Format) -> float:
    """How many times larger the relative error of a sum's result is than that of its operands."""
    entries = [math.prod(getattr(var.aval, "shape", ())) for var in [*site.eqn.invars, *site.eqn.outvars]]
    counts = [max(size // _stride(size), 1) for size in entries]
    in_norm, by_entry = [], []
    for count, *parts in zip(counts, rounded.sizes, exact.sizes, rounded.logarithms, exact.logarithms):
        size, true_size, logarithm, true_logarithm = parts
        in_norm.append(np.linalg.norm(size - true_size) / max(np.linalg.norm(true_size), _FLOOR))
        by_entry.append(np.linalg.norm(logarithm - true_logarithm) / math.sqrt(count))

    def growth(errors: list[Any]) -> float:
        return float(min(errors[-1], 1) / max(*errors[:-1], narrow.rounding / _ORDINARY))

    # Small entries hide in a norm. But among many entries some cancel by chance, and that is allowed for.
    return max(growth(in_norm), growth(by_entry) / math.sqrt(counts[-1]))
