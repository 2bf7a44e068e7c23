"""How much each operation adds to the gap between a loss's slope and its gradient.

The program is run at two nearby points, which gives the true change `dx` of every value. If an operation `y = f(x)` got
the true `dy` as its tangent, in place of what its rule makes of `dx`, the slope of the loss would change by

    cotangent(y) * dy - cotangent(x) * dx

That is 0 for a right rule, and the sum over all operations is the whole gap. It is also the derivative of the loss by
`probe`, at 0, in

    y = f(x - probe * dx) + probe * dy

So one backward pass measures all operations at once. It uses the very rules that `jax.grad` does, and so also sees a
`custom_vjp` or a wrong transpose.

Some operands change and have no derivative: an index, or what a callback gets from a `stop_gradient`. Their part of
`dy` has a probe of its own, since the operation's rule is not to blame for it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._calls.call import TracedCall
from ..._delivery.deadline import check_deadline
from ..._float64.widen import wide_dtype
from ..._jax.arrays import is_inexact
from ..._jax.config import allow_promotion, enable_x64
from ..._jax.custom_rules import is_missing_forward_rule
from ..._jaxpr.compile.executables import shared_jit
from ..._jaxpr.compile.footprint import peak_bytes, room_on_host
from ..._jaxpr.flat import substituted
from ..._jaxpr.graph import Graph, Node
from ..._jaxpr.interpreter import Interpreter, may_run_user_code
from ..._jaxpr.rewrite.side_effects import quiet_rule
from ..._jaxpr.sites import CONTROL, ELEMENTWISE, MOVES, PRODUCTS, SEALED, Path, Site, all_sites, bodies, loop_counts
from ..._replay.bounded import BoundedFunction
from .run import Direction

# These aren't entered. Reverse mode can't pass a `while` loop, so no gradient goes through the inside of one.
_WHOLE = SEALED | {"while", "shard_map"}
# These are linear in each operand, and their rules are beyond doubt. Leaving them out halves the program.
_EXACT = PRODUCTS | frozenset(
    "add add_any broadcast_in_dim concatenate mul neg reduce_sum reshape slice squeeze sub transpose".split()
)
# These can be differentiated by every floating-point operand, also by one that the user's program never does.
_DIFFERENTIABLE = (ELEMENTWISE | MOVES | _EXACT | {"cumsum", "reduce_max", "reduce_min", "scatter-add", "sort"}) - {
    "nextafter",
    "regularized_incomplete_beta",
    "zeta",
}
_RUNS = 16  # about how many runs are made; they share the spare iterations of `BoundedFunction`


class Probe(NamedTuple):
    """Measures the rule of an operation or, if there are `cut` slots, the change that its rule can't see."""

    node: Node
    cut: tuple[int, ...] = ()


class Gaps(NamedTuple):
    """Slopes along one direction.

    Attributes:
        analytic, numeric: JAX's slope of the loss, and its central difference.
        central: For each probe, its part of `numeric - analytic`.
        gains: For each probe of a rule, the largest change of a result over the largest change of an operand.
    """

    analytic: float
    numeric: float
    central: np.ndarray
    gains: np.ndarray


class DerivativeFlow:
    """Which values of a program change with the leaves, and which of those have a derivative.

    Attributes:
        perturbed: The slots that depend on the leaves in any way.
        live: Those that JAX gives a tangent.
        probes: For the operations that the backward pass gets to, in the program's order.
    """

    def __init__(self, traced: TracedCall, wrt: Sequence[int]) -> None:
        self.graph = graph = Graph(traced.jaxpr, _WHOLE)
        leaves = [graph.inputs[i] for i in wrt]
        passes = lambda node: graph.smooth(node) and node.name != "while"
        self.perturbed = graph.downstream(leaves)
        self.live = {slot for slot in graph.downstream(leaves, passes) if is_inexact(graph.avals[slot])}
        self._reached = graph.upstream(graph.outputs[:1], passes)
        self.probes: list[Probe] = []
        for node in graph.nodes:
            if not node.link and node.name not in _EXACT and self.is_reached(node):
                moving = [slot for slot in node.ins if slot in self.perturbed]
                cut = tuple(slot for slot in moving if not self.is_differentiated(node, slot))
                if len(cut) < len(moving):
                    self.probes.append(Probe(node))
                if cut:
                    self.probes.append(Probe(node, cut))

    def is_reached(self, node: Node) -> bool:
        return any(slot in self._reached and is_inexact(self.graph.avals[slot]) for slot in node.outs)

    def is_differentiated(self, node: Node, slot: int) -> bool:
        """Whether a cotangent can go from an operation to one of its operands."""
        if node.name == "while" or not is_inexact(self.graph.avals[slot]) or not self.is_reached(node):
            return False
        is_jax_function = node.name == "custom_jvp_call" and not may_run_user_code(node.site.eqn)
        return slot in self.live or node.name in _DIFFERENTIABLE or is_jax_function

    def cuts_before(self, slots: Sequence[int]) -> list[Node]:
        """The operations at which values that change have lost their derivative, nearest first."""
        is_cut = lambda node: not node.link and (node.name == "stop_gradient" or not self.live.isdisjoint(node.ins))
        before = self.graph.search(slots, forward=False, passable=lambda node: not is_cut(node))
        return [node for node in before if is_cut(node) and not self.perturbed.isdisjoint(node.ins)]


class _Pair(NamedTuple):
    """A value at the user's point, which is differentiated, and at the point beside it, which isn't."""

    here: Any
    there: Any


def _pair(value: Any) -> _Pair:
    return value if isinstance(value, _Pair) else _Pair(value, value)


def _probed(value: Any, probe: jax.Array, start: Any, end: Any) -> Any:
    """`value + probe * (end - start)`. Entries that don't change add nothing, even if their cotangent is infinite."""
    if not is_inexact(jax.typeof(value)):
        return value
    change = lax.stop_gradient(end) - lax.stop_gradient(start)
    counts = jnp.isfinite(change) & (change != 0)
    return value + jnp.where(counts, probe.astype(change.dtype), 0) * jnp.where(counts, change, 0)


def _largest_change(starts: Sequence[Any], ends: Sequence[Any]) -> jax.Array:
    largest = jnp.zeros((), jnp.float32)
    for start, end in lax.stop_gradient(list(zip(starts, ends))):
        if is_inexact(jax.typeof(start)):
            change = jnp.abs(end - start).astype(jnp.float32)
            largest = jnp.maximum(largest, jnp.max(jnp.where(jnp.isfinite(change), change, 0), initial=0))
    return largest


class _ProbedProgram(Interpreter):
    """Runs a program on `_Pair`s. Both points take the branch of a `cond` that the first takes.

    Its `state` has the gain of each operation, as in `Gaps`.
    """

    def __init__(
        self, traced: TracedCall, flow: DerivativeFlow, probes: Sequence[jax.Array], forward: Path | None
    ) -> None:
        super().__init__(traced.jaxpr, lambda site: quiet_rule(site) or self._rule, sealed=True, inline=True)
        self._plain = Interpreter(traced.jaxpr, quiet_rule, sealed=True).default
        self._flow, self._forward = flow, forward
        self._nodes = {node.site.path: node for node in flow.graph.nodes if not node.link}
        self._probes = {(probe.node.site.path, bool(probe.cut)): value for probe, value in zip(flow.probes, probes)}
        self.state = {probe.node.site.path: jnp.zeros((), jnp.float32) for probe in flow.probes}

    def body(self, site: Site, branch: int, args: Sequence[Any]) -> list[Any]:
        outs = super().body(site, branch, args)
        return list(map(_pair, outs)) if site.name in CONTROL else outs

    def _rule(self, interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
        if not any(isinstance(arg, _Pair) for arg in args):
            return self._plain(site, args)
        if site.name == "cond":
            return self.enter(site, [_pair(args[0]).here, *args[1:]])
        if site.name == "scan":
            fixed, carried = loop_counts(site.eqn)
            carry = range(fixed, fixed + carried)
            return self.enter(site, substituted(args, carry, [_pair(args[i]) for i in carry]))
        if bodies(site.eqn) and site.name not in _WHOLE:
            return self.enter(site, args)

        heres, theres = map(list, zip(*map(_pair, args)))
        node = self._nodes.get(site.path)
        if node and self._flow.perturbed.isdisjoint(node.ins):
            return self._plain(site, heres)
        after = self._plain(site, theres)
        results = self._probed_results(node, heres, theres, after) if node else self._plain(site, heres)
        return list(map(_Pair, results, after))

    def _probed_results(self, node: Node, heres: list[Any], theres: list[Any], after: list[Any]) -> list[Any]:
        site = node.site
        of_rule, of_cut = self._probes.get((site.path, False)), self._probes.get((site.path, True))
        moving = [i for i, slot in enumerate(node.ins) if slot in self._flow.perturbed]
        smooth = [i for i in moving if self._flow.is_differentiated(node, node.ins[i])]
        fixed = lax.stop_gradient(heres)

        def with_smooth(values: Sequence[Any]) -> list[Any]:
            return self._plain(site, substituted(fixed, smooth, values))

        is_forward = site.path == self._forward
        operands = [heres[i] for i in smooth]
        if of_rule is not None and not is_forward:
            operands = [_probed(heres[i], -of_rule, heres[i], theres[i]) for i in smooth]
        results = between = with_smooth(operands)
        if of_rule is not None:
            between = after if of_cut is None else with_smooth([theres[i] for i in smooth])
            moved = _largest_change([heres[i] for i in smooth], [theres[i] for i in smooth])
            gain = jnp.where(moved > 0, _largest_change(results, between) / moved, 0)
            self.state[site.path] = jnp.maximum(self.state[site.path], gain)
            starts = results
            if is_forward:
                changes = [theres[i] - fixed[i] for i in smooth]
                values, tangents = jax.jvp(with_smooth, [[fixed[i] for i in smooth]], [changes])
                starts = [y + dy if is_inexact(y) else y for y, dy in zip(values, tangents)]
            results = [_probed(y, of_rule, start, end) for y, start, end in zip(results, starts, between)]
        if of_cut is not None:
            results = [_probed(y, of_cut, start, end) for y, start, end in zip(results, between, after)]
        return results


class GapsByOperation:
    """The `Gaps` along any direction in the inputs at `moving`, in 64 bits. It is compiled once.

    Args:
        forward: The path of an operation whose JVP is measured, in place of its VJP.

    Attributes:
        can_run: False if an operation refuses the probes, or if the run would need too much memory.
    """

    def __init__(
        self, traced: TracedCall, flow: DerivativeFlow, moving: Sequence[int], forward: Path | None = None
    ) -> None:
        self._values, self._moving = [jnp.asarray(value) for value in traced.values], list(moving)

        def change_of_loss(probes: list[jax.Array], values: list[Any], moved: list[Any]) -> tuple[Any, Any]:
            """The last probe is on the leaves, and so measures JAX's own slope."""
            pairs = [_Pair(_probed(values[i], probes[-1], values[i], x), x) for i, x in zip(moving, moved)]
            program = _ProbedProgram(traced, flow, probes, forward)
            loss = _pair(program(*substituted(values, moving, pairs))[0])
            return loss.here, (loss.there - loss.here, [program.state[probe.node.site.path] for probe in flow.probes])

        def measure(values: list[Any], moved: list[Any]) -> tuple[list[Any], list[Any]]:
            probes = [jnp.zeros((), jnp.float32)] * (len(flow.probes) + 1)
            slopes, (change, gains) = jax.grad(change_of_loss, has_aux=True)(probes, values, moved)
            return [*slopes, change], gains

        self.can_run = False
        with allow_promotion():
            try:
                own = [self._values, [self._values[i] for i in moving]]
                program = BoundedFunction(measure, own, _RUNS, float64=True, count_now=False)
            except Exception:  # a library's rule may refuse a tangent that it doesn't expect, with any exception
                return
            lacks_a_rule = any(is_missing_forward_rule(site.eqn) for site in all_sites(program.jaxpr))
            if lacks_a_rule or peak_bytes(program.jaxpr, wide_dtype) > room_on_host():
                return
            self._shared = program.iterations, program.consts
        self._compiled = shared_jit(lambda count, consts, *args: program(*args, iterations=count, consts=consts))
        self.can_run = True

    def _run(self, direction: Direction, step: float) -> tuple[np.ndarray, np.ndarray]:
        check_deadline()
        moved = [np.asarray(self._values[i]).astype(wide_dtype(self._values[i].dtype)) for i in self._moving]
        moved = [x + step * np.asarray(direction.get(i, 0), x.dtype) for i, x in zip(self._moving, moved)]
        with enable_x64(True), allow_promotion():
            (changes, gains), finished = jax.device_get(self._compiled(*self._shared, self._values, moved))
        return np.array(changes) / step if finished else np.full(len(changes), np.nan), np.array(gains)

    def __call__(self, direction: Direction, step: float) -> Gaps:
        slopes, gains = zip(self._run(direction, step), self._run(direction, -step))
        *central, analytic, numeric = np.mean(slopes, axis=0)
        return Gaps(float(analytic), float(numeric), np.nan_to_num(central, posinf=0, neginf=0), np.max(gains, axis=0))
