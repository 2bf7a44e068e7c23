"""Finds that the state was unsound when it came in, at a run's first step or from a checkpoint.

An entry is unsound if it is NaN, or if it is negative where the step's program shows that it can't be, as for Adam's
second moment. An infinity is unsound only in a leaf that gradients update, since a bound or a mask may be infinite.
Even there, a parameter may be -inf, as the logarithm of a probability of 0 is.
"""

import jax.numpy as jnp
import numpy as np

from ..._jax.arrays import is_floating
from ..._jaxpr.finiteness import FINITE, to_host, worst
from ..._jaxpr.graph import Graph, Node
from ..._jaxpr.sites import MOVES
from ..._report.evidence.origin import InfiniteMoments, UnsoundLeaf, UnsoundState
from ..history.stored import placed_like
from .history_replay import HistoryReplay, State
from .loss_graph import LossGraph
from .subsets import smallest_passing

_NEEDS_NONNEGATIVE = frozenset({"sqrt", "rsqrt", "log", "pow"})
_NEVER_NEGATIVE = frozenset({"abs", "exp", "logistic", "sqrt", "rsqrt", "square"})
_KEEP_THE_SIGN = MOVES | {"reduce_sum", "real", "pvary", "sharding_constraint"}
_ARITHMETIC = frozenset({"add", "mul", "div"})
MAX_LEAVES = 4  # if more have to be mended, all unsound leaves are named


def unsound_state(replay: HistoryReplay, index: int, failing: State) -> UnsoundState | None:
    """The leaves that came in unsound, still are in the state `failing`, and make the step at `index` fail."""
    if (found := replay.incoming_state(index)) is None:
        return None
    step, incoming = found
    graph, names = LossGraph(replay, index, failing), replay.records[index].inputs.state_names
    trained, moments = graph.trained, graph.moments
    leaves, mended = {}, {}
    for i, slot in graph.inputs.items():
        is_signed = not _must_not_be_negative(graph.graph, slot, is_a_moment=i in moments)
        if is_signed and worst(failing[i]) == FINITE:  # which saves bringing it to the host
            continue
        then, now = to_host(incoming[i].get()), to_host(failing[i])
        both = np.stack([then, now])
        unsound = np.isnan(both)
        if i in moments:
            unsound |= np.isinf(both)
        if i in trained:
            unsound |= both == np.inf
        if not is_signed:
            unsound |= both < 0
        if (is_unsound := unsound.all(axis=0)).any():
            leaves[i] = _unsound_leaf(names[i], then, is_unsound)
            mended[i] = placed_like(_mended(now, is_unsound), failing[i])

    def cures(some: list[int]) -> bool:
        return not replay.effect(index, [mended[i] if i in some else x for i, x in enumerate(failing)]).has_failed

    if not leaves or not cures(list(leaves)):
        return None
    return UnsoundState(step, [leaves[i] for i in smallest_passing(list(leaves), cures, MAX_LEAVES) or leaves])


def infinite_moments(replay: HistoryReplay, index: int) -> InfiniteMoments | None:
    """The arrays that are +inf under a root before and after a run's first step, which is at `index`.

    That fails no step: an optimizer divides by the root, and so just never moves those entries' parameters again.
    """
    record, saved = replay.records[index], replay.past.snapshots.get(index, [])
    arrays = {i: to_host(leaf.get()) for i, leaf in enumerate(saved) if np.isinf(record.summary.sizes[i])}
    if not (suspects := [i for i, array in arrays.items() if array.size > 1 and (array == np.inf).any()]):
        return None
    graph, names = LossGraph(replay, index, [leaf.get() for leaf in saved]), record.inputs.state_names
    if graph.slots:  # without a loss, moments can't be told from other leaves
        suspects = [i for i in graph.moments if i in suspects]
    moments = [i for i in suspects if _must_not_be_negative(graph.graph, graph.inputs[i], is_a_moment=True)]
    leaves = [_unsound_leaf(names[i], arrays[i], arrays[i] == np.inf) for i in moments]
    return InfiniteMoments(record.number, leaves) if leaves else None


def _unsound_leaf(name: str, entries: np.ndarray, is_unsound: np.ndarray) -> UnsoundLeaf:
    element = tuple(map(int, np.argwhere(is_unsound)[0]))
    return UnsoundLeaf(name, int(is_unsound.sum()), entries.size, element, entries[element].real.item())


def _mended(entries: np.ndarray, is_unsound: np.ndarray) -> np.ndarray:
    """A negative entry loses its sign, and one that isn't finite gets the mean magnitude of the others."""
    is_finite = np.isfinite(entries)
    typical = np.abs(entries[is_finite]).mean() if is_finite.any() else 1
    return np.where(is_unsound, np.where(is_finite, np.abs(entries), typical), entries)


def _must_not_be_negative(graph: Graph, slot: int, is_a_moment: bool) -> bool:
    """Whether a value reaches a root or a logarithm, having only been scaled and added to squares or the like.

    So must a counter that reaches an exponent, as in Adam's bias correction. To an optimizer's moment anything may be
    added, as Yogi adds a square with either sign.
    """
    aval = graph.avals[slot]
    is_counter = jnp.issubdtype(aval.dtype, jnp.signedinteger) and not aval.shape
    if not (is_counter or is_floating(aval)):
        return False
    reached, unseen = {slot}, [slot]
    while unseen:
        for node in graph.consumers.get(value := unseen.pop(), ()):
            if node.name in _NEEDS_NONNEGATIVE and (node.ins[0] == value or is_counter):
                return True
            if _passes_on_the_sign(graph, node, value) or (is_a_moment and node.name in ("add", "sub")):
                unseen += set(node.outs) - reached
                reached.update(node.outs)
    return False


def _passes_on_the_sign(graph: Graph, node: Node, slot: int) -> bool:
    if node.name in _ARITHMETIC:
        return any(_is_nonnegative(graph, other) for other in node.ins if other != slot)
    if node.name == "sub":
        return node.ins[0] == slot and _is_nonnegative(graph, node.ins[1])
    return node.link or node.name in _KEEP_THE_SIGN or node.name == "select_n"


def _is_nonnegative(graph: Graph, slot: int) -> bool:
    """Whether a value is a square or the like, or is made of such. Scalars, such as decay rates, count as positive."""
    slot = graph.copied_from(slot, _KEEP_THE_SIGN)
    if not graph.avals[slot].shape:
        return True
    if (node := graph.origin(slot, ())) is None:
        return False
    if node.name == "integer_pow":
        return node.site.eqn.params["y"] % 2 == 0
    is_square = node.name == "mul" and len({graph.copied_from(each, {"conj"}) for each in node.ins}) == 1
    if is_square or node.name in _NEVER_NEGATIVE:
        return True
    return node.name in _ARITHMETIC and all(_is_nonnegative(graph, each) for each in node.ins)
