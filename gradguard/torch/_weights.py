"""What is wrong with a port's weights: they weren't carried over, or are trained or tied on one side only."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from .._compare.fingerprints import COPIES
from .._compare.twins import Twins
from .._compare.weights.options import Piece, layouts_of
from .._compare.weights.pairing import likeness
from .._diagnose.places import place_of
from .._jaxpr.graph import Node
from .._report.evidence.compare import Counterpart
from .._report.evidence.place import Place
from .._report.evidence.port import WeightFault, WeightsDiffer
from ._conventions import agree_with_conventions
from ._jax_lines import place_of_counterpart
from ._side import Adjustments, Port, PortAgreement

_MAX_LAYOUTS = 4  # a square weight may have been meant transposed
_SAME_TABLE = 1e-4  # each side may compute a table for itself, with other roundings


def with_weights_put_right(agreement: PortAgreement) -> tuple[PortAgreement, WeightsDiffer | None]:
    """Give PyTorch's unpaired weights the values of the port's. If that helps, those weren't carried over."""
    trials = list(_trials(agreement))
    for agree in (PortAgreement.outputs_agree_with, agree_with_conventions):
        for adjustments in (each for each in trials if agree(agreement, each)):
            after = agreement.port.compare(adjustments)
            if agree is agree_with_conventions:
                helps = not agree(agreement, agreement.adjustments)
            else:
                helps = bool(set(agreement.differing) - set(after.differing) - after.side.left_out)
            if helps:
                leaves = [piece.leaf for piece in adjustments.pieces]
                tensors = [*(piece.tensor for piece in adjustments.pieces), *adjustments.fills]
                found = _evidence(after, WeightFault.NOT_CARRIED, leaves, tensors)
                return after, dataclasses.replace(found, needs_conventions=agree is agree_with_conventions)
    return agreement, None


def _trials(agreement: PortAgreement) -> Iterator[Adjustments]:
    """Unpaired leaves and tensors of one size are paired by their names. Tensors that are left may be left out."""
    options = agreement.port.options
    left_leaves, left_tensors = agreement.side.pairing.left_over
    tensors = [i for i in left_tensors if i in options.unpaired[1]]
    pairs = [
        (i, k) for i in left_leaves for k in tensors if options.leaves[i].value.size == options.tensors[k].value.size
    ]
    pairs.sort(key=lambda pair: -likeness(options.leaves[pair[0]].name, options.tensors[pair[1]].name))
    partners: dict[int, int] = {}
    for leaf, tensor in pairs:
        if leaf not in partners and tensor not in partners.values():
            partners[leaf] = tensor

    def is_same_table(leaf: int, tensor: int) -> bool:
        if tensor not in agreement.port.tables:
            return False
        own, theirs = (np.sort(each.value, axis=None) for each in (options.leaves[leaf], options.tensors[tensor]))
        return np.abs(own - theirs).max() <= _SAME_TABLE * np.abs(theirs).max()

    # A bias that the port lacks is as if it were 0, and a scale as if it were 1.
    missing = [i for i in tensors if i not in partners.values()]
    fills = {i: float(options.tensors[i].value.min() > 0) for i in missing}
    trained_fills = {i: value for i, value in fills.items() if options.tensors[i].is_trained}
    layouts = {
        leaf: list(layouts_of(options.tensors[tensor].value.shape, options.leaves[leaf].value.shape))
        for leaf, tensor in partners.items()
        if not is_same_table(leaf, tensor)
    }
    all_fills = {len(each): each for each in ({}, trained_fills, fills)}.values()  # each is a part of the next
    for layout, filled in itertools.product(
        range(min(max(map(len, layouts.values()), default=1), _MAX_LAYOUTS)), all_fills
    ):
        indices = {leaf: each[-1 - layout % len(each)] for leaf, each in layouts.items()}
        pieces = [Piece(leaf, np.arange(index.size), partners[leaf], index) for leaf, index in indices.items()]
        if pieces or filled:
            yield dataclasses.replace(agreement.adjustments, pieces=pieces, fills=filled)


def suspect_weights(agreement: PortAgreement) -> WeightsDiffer | None:
    """For outputs that differ: the leaves with values that PyTorch lacks, at which the port stops having twins."""
    port, candidate = agreement.port, agreement.candidate
    unpaired = [leaf for leaf in port.options.unpaired[0] if leaf in agreement.side.pairing.lone_leaves]
    if not unpaired:
        return None
    trace, run = candidate.trace, candidate.run
    outputs = [trace.results[i] for i in agreement.differing_outputs]
    twins = Twins(trace, agreement.side.trace, agreement.tolerance, [], outputs)
    first_input = len(run.inputs) - len(candidate.program.subject.traced.values)
    carriers = {run.inputs[first_input + port.positions[leaf]]: leaf for leaf in unpaired}
    suspects = set()
    for number in twins.open_steps:
        step = run.steps[number]
        leaves = [carriers[slot] for slot in step.ins if slot in carriers]
        others = [twins.producers.get(twins.source_of(slot)) for slot in step.ins if slot not in carriers]
        if leaves and not any(trace.values[slot].is_new for slot in step.outs):
            carriers |= dict.fromkeys(step.outs, leaves[0])
        elif all(other is None or twins.agreement[other] == 1 for other in others):
            suspects.update(leaves)
    if not suspects:
        return None
    tensors = [i for i in agreement.side.pairing.lone_tensors if i in port.options.unpaired[1]]
    found = _evidence(agreement, WeightFault.NOT_CARRIED, [*sorted(suspects), *unpaired], tensors)
    return dataclasses.replace(found, is_confirmed=False)


def training_faults(agreement: PortAgreement) -> Iterator[WeightsDiffer]:
    """For outputs that agree: the weights that training would move in another way."""
    port, pairing = agreement.port, agreement.side.pairing
    for is_in_jax, fault in ((False, WeightFault.TIED_IN_TORCH), (True, WeightFault.TIED_IN_JAX)):
        if ties := [tie for tie in pairing.ties if tie.is_in_jax == is_in_jax]:
            found = _evidence(agreement, fault, ties[0].leaves, ties[0].tensors, use=-1)
            yield dataclasses.replace(found, further=len(ties) - 1)

    lone_leaves = pairing.lone_leaves
    lone_tensors = [i for i in pairing.lone_tensors if i not in agreement.adjustments.fills]
    unpaired_leaves, unpaired_tensors = port.options.unpaired
    trained_in_jax, trained_in_torch = pairing.trained_in_jax, pairing.trained_in_original
    if agreement.differing:  # other gradients can't have told equal values apart, so only the values count
        lone_leaves = [i for i in lone_leaves if i in unpaired_leaves]
        lone_tensors = [i for i in lone_tensors if i in unpaired_tensors]
        is_sure = lambda piece: sum(copy.leaf == piece.leaf for copy in port.options.copies) == 1
        trained_in_jax, trained_in_torch = (
            list(filter(is_sure, trained_in_jax)),
            list(filter(is_sure, trained_in_torch)),
        )
    # If both sides have weights that the other lacks and yet the outputs agree, the port has computed its own.
    if lone_leaves and lone_tensors:
        yield _evidence(agreement, WeightFault.DERIVED, lone_leaves, lone_tensors)
        lone_leaves = lone_tensors = []
    if lone_leaves:
        yield _evidence(agreement, WeightFault.TRAINED_IN_JAX, lone_leaves, [])
    if lone_tensors:
        yield _evidence(agreement, WeightFault.TRAINED_IN_TORCH, [], lone_tensors)
    for pieces, fault in (
        (trained_in_jax, WeightFault.TRAINED_IN_JAX),
        (trained_in_torch, WeightFault.TRAINED_IN_TORCH),
    ):
        if pieces:
            yield _evidence(agreement, fault, [piece.leaf for piece in pieces], [piece.tensor for piece in pieces])


def _evidence(
    agreement: PortAgreement, fault: WeightFault, leaves: Sequence[int], tensors: Sequence[int], use: int = 0
) -> WeightsDiffer:
    """The place is the first line that computes with one of the leaves or, if `use` is -1, the last."""
    leaves, tensors = list(dict.fromkeys(leaves)), list(dict.fromkeys(tensors))
    port = agreement.port
    counterpart = port.model.first_uses[tensors[use]] if tensors else Counterpart()
    return WeightsDiffer(
        fault=fault,
        leaves=[port.options.leaves[i].name for i in leaves],
        tensors=[port.options.tensors[i].name for i in tensors],
        place=_place_of_use(port, leaves, use) if leaves else place_of_counterpart(agreement, counterpart),
        counterpart=counterpart,
    )


def _place_of_use(port: Port, leaves: Sequence[int], which: int) -> Place | None:
    program = port.candidate.program
    graph = program.opened.graph
    first_input = len(graph.inputs) - len(program.subject.traced.values)
    slots = [graph.inputs[first_input + port.positions[leaf]] for leaf in leaves]

    def only_moves(node: Node) -> bool:
        return node.name in COPIES and node.name != "gather"

    reached = {id(node) for node in graph.search(slots, True, only_moves) if not only_moves(node)}
    uses = [node.site for node in graph.nodes if id(node) in reached and program.opened.is_primal(node.site)]
    uses = [site for site in uses if site.frames and not site.transposed]
    return place_of(uses[which]) if uses else None
