"""A function's value and gradient over many points."""

import functools
import math
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from .._calls.call import Call
from .._calls.derivative import check_function, check_loss
from .._calls.subject import Subject
from .._delivery.budget import Budget
from .._delivery.deadline import OutOfTime, check_deadline, current_deadline
from .._diagnose.nonfinite.signature import MakesNonFinite
from .._diagnose.pipeline import Options
from .._diagnose.reports import explained
from .._diagnose.stages import by_importance, why_not
from .._jax.arrays import is_array
from .._jaxpr.graph import Graph
from .._jaxpr.interpreter import Interpreter
from .._jaxpr.observe import Observed
from .._jaxpr.rewrite.local import quiet_rule
from .._replay.bounded import BoundedFunction
from .._replay.replay import Replay
from .._report import Finding, Report, Table, number, show
from .._report.display.progress import track
from .._report.evidence import NotLocated, SeenNonFinite, Symptom, Unfinished
from .._report.kinds import Kind, Word
from .._report.messages import describe
from .._safe import global_norm
from .search import SPECIAL, candidates

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class SweepClass(Word):
    """What `gg.sweep` finds at one point. Each member equals its text, and `Sweep.classes` numbers them in this order.

    ```python
    result = gg.sweep(lambda x: x**2, grid={"x": [0.0, 1.0]})
    assert result.counts[gg.SweepClass.ZERO] == result.counts["zero"] == 1
    assert list(gg.SweepClass)[result.classes[1]] == "fine"
    ```

    Attributes:
        FINE: None of the others.
        NONFINITE: The value or the gradient holds a NaN or an infinity. Its text is `"non-finite"`.
        ZERO: Both are finite, and the gradient's norm is 0.
        LARGE: Both are finite, and the gradient's norm is above the sweep's `large`.
    """

    FINE = "fine"
    NONFINITE = "non-finite"
    ZERO = "zero"
    LARGE = "large"


# Counts and tables hold plain text, since users store them, and writers of YAML refuse a member of an enumeration.
CLASSES = tuple(member.value for member in SweepClass)
FINE, NONFINITE, ZERO, LARGE = range(len(CLASSES))  # as `Sweep.classes` holds them

CHUNK_BYTES = 256 << 20  # the estimated memory of the points that are evaluated at once
GRADIENT_MEMORY_FACTOR = 3  # an estimate: each value, its cotangent, and what the backward pass keeps for it
MAX_POINTS = 50_000_000  # of a grid, whose points and results are all held in the host's memory
MAX_GROUPS = 8  # of failing points; each group costs a diagnosis, so only the largest get one
MAX_POINT_ROWS = 40  # a table with a row for each point should fit on a screen
MAX_PLOTTED = 20_000  # for each class; more markers take longer to draw, and mostly cover each other
MAX_SIGNATURE_CHUNK = 1 << 16  # the estimate for CHUNK_BYTES leaves out the flags that a signature needs
SIGNATURE_BITS = 128  # for each point; in a larger program, some operations share a bit
SAMPLES = 1024  # of ranges; enough to meet a region of 1% almost surely, and the search looks for smaller ones
EVALUATING, SEARCHING = "evaluating the points", "searching for a singular point"

Point = dict[str, Any]

_chunks: dict[Any, int] = {}  # for the last function swept, the number of points that fit in CHUNK_BYTES


class _Function:
    """The user's function of keyword arguments, traced at one point."""

    def __init__(self, fun: Callable[..., Any], fixed: Point, wrt: Sequence[str], example: Point) -> None:
        self.fun, self.fixed, self.wrt = fun, fixed, tuple(wrt)
        shapes = lambda x: (jnp.shape(x), x.dtype) if is_array(x) else x
        key = (fun, str(jax.tree.map(shapes, (fixed, example))))
        if key not in _chunks:
            graph = Graph(self.subject(example).traced.jaxpr)
            size = sum(aval.size * aval.dtype.itemsize for aval in graph.avals if hasattr(aval, "dtype"))
            steps = max((node.site.eqn.params["length"] for node in graph.nodes if node.site.name == "scan"), default=1)
            _chunks.clear()
            _chunks[key] = max(1, CHUNK_BYTES // (GRADIENT_MEMORY_FACTOR * size * max(steps, 1)))
        self.chunk = _chunks[key]

    def subject(self, point: Point) -> Subject:
        given = {**self.fixed, **point}
        moving = {
            name: jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x, float)), given[name]) for name in self.wrt
        }
        call = Call(lambda **inputs: jnp.asarray(check_loss(self.fun(**inputs), False)), (), {**given, **moving})
        traced = call.trace_to_diagnose()
        mine = lambda name: any(name == root or name.startswith((root + "[", root + ".")) for root in self.wrt)
        return Subject(traced, wrt=[traced.closed + i for i, name in enumerate(call.names) if mine(name)])

    def evaluate(self, points: Point, large: float) -> Any:
        import equinox as eqx

        moving = {
            name: jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x, float)), self.fixed[name])
            for name in self.wrt
            if name in self.fixed
        }
        arrays, rest = eqx.partition({**self.fixed, **moving}, eqx.is_array)
        leaves, tree = jax.tree.flatten(rest)
        return _evaluate(self.fun, self.wrt, (tuple(leaves), tree), arrays, points, large)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _evaluate(
    fun: Callable[..., Any], wrt: tuple[str, ...], rest: Any, arrays: Point, points: Point, large: float
) -> Any:
    import equinox as eqx

    fixed = eqx.combine(arrays, rest[1].unflatten(rest[0]))

    def one(point: Point) -> Any:
        given = {**fixed, **point}
        traced = Call(lambda moving: fun(**{**given, **moving}), [{name: given[name] for name in wrt}], {}).trace()
        quiet = Interpreter(traced.jaxpr, quiet_rule, sealed=True)
        loss = lambda moving: quiet(*traced.values[: traced.closed], *jax.tree.leaves(moving))[0]
        value, grads = jax.value_and_grad(loss)({name: given[name] for name in wrt})
        norm = global_norm(jax.tree.leaves(grads))
        finite = functools.reduce(jnp.logical_and, [jnp.all(jnp.isfinite(x)) for x in jax.tree.leaves((value, grads))])
        kind = jnp.where(finite, jnp.where(norm == 0, ZERO, jnp.where(norm > large, LARGE, FINE)), NONFINITE)
        return value, grads, norm, kind.astype(jnp.int8)

    return jax.vmap(one)(points)


def _in_chunks(fun: Callable[[Point], Any], points: Point, chunk: int, budget: Budget | None = None) -> Any:
    """`fun` over all points, as NumPy arrays. The last chunk overlaps the one before, so all have one shape.

    Once a `budget` is spent, it gives the results so far, which are those of the first points.
    """
    count = len(next(iter(points.values())))
    size = math.ceil(count / math.ceil(count / chunk))
    if size == count:
        return jax.tree.map(np.asarray, fun(points))
    results = None
    for start in track(range(0, count, size), "Sweeping", sys.stderr.isatty() and not current_deadline()):
        check_deadline()
        if start and budget and budget.deadline.must_stop_now():
            return jax.tree.map(operator.itemgetter(slice(start)), results)
        part = slice(min(start, count - size), min(start, count - size) + size)
        found = fun({name: x[part] for name, x in points.items()})
        results = results or jax.tree.map(lambda x: np.empty((count, *x.shape[1:]), x.dtype), found)
        for whole, piece in zip(jax.tree.leaves(results), jax.tree.leaves(found)):
            whole[part] = piece
    return results


def _signatures(function: _Function, points: Point) -> np.ndarray:
    """For each point, a bit for every operation that makes a non-finite value there. Equal bits mean one fault."""
    first = {name: x[0] for name, x in points.items()}
    replay = Replay(function.subject(first), gradient=True)
    program = Observed(replay.jaxpr, MakesNonFinite(counts_conversions=False))

    def one(point: Point) -> jax.Array:
        flags = program.records(*replay.constants, *function.subject(point).traced.values)
        bits = [jnp.zeros((), bool)] * min(len(flags) + 1, SIGNATURE_BITS)
        for i, flag in enumerate(flags.values()):
            bits[i % SIGNATURE_BITS] |= flag
        return jnp.packbits(jnp.stack(bits))

    return _in_chunks(jax.jit(jax.vmap(one)), points, min(function.chunk, MAX_SIGNATURE_CHUNK))


@dataclass(repr=False)
class Sweep:
    """The result of `gg.sweep`. Arrays have the grid's shape, or one entry for each point. It prints as a table.

    If its `report` has findings, they are printed too.

    ```python
    result = gg.sweep(lambda x: jnp.sqrt(x), grid={"x": [0.0, 1.0, 4.0]})
    assert result.values.tolist() == [0, 1, 2]
    assert result.gradients["x"].tolist() == [np.inf, 0.5, 0.25]
    ```

    Attributes:
        points: Each input's value at each point.
        values: The function's value at each point.
        gradients: The gradient at each point, by input.
        norms: The norm of the whole gradient at each point.
        classes: An index into `("fine", "non-finite", "zero", "large")`, which is the order of `SweepClass`.
        found: After a search, the inputs at which the value or gradient is not finite; otherwise None.
    """

    points: dict[str, np.ndarray]
    values: np.ndarray
    gradients: dict[str, Any]
    norms: np.ndarray
    classes: np.ndarray
    found: Point | None
    _function: _Function
    _labels: list[str] | None = field(default=None)
    _cut_short: Finding | None = None  # says what the time budget left undone

    @property
    def counts(self) -> dict[str, int]:
        """The number of points in each class. The keys are plain strings, which the members of `SweepClass` equal.

        ```python
        result = gg.sweep(lambda x: jnp.sqrt(x), grid={"x": [0.0, 1.0, 4.0]})
        assert result.counts == {"fine": 2, "non-finite": 1, "zero": 0, "large": 0}
        assert result.counts[gg.SweepClass.NONFINITE] == 1
        ```
        """
        return dict(zip(CLASSES, np.bincount(self.classes.ravel(), minlength=len(CLASSES)).tolist()))

    def _at(self, flat: Any) -> Point:
        return {name: x[np.unravel_index(flat, self.classes.shape)] for name, x in self.points.items()}

    def _describe(self, flat: int) -> str:
        words = lambda x: show(x, 7) if not x.ndim else np.array2string(x, precision=6, threshold=8).replace("\n", "")
        return (
            self._labels[flat]
            if self._labels
            else ", ".join(f"{name}={words(x)}" for name, x in self._at(flat).items())
        )

    def _explained(self, places: np.ndarray, kind: int, budget: Budget, notes: list[Finding]) -> list[Finding]:
        """The finding for the first of some points of one class. If a stage doesn't finish, `notes` get to know."""
        flat = int(places[0])
        subject = self._function.subject(self._at(flat))
        findings = explained(subject, Options(flow=kind != NONFINITE), budget).findings
        stopped = [finding for finding in findings if finding.kind == Kind.UNVERIFIED]
        notes += stopped
        wanted = {NONFINITE: Kind.NONFINITE, ZERO: Kind.ZERO, LARGE: Kind.EXPLODING}[kind]
        found = [finding for finding in findings if finding.kind == wanted][:1]
        if not found and kind == NONFINITE:
            reason = (
                "the diagnosis is incomplete." if stopped else "the point is finite when it is evaluated by itself."
            )
            found = [describe(NotLocated(SeenNonFinite(Symptom("NaN or Inf")), reason))]
        for finding in found:
            finding.details |= {"points": len(places), "example": self._describe(flat)}
        return found

    def _failing_groups(self, budget: Budget) -> list[np.ndarray]:
        """The points that are not finite, grouped by fault, the largest group first."""
        failing = np.flatnonzero(self.classes == NONFINITE)
        if not len(failing):
            return []
        try:
            signatures = budget.run("grouping the failures", lambda: _signatures(self._function, self._at(failing)))
        except OutOfTime:
            return [failing]
        _, group, sizes = np.unique(signatures, axis=0, return_inverse=True, return_counts=True)
        return [failing[group.ravel() == i] for i in np.argsort(-sizes, kind="stable")[:MAX_GROUPS]]

    @cached_property
    def report(self) -> Report:
        """The failures grouped by guilty line, and the first zero and large gradient explained. Made on first use.

        ```python
        result = gg.sweep(lambda x: jnp.sqrt(x), grid={"x": [0.0, 1.0, 4.0]})
        assert result.report.findings[0].details["points"] == 1
        ```
        """
        budget, notes = Budget(), [self._cut_short] if self._cut_short else []
        groups: dict[Any, Finding] = {}
        for places in self._failing_groups(budget):
            for finding in self._explained(places, NONFINITE, budget, notes):
                if (known := groups.setdefault(finding.identity, finding)) is not finding:
                    known.details["points"] += finding.details["points"]
        findings = sorted(groups.values(), key=lambda finding: -finding.details["points"])
        for finding in findings:
            count, example = finding.details["points"], finding.details["example"]
            finding.title = f"At {count} of {self.classes.size} points, such as {example}: {finding.title}"
        for kind in (ZERO, LARGE):
            places = np.flatnonzero(self.classes == kind)
            for finding in self._explained(places, kind, budget, notes) if len(places) else ():
                finding.title = f"At {finding.details['example']}: {finding.title}"
                findings.append(finding)
        findings += {note.title: note for note in notes}.values()
        return Report(by_importance(findings), tables=[self.table()])

    def table(self) -> Table:
        """One row for each point if there are at most 40, and otherwise one for each class.

        ```python
        result = gg.sweep(lambda x: jnp.sqrt(x), grid={"x": [0.0, 1.0, 4.0]})
        print(result.table())
        ```

        Returns:
            A `Table`. A point's row has its value, its gradient's norm and its class. A class's row has its number of
            points and the first of them.
        """
        classes = self.classes.ravel()
        if len(classes) <= MAX_POINT_ROWS:
            columns = zip(self.values.ravel(), self.norms.ravel(), classes)
            rows = [
                [self._describe(i), number(value), number(norm), CLASSES[kind]]
                for i, (value, norm, kind) in enumerate(columns)
            ]
            return Table("Sweep", ["point", "value", "gradient norm", "class"], rows)
        rows = [
            [name, count, self._describe(int(np.argmax(classes == kind))) if count else ""]
            for kind, (name, count) in enumerate(self.counts.items())
        ]
        return Table("Sweep", ["class", "points", "first example"], rows)

    def plot(self, x: str | None = None, y: str | None = None) -> "Figure":
        """A matplotlib map of the classes over two scalar inputs, or over one and the gradient's norm.

        ```python
        result = gg.sweep(lambda x: jnp.sqrt(x), grid={"x": [0.0, 1.0, 4.0]})
        result.plot().savefig("map.png")
        ```

        Args:
            x: The input on the horizontal axis. By default, the first scalar one that isn't `y`.
            y: The input on the vertical axis. By default, the first scalar one that isn't `x`, or else the norm.

        Returns:
            The figure. Of a class with more than 20,000 points, it shows a sample of that many.
        """
        from .._report.display import pictures

        scalars = [name for name, values in self.points.items() if values.shape == self.classes.shape]
        if not scalars or not {x, y} <= {None, *scalars}:
            raise ValueError(
                f"A map needs inputs that are single numbers. This sweep has: {', '.join(scalars) or 'none'}."
            )
        x = x or next((name for name in scalars if name != y), scalars[0])
        y = y or next((name for name in scalars if name != x), None)
        across = self.points[x].ravel()
        up = self.points[y].ravel() if y else np.nan_to_num(self.norms.ravel(), nan=0, posinf=0)
        figure = pictures.figure(7, 4.5)
        axes = figure.subplots()
        styles = {
            FINE: ("#afb8c1", "s"),
            ZERO: (pictures.BLUE, "s"),
            LARGE: (pictures.AMBER, "s"),
            NONFINITE: (pictures.RED, "x"),
        }
        for kind, (colour, marker) in styles.items():
            if len(places := np.flatnonzero(self.classes == kind)):
                shown = np.random.default_rng(0).choice(places, min(len(places), MAX_PLOTTED), replace=False)
                axes.scatter(
                    across[shown],
                    up[shown],
                    16,
                    colour,
                    marker=marker,
                    label=f"{CLASSES[kind]} ({len(places)})",
                    rasterized=True,
                )  # pyright: ignore[reportArgumentType]
        axes.set(xlabel=pictures.label(x), ylabel=pictures.label(y or "gradient norm"))
        if not y:
            axes.set_yscale("symlog")
        figure.legend(loc="outside right upper")
        return figure

    def __repr__(self) -> str:
        return str(self.report if self.report.findings else self.table())


def _numbers(name: str, values: Any) -> Any:
    try:
        array = values if isinstance(values, jax.Array) else np.asarray(values)
        array = array.astype(jnp.result_type(array, float), copy=False)
    except (TypeError, ValueError) as error:
        raise TypeError(f"The values of {name} must be numbers of one shape: {error}") from None
    if not array.ndim or not len(array):
        raise ValueError(f"{name} needs a sequence of at least one value. Put a single value in fixed=.")
    return array


def _grid(grid: Mapping[str, Any]) -> tuple[Point, tuple[int, ...]]:
    axes = {name: np.asarray(_numbers(name, values)) for name, values in grid.items()}
    shape = tuple(map(len, axes.values()))
    if math.prod(shape) > MAX_POINTS:
        raise ValueError(
            f"A grid is limited to {MAX_POINTS:,} points, but this has {math.prod(shape):,}. Use ranges= instead."
        )
    spread = lambda i, x: np.broadcast_to(
        x.reshape((1,) * i + x.shape[:1] + (1,) * (len(shape) - 1 - i) + x.shape[1:]), shape + x.shape[1:]
    )
    return {name: spread(i, x).reshape(-1, *x.shape[1:]) for i, (name, x) in enumerate(axes.items())}, shape


class _Box:
    """Ranges of inputs, as one vector."""

    def __init__(self, ranges: Mapping[str, Any]) -> None:
        if any(not isinstance(pair, Sequence) or len(pair) != 2 for pair in ranges.values()):
            raise ValueError("Each range must be a pair (low, high).")
        ends = {name: np.broadcast_arrays(*(np.asarray(end, float) for end in pair)) for name, pair in ranges.items()}
        for name, (low, high) in ends.items():
            if not np.all(np.isfinite(low) & np.isfinite(high) & (low <= high)):
                raise ValueError(f"The range of {name} must be finite, with low <= high, but got {ranges[name]}.")
        self.shapes = {name: low.shape for name, (low, _) in ends.items()}
        self.low, self.high = (np.concatenate([pair[i].ravel() for pair in ends.values()]) for i in range(2))

    def named(self, x: Any) -> Point:
        bounds = np.cumsum([0, *map(math.prod, self.shapes.values())])
        return {
            name: x[..., lo:hi].reshape(x.shape[:-1] + shape)
            for (name, shape), lo, hi in zip(self.shapes.items(), bounds, bounds[1:])
        }

    def samples(self, seed: int) -> np.ndarray:
        return np.random.default_rng(seed).uniform(self.low, self.high, (SAMPLES, len(self.low)))

    def points(self, x: np.ndarray) -> Point:
        return self.named(np.clip(x, self.low, self.high).astype(jnp.result_type(float)))


def _search(function: _Function, box: _Box, known: np.ndarray, seed: int) -> Point | None:
    """A point that is not finite. The search may go where a loop never ends: `known` is a point where all do."""
    fun = lambda x: function.fun(**function.fixed, **box.named(x))
    vectorised = lambda points: function.evaluate(points, math.inf)[3]
    alone = lambda point: vectorised({name: x[None] for name, x in point.items()})[0]
    bounded = BoundedFunction(alone, [box.points(known)], runs=SPECIAL)

    @jax.jit
    def one_by_one(points: Point) -> jax.Array:
        classes, finished = jax.lax.map(bounded, points)
        return jnp.where(finished, classes, FINE)

    for batch in candidates(fun, box.low, box.high, known.astype(jnp.result_type(float)), seed):
        points = box.points(batch)
        classes = _in_chunks(one_by_one if bounded.may_run_away else vectorised, points, function.chunk)
        if len(hits := np.flatnonzero(classes == NONFINITE)):
            return {name: x[hits[:1]] for name, x in points.items()}
    return None


def sweep(
    fun: Callable[..., Any],
    *,
    grid: Mapping[str, Any] | None = None,
    samples: Mapping[str, Any] | None = None,
    scenarios: Mapping[str, Mapping[str, Any]] | None = None,
    ranges: Mapping[str, tuple[Any, Any]] | None = None,
    fixed: Mapping[str, Any] | None = None,
    wrt: str | Sequence[str] | None = None,
    large: float = 1e6,
    seed: int = 0,
) -> Sweep:
    """Evaluate a scalar function and its gradient at many points, and class each as fine, non-finite, zero or large.

    ```python
    result = gg.sweep(lambda x: x / (x - 1), ranges={"x": (0, 3)})
    assert result.found == {"x": 1.0}
    print(result)   # the guilty line, and a table
    ```

    Args:
        fun: It is called with keyword arguments. Give exactly one of the next four.
        grid: For each input, its values. All combinations are evaluated.
        samples: For each input, its value at each point.
        scenarios: For each name, the inputs of one point.
        ranges: For each input, `(low, high)`, which may be arrays. They are sampled, and then searched for a point
            at which the value or the gradient is not finite.
        fixed: Arguments that are the same at every point.
        wrt: The arguments to differentiate, swept or fixed. By default, the swept ones.
        large: A gradient with a norm above this is large.
        seed: For the samples and the search.

    Returns:
        A `Sweep`. If the time budget runs out, it holds the points done so far, in flat arrays.
    """
    check_function(fun)
    if sum(bool(option) for option in (grid, samples, scenarios, ranges)) != 1:
        raise TypeError("Give exactly one of grid=, samples=, scenarios= and ranges=, with at least one input in it.")
    fixed, box, shape = dict(fixed or {}), _Box(ranges) if ranges else None, None
    if scenarios:
        names = list(dict.fromkeys(name for point in scenarios.values() for name in point))
        if lacking := [
            (label, name) for label, point in scenarios.items() for name in names if name not in {**fixed, **point}
        ]:
            raise ValueError("The scenario {!r} has no value for {}, and fixed= has none either.".format(*lacking[0]))
        samples = {name: [{**fixed, **point}[name] for point in scenarios.values()] for name in names}
    if grid:
        points, shape = _grid(grid)
    elif box:
        points = box.points(box.samples(seed))
    else:
        points = {name: _numbers(name, values) for name, values in (samples or {}).items()}
    if len(lengths := {len(x) for x in points.values()}) > 1:
        raise ValueError(f"Every input needs the same number of samples, but got {sorted(lengths)}.")
    fixed = {name: value for name, value in fixed.items() if name not in points}
    wrt = list(points) if wrt is None else [wrt] if isinstance(wrt, str) else list(wrt)
    if not wrt or not set(wrt) <= {*points, *fixed}:
        raise ValueError(f"wrt must name some of the arguments {', '.join([*points, *fixed])}, but got {wrt}.")
    function = _Function(fun, fixed, wrt, {name: np.zeros(x.shape[1:], x.dtype) for name, x in points.items()})
    budget, found, cut_short = Budget(), None, None
    run = lambda points: _in_chunks(lambda chunk: function.evaluate(chunk, large), points, function.chunk, budget)
    results = run(points)
    if (done := len(results[3])) < min(lengths):
        points, shape = {name: x[:done] for name, x in points.items()}, None
        cut_short = describe(Unfinished(EVALUATING, why_not(OutOfTime(EVALUATING)), finite_is_known=False))
    if box:
        hit = None
        if not cut_short and not (results[3] == NONFINITE).any():
            try:
                hit = budget.run(SEARCHING, lambda: _search(function, box, box.samples(seed)[0], seed))
            except OutOfTime as error:
                cut_short = describe(Unfinished(SEARCHING, why_not(error), finite_is_known=True))
        if hit:
            points, results = jax.tree.map(lambda a, b: np.concatenate([a, b]), ({**points}, results), (hit, run(hit)))
        if len(hits := np.flatnonzero(results[3] == NONFINITE)):
            found = {name: x[hits[0]] if x.ndim > 1 else float(x[hits[0]]) for name, x in points.items()}
    shaped = lambda x: np.asarray(x).reshape((shape or x.shape[:1]) + x.shape[1:])
    labels = [str(label) for label in scenarios] if scenarios else None
    values, gradients, norms, classes = jax.tree.map(shaped, results)
    points = {name: shaped(x) for name, x in points.items()}
    return Sweep(points, values, gradients, norms, classes, found, function, labels, cut_short)
