"""Finding the operation that keeps a bad value out of the loss, but not out of the gradient.

    jnp.where(x > 0, jnp.sqrt(x), 0.0)

At a negative `x` the `where` sends a cotangent of 0 to the square root, whose slope is NaN, and 0 times NaN is NaN.
A product with a mask, a `maximum` or a slice does the same. So that 0 is followed back to the operation that made it.
"""

import jax
import jax.numpy as jnp
import numpy as np

from ... import _ops
from ..._delivery.deadline import check_deadline
from ..._jax.arrays import is_inexact
from ..._jax.derivative_lines import have_same_origin
from ..._jax.tracebacks import derivative_levels
from ..._jaxpr.graph import Node
from ..._jaxpr.identify.functions import library_calls
from ..._jaxpr.identify.libraries import library_frames
from ..._jaxpr.sites import CONTROL, LOOPS, MOVES, PRODUCTS, Site
from ..._ops import Trait
from ..._replay.replay import Replay
from ..._replay.tape import run_node
from ..._report.evidence.nonfinite import Masking
from ..._source.files import is_builtin
from ..._source.frames import written_as
from ..values.dependencies import operand_entries
from ..values.masks import MarkedEntries, first, only
from ..values.scope import Scope
from .walk import ScopedHop

MAX_STEPS = 500  # operations that the 0 is followed through. A mask is seldom more than a few dozen away


def masking(
    replay: Replay, product: ScopedHop | None, masked: Node | None, value_is_bad: bool, is_second: bool = False
) -> Masking | None:
    """The operation that dropped a bad entry, if that is why the cotangent in a backward `product` is 0.

    An entry with several uses has a cotangent from each, and it is masked only if all of them drop it.

    Args:
        masked: The operation that made the entry.
        value_is_bad: The entry itself isn't finite, and not just its slope. Whatever is flat at it then keeps it out,
            as `exp` does with -inf.
        is_second: It fails in a second derivative, in which a `where` before the operation sends it a 0 too.
    """
    if product is None:
        return None
    entry = MarkedEntries(product.scope, product.slot, only(product.hop.element, product.shape))
    pending: list[MarkedEntries | None] = [*_masked_cotangents(product.node, entry)]
    found: list[tuple[bool, Site]] = []
    for _ in range(MAX_STEPS):
        check_deadline()
        if not pending:
            break
        if (entry := pending.pop()) is None:
            return None
        node = entry.scope.maker(entry.slot)
        if node is None or node.name in CONTROL:
            inner = _into_body(node, entry) if node else _out_of_body(entry)
            if node and node.name == "cond" and inner and _is_zeros(inner.scope, inner.slot):
                found.append((False, node.site))  # the branch that was taken doesn't use the value
            else:
                pending.append(inner)
            continue
        # A `where` that drops the entry is named even if the cotangent that it got was 0 already.
        is_where = node.name == "select_n" and _is_zeros(entry.scope, _chosen(node, entry)) and _is_where(node.site)
        if not is_where and (earlier := _masked_cotangents(node, entry)):
            pending += earlier
            continue
        if entry.array[entry.mask].any() or not (is_where or _drops(replay, node, entry.scope, masked, value_is_bad)):
            return None
        if is_second and sum(derivative_levels(node.site.transforms)) % 2 == 0:  # transposed twice, it runs forward
            return None
        found.append((is_where, node.site))
    if not found:
        return None
    # Name a `where` if there is one, and else the mask that is nearest to the loss.
    is_where, site = min(found, key=lambda mask: (not mask[0], mask[1].path))
    frames = [*library_frames(site), *site.frames]
    if not frames or (masked and frames == masked.site.frames):  # both are in one call of JAX's, with no line to show
        return None
    return Masking(frames[0], written_as(frames[0]) or site.name, is_where, tuple(site.frames))


def _masked_cotangents(node: Node, result: MarkedEntries) -> list[MarkedEntries]:
    """An entry of each cotangent that an operation read for its result, if they are all 0.

    NaN and inf count too, since a 0 may have met another bad value on its way.
    """
    read = [entries for entries in operand_entries(node, result) if _is_cotangent(entries.scope, entries.slot)]
    if node.name == "select_n" and not _is_zeros(result.scope, chosen := _chosen(node, result)):
        read = [entries for entries in read if entries.slot == chosen]
    elif node.name in PRODUCTS and len(read) == 1 and not np.isfinite(result.array[result.mask]).all():
        read = [_beside_bad_factors(node, result, read[0])]
    values = [entries.array[entries.mask] for entries in read]
    if any((np.isfinite(each) & (each != 0)).any() for each in values):
        return []
    return [entries._replace(mask=only(first(entries.mask), entries.mask.shape)) for entries in read]


def _beside_bad_factors(node: Node, result: MarkedEntries, cotangent: MarkedEntries) -> MarkedEntries:
    """Of the entries of a cotangent in a matrix product, those that are multiplied by a NaN or an infinity, if any."""
    scope = result.scope

    def product(ones: jax.Array) -> jax.Array:
        is_bad = lambda slot: jnp.asarray(~np.isfinite(scope.array(slot)), scope.graph.avals[slot].dtype)
        return run_node(node, [ones if slot == cotangent.slot else is_bad(slot) for slot in node.ins])[0]

    out, pull_back = jax.vjp(product, jnp.ones_like(scope.graph.avals[cotangent.slot]))
    mask = np.asarray(pull_back(jnp.asarray(result.mask, out.dtype))[0] != 0)
    return cotangent._replace(mask=mask) if mask.any() else cotangent


def _chosen(select: Node, result: MarkedEntries) -> int:
    """The slot of the operand that a `select_n` took for one entry."""
    which = np.broadcast_to(result.scope.array(select.ins[0]), result.mask.shape)
    return select.ins[1 + int(which[first(result.mask)])]


def _is_zeros(scope: Scope, slot: int) -> bool:
    """Whether a value is the constant zeros that a derivative rule puts in for the entries that were dropped."""
    return scope.graph.copied_from(slot, whole=True) in scope.graph.constants and not scope.array(slot).any()


def _is_cotangent(scope: Scope, slot: int) -> bool:
    """Whether the backward pass computed a value. Its other operands are residuals of the forward pass."""
    if not is_inexact(scope.graph.avals[slot]) or _is_zeros(scope, slot):
        return False
    if maker := scope.maker(slot):
        is_copy = maker.name in ("broadcast_in_dim", "convert_element_type") and bool(maker.ins)
        return maker.site.transposed and (not is_copy or _is_cotangent(scope, maker.ins[0]))
    source = scope.source(slot)
    if source is None:
        return False
    return source.node.site.transposed if source.carry is not None else _is_cotangent(source.scope, source.slot)


def _into_body(node: Node, result: MarkedEntries) -> MarkedEntries | None:
    """The same entry of a result of a loop or a `cond`, inside the body that made it."""
    scope, position, mask, step = result.scope, node.outs.index(result.slot), result.mask, 0
    if node.name in LOOPS:
        if position < scope.loop(node).carried:
            return _through_carry(scope, node, position, scope.length(node), mask)
        row = first(mask)[0]
        step, mask = int(scope.loop(node).index(row)), np.asarray(mask[row])
    body = scope.enter(node, step, position)
    return MarkedEntries(body, body.graph.outputs[position], mask)


def _out_of_body(entry: MarkedEntries) -> MarkedEntries | None:
    source = entry.scope.source(entry.slot)
    if source is None or source.carry is None:
        return entry.outside()
    return _through_carry(source.scope, source.node, source.carry, entry.scope.step, entry.mask)


def _through_carry(scope: Scope, loop: Node, position: int, steps: int, mask: np.ndarray) -> MarkedEntries:
    """Where a carry's entry that is 0 after some `steps` came from: the initial carry, or else the last iteration."""
    initial = MarkedEntries(scope, scope.first_carry(loop, position), mask)
    if not steps or (_is_cotangent(scope, initial.slot) and not initial.array[mask].any()):
        return initial
    body = scope.enter(loop, steps - 1, position)
    return MarkedEntries(body, body.graph.outputs[position], mask)


def _is_where(site: Site) -> bool:
    """Whether the innermost line outside JAX, the user's or a library's, calls a function such as `jnp.where`."""
    calls = library_calls(site)
    start = max((i + 1 for i, function in enumerate(calls) if not is_builtin(function.file)), default=0)
    called = _ops.matches(site, calls[start:])[0]
    return called.is_called_directly and Trait.CHOOSES in called.operation.traits


def _drops(replay: Replay, node: Node, scope: Scope, masked: Node | None, value_is_bad: bool) -> bool:
    """Whether an operation that made a cotangent of 0 did so as a mask. `x ** 2` has a slope of 0 too, and is none."""
    if not node.site.transposed or (masked and have_same_origin(node.site.eqn, masked.site.eqn)):
        return False
    if node.name in MOVES or node.name in ("select_n", "scatter", "scatter-add"):
        return True
    if not _ops.has_trait(node.name, Trait.SCALES):
        return False
    originals = (other for other in replay.graph.nodes if have_same_origin(other.site.eqn, node.site.eqn))
    original = next(originals, node)
    if value_is_bad or _ops.has_trait(original.name, Trait.PICKS):
        return True
    factors = [slot for slot in node.ins if not _is_cotangent(scope, slot) and not (masked and slot in masked.ins)]
    return original.name == "mul" and any(_is_mask(scope, slot) for slot in factors)


def _is_mask(scope: Scope, slot: int) -> bool:
    is_cast = not is_inexact(scope.graph.avals[scope.graph.copied_from(slot)])
    return is_cast or np.array_equal(np.unique(scope.array(slot)), [0, 1])
