"""What the user passed to a library call inside which an operation fails.

    jnp.linalg.norm(x, axis=1)

The operation that fails here is a square root, of a sum that the user has never seen. Following its failing entry back,
for as long as the operations belong to the same call, ends at `x[2, :]`. The report then shows those entries.
"""

from collections.abc import Callable

import numpy as np

from ..._jax.arrays import is_inexact
from ..._jax.source_files import is_jax
from ..._jax.tracebacks import raw_frames
from ..._jaxpr.graph import Graph, Node
from ..._jaxpr.identify.functions import library_calls
from ..._jaxpr.sites import MOVES, Site
from ..._replay.replay import Replay
from ..._report.evidence.nonfinite import PassedArgument
from ..values.dependencies import all_entries, follow_back
from ..values.masks import MarkedEntries
from ..values.scope import Scope


def passed_arguments(replay: Replay, call: Site, scope: Scope, inside: list[MarkedEntries]) -> list[PassedArgument]:
    """Describe the floating-point arguments that some entries `inside` a call were computed from."""
    found = []
    for entries in passed_entries(replay, call, scope, inside):
        if is_inexact(entries.scope.graph.avals[entries.slot]) and entries.mask.any():
            found.append(_described(entries, input_name(replay, entries)))
    return found


def passed_entries(replay: Replay, call: Site, scope: Scope, inside: list[MarkedEntries]) -> list[MarkedEntries]:
    """The entries of a call's arguments that some entries `inside` it were computed from. `call` is any of its sites.

    The list is empty if they can't be had, as in the backward pass of a loop, which has only the residuals.
    """
    ends = follow_back(scope, inside, _within_this_call(replay, call, scope.graph))

    if scope.parent and scope.holder and _is_part_of(call, scope.holder.site):  # the library's own loop or branch
        outer = [found for entries in ends if (found := entries.outside())]
        if not outer or len(outer) < len(ends):
            outer = all_entries(scope.parent, scope.holder.ins)
        return passed_entries(replay, call, scope.parent, outer)

    def computes_the_value(node: Node) -> bool:
        return _is_part_of(call, node.site) and replay.is_primal(node.site)

    has_value = any(map(computes_the_value, replay.graph.nodes))
    passed = []
    for entries in ends:
        outer = entries.outside()
        maker = outer.scope.maker(outer.slot) if outer else None
        if outer and maker and _is_part_of(call, maker.site):
            # JAX has moved a part of the call, which is the same at each iteration, out of the user's loop.
            passed += passed_entries(replay, call, outer.scope, [outer])
        # A value that only the derivative reads is a cotangent or a residual, and not an argument.
        elif not has_value or any(map(computes_the_value, scope.graph.consumers.get(entries.slot, ()))):
            passed.append(entries)
    return passed


def input_name(replay: Replay, entries: MarkedEntries) -> str | None:
    """The user's name for a value, if it is an input of the whole program."""
    inputs = entries.scope.graph.inputs
    if entries.scope.parent or entries.slot not in inputs:
        return None
    position = inputs.index(entries.slot)
    return replay.input_name(position) if replay.is_passed_in(position) else None


def _is_part_of(call: Site, site: Site) -> bool:
    """Whether a site comes from the same call as another, or from a function that the user has passed to that call."""
    return bool(call.frames) and site.frames[-len(call.frames) :] == call.frames


def _within_this_call(replay: Replay, call: Site, graph: Graph) -> Callable[[Node], bool]:
    """A predicate for the operations of a call, which leaves out earlier calls from the same line.

    In `for _ in range(3): x = jax.nn.softmax(x)`, three calls have the same frames, and one feeds the next. Each starts
    with the same operation, which tells them apart. That holds only for JAX's functions, since a library's module may
    have such a loop inside it.
    """
    earlier: set[int] = set()
    functions = library_calls(call)
    if functions and is_jax(functions[0].file) and not call.transposed:
        so_far = [node for node in graph.nodes if node.site.frames == call.frames and node.site.path <= call.path]
        computing = [node for node in so_far if node.name not in MOVES and replay.is_primal(node.site)]
        starts = [i for i, node in enumerate(computing) if _is_same_code(node.site, computing[0].site)]
        earlier = {id(node) for node in computing[: max(starts, default=0)]}
    return lambda node: _is_part_of(call, node.site) and id(node) not in earlier


def _is_same_code(one: Site, other: Site) -> bool:
    """Whether two sites were traced by the same Python instructions, also inside JAX."""
    tracebacks = [[list(raw_frames(site.traceback)) for site in each.lineage] for each in (one, other)]
    return one.name == other.name and one.traceback is not None and tracebacks[0] == tracebacks[1]


def _described(entries: MarkedEntries, name: str | None) -> PassedArgument:
    """Describe the smallest block around some entries that can be written with indices and colons, as in `[2, :]`."""
    array, mask = entries.array, entries.mask
    block: list[int | None] = []
    for axis in range(mask.ndim):
        marked = np.flatnonzero(mask.any(axis=tuple(other for other in range(mask.ndim) if other != axis)))
        block.append(int(marked[0]) if len(marked) == 1 else None)
    values = np.ravel(array[tuple(slice(None) if index is None else index for index in block)])

    numbers = values[~np.isnan(values)]
    if not numbers.size:
        numbers = values
    is_magnitude = np.iscomplexobj(numbers) and bool((numbers != numbers[0]).any())
    if is_magnitude:
        numbers = np.abs(numbers)
    return PassedArgument(name, tuple(block), numbers.min(), numbers.max(), values.size, array.size, is_magnitude)
