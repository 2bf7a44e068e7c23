"""What the user passed to a library call inside which an operation fails.

    jnp.linalg.norm(x, axis=1)

The operation that fails here is a root, of a sum that the user has never seen. Going back from its failing entry, for
as long as the operations belong to the same call, ends at `x[2, :]`.
"""

from collections.abc import Callable, Sequence

import numpy as np

from ..._jax.arrays import is_inexact
from ..._jax.tracebacks import raw_frames
from ..._jaxpr.graph import Node
from ..._jaxpr.identify.functions import library_calls
from ..._jaxpr.sites import MOVES, Site
from ..._replay.replay import Replay
from ..._replay.tape import Tape
from ..._report.evidence.nonfinite import Argument
from ..._source import frames
from .feeding import Entries, Marks, all_of, follow, outside
from .walk import Enclosure


def is_part_of(call: Site, site: Site) -> bool:
    """Whether a site comes from the same call as another, or from a function that the user has passed to that call."""
    return bool(call.frames) and site.frames[-len(call.frames) :] == call.frames


def passed_entries(
    replay: Replay, call: Site, tape: Tape, enclosures: Sequence[Enclosure], marks: Marks
) -> list[tuple[Entries, Sequence[Enclosure]]]:
    """The entries of a call's arguments that feed some entries inside it, each with the loops and branches around it.

    It is empty if they can't be had, as in the backward pass of a loop, which has only what the forward pass stored.
    """
    ends = follow(tape, marks, _within_this_call(replay, call, tape))
    ends = {slot: mask for slot, mask in ends.items() if slot not in tape.graph.constants}

    if enclosures and is_part_of(call, enclosures[-1].node.site):  # the loop or the branch is the library's own
        around = enclosures[-1]
        outer = [outside(around, Entries(tape, slot, mask)) for slot, mask in ends.items()]
        if outer and all(entries is not None for entries in outer):
            marks = {entries.slot: entries.mask for entries in outer if entries is not None}
        else:
            marks = all_of(around.tape, around.node.ins)
        return passed_entries(replay, call, around.tape, enclosures[:-1], marks)

    has_value = any(replay.is_primal(node.site) and is_part_of(call, node.site) for node in replay.graph.nodes)
    found: list[tuple[Entries, Sequence[Enclosure]]] = []
    for slot, mask in sorted(ends.items()):
        entries = Entries(tape, slot, mask)
        outer = outside(enclosures[-1], entries) if enclosures else None
        makers = outer.tape.graph.producers.get(outer.slot, ()) if outer else ()
        if outer and any(is_part_of(call, maker.site) for maker in makers):
            # JAX has moved a part of the call, which is the same at each iteration, out of the user's loop.
            found += passed_entries(replay, call, outer.tape, enclosures[:-1], {outer.slot: outer.mask})
        elif not has_value or _is_read_for_the_value(replay, call, entries):
            found.append((entries, enclosures))
    return found


def arguments(replay: Replay, call: Site, tape: Tape, enclosures: Sequence[Enclosure], marks: Marks) -> list[Argument]:
    """The floating-point arguments that feed some entries inside a call."""
    found = []
    for entries, around in passed_entries(replay, call, tape, enclosures, marks):
        if is_inexact(entries.tape.graph.avals[entries.slot]) and entries.mask.any():
            found.append(_described(entries, None if around else name_of(replay, entries)))
    return found


def name_of(replay: Replay, entries: Entries) -> str | None:
    """The user's name for a value of the whole program, if it is one of the inputs."""
    inputs = entries.tape.graph.inputs
    if entries.slot in inputs and replay.is_passed_in(position := inputs.index(entries.slot)):
        return replay.input_name(position)
    return None


def _within_this_call(replay: Replay, call: Site, tape: Tape) -> Callable[[Node], bool]:
    """A test for the operations of a call.

    In `for _ in range(3): x = jax.nn.softmax(x)`, three calls have the same frames, and one feeds the next. Each starts
    with the same operation, which tells them apart. That holds only for JAX's functions, since a library's module may
    have such a loop inside it.
    """
    earlier: set[int] = set()
    functions = library_calls(call)
    if functions and frames.is_jax(functions[0].file) and not call.transposed:
        computing = [
            node
            for node in tape.graph.nodes
            if node.site.frames == call.frames
            and node.site.path <= call.path
            and node.name not in MOVES
            and replay.is_primal(node.site)
        ]
        starts = [i for i, node in enumerate(computing) if _is_same_code(node.site, computing[0].site)]
        earlier = {id(node) for node in computing[: max(starts, default=0)]}
    return lambda node: is_part_of(call, node.site) and id(node) not in earlier


def _is_same_code(one: Site, other: Site) -> bool:
    tracebacks = [[list(raw_frames(site.traceback)) for site in each.lineage] for each in (one, other)]
    return one.name == other.name and one.traceback is not None and tracebacks[0] == tracebacks[1]


def _is_read_for_the_value(replay: Replay, call: Site, entries: Entries) -> bool:
    """Whether a value is an argument, as against a cotangent or a stored value, which only the derivative reads."""
    users = entries.tape.graph.consumers.get(entries.slot, ())
    return any(is_part_of(call, user.site) and replay.is_primal(user.site) for user in users)


def _described(entries: Entries, name: str | None) -> Argument:
    """The smallest block that holds some entries, and that can be written with indices and colons alone."""
    array, mask = entries.tape.array(entries.slot), entries.mask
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
    return Argument(name, tuple(block), numbers.min(), numbers.max(), values.size, array.size, is_magnitude)
