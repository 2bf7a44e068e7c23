"""Deciding which operation is to blame for a NaN or an infinity, the *culprit*, and collecting the evidence about it.

The operation at which the walk ends is usually the culprit, with two exceptions:

    jnp.where(mask, scores, -jnp.inf) * 0    # the infinity is meant, so the blame is on the `*` that makes it NaN
    jax.grad(jnp.sqrt)(0.0)                  # the walk ends at a division, and the blame is on the root's slope
"""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ... import _ops
from ..._jax.arrays import is_inexact
from ..._jaxpr.finiteness import FINITE
from ..._jaxpr.graph import Node
from ..._jaxpr.sites import LOOPS, MOVES, Site
from ..._ops import Trait
from ..._replay.replay import Replay
from ..._replay.run import Run
from ..._report import Frame
from ..._report.enums import Phase
from ..._report.evidence.nonfinite import (
    CameFromInput,
    InfToNan,
    InsideCall,
    MadeByOperation,
    NonFinite,
    PassedArgument,
    PathStep,
    ReturnedConstant,
)
from ..._report.evidence.place import Place
from ..places import node_at, operation_name, place_of
from ..values.masks import MarkedEntries, first, only
from ..values.scope import Scope
from .bad_index import bad_index
from .batch_index import batch_index
from .call_arguments import passed_arguments
from .causes import Explanation, FailingCall, why_overflowed
from .inside_derivative import differentiated_operation, slope_inside_value
from .layers import layer_of
from .masking import masking
from .operand_values import count_nonfinite, failing_operands, operands_of_hop, whole_operands, with_operands
from .reproduce import NotReproduced, symptom_of
from .shards import input_sharding, shard_chosen_by_xla, shard_of
from .unset_memory import unset_memory
from .walk import Hop, ScopedHop, Walk
from .which_derivative import which_derivative

MAX_PATH = 200  # lines; of a longer path, nobody reads more than the two ends


class Culprit(NamedTuple):
    """The evidence about a NaN or an infinity, with the parts of the program that the search for a fix needs.

    Attributes:
        site: The operation to blame. None if the value came in as an argument, or is a returned constant.
        root_site: The earlier operation that is the root cause, once `roots/` has found one.
        is_constant: The operation didn't compute the value, but took it from a constant.
    """

    evidence: NonFinite
    site: Site | None = None
    explanation: Explanation | None = None
    root_site: Site | None = None
    is_constant: bool = False

    @property
    def expression(self) -> Frame | None:
        """The expression in the user's source that the report points at."""
        origin, place = self.evidence.origin, None
        if isinstance(origin, MadeByOperation):
            place = origin.place
        elif isinstance(origin, CameFromInput):
            place = origin.first_use
        return place.frames[0] if place and place.frames else None

    def updated(self, **changes: object) -> "Culprit":
        """A copy with some fields of its evidence changed."""
        return self._replace(evidence=dataclasses.replace(self.evidence, **changes))


def locate(run: Run) -> Culprit:
    """Find what spoiled a run's outputs. If both a value and a gradient are bad, it starts from the value."""
    bad = run.bad_values or run.bad
    for tape in run.tapes(bad):
        allowed = {tape.graph.outputs[i]: run.allowed[i] for i in bad}
        too_bad = {slot: limit for slot, limit in allowed.items() if tape.finiteness[slot] > limit}
        with contextlib.suppress(NotReproduced):  # the other tape rounds differently, and may show it
            return _WalkReader(run, Walk(tape, too_bad)).culprit()
    raise NotReproduced


class _WalkReader:
    """Turns a finished walk into a `Culprit`.

    Attributes:
        is_computed: The walk ended at an operation with finite operands, and not at an input or a constant.
        input_name: The name of the input at which it ended, if it did and that is not a constant of the replay.
        is_passed_in: That input is an argument, or an array that the function closes over under a known name.
    """

    def __init__(self, run: Run, walk: Walk) -> None:
        self.run, self.replay, self.walk = run, run.replay, walk
        self.is_computed = walk.input is None and not walk.ends_at_constant
        self.input_name, self.is_passed_in = None, False
        if walk.input:
            position = walk.input.scope.graph.inputs.index(walk.input.slot)
            self.input_name, self.is_passed_in = self.replay.input_name(position), self.replay.is_passed_in(position)

    def culprit(self) -> Culprit:
        failing = self._hop_to_blame()
        if failing:
            culprit = self._made(failing)
        elif self.walk.input and self.input_name:
            culprit = Culprit(NonFinite(symptom_of(self.run), self._came_in(self.walk.input, self.input_name)))
        else:
            culprit = Culprit(NonFinite(symptom_of(self.run), ReturnedConstant()))

        subject, was_given = self.replay.subject, False
        if not self.is_computed and not self.walk.inf_to_nan:
            was_given = failing is None or FailingCall(self.replay, failing.hop.site).copies_constant
        is_state = self.input_name is not None and (self.input_name in subject.leaves or not subject.wrt)
        return culprit.updated(path=self._path(failing), was_given=was_given, may_be_inherited=is_state)

    def _hop_to_blame(self) -> ScopedHop | None:
        """None if the blame is on an input, or on a constant that no operation has touched."""
        last, inf_to_nan, came_in = self.walk.last, self.walk.inf_to_nan, self.walk.input
        if self.is_computed or last is None:
            return last
        if came_in and self.input_name and (inf_to_nan is None or np.isnan(came_in.array[came_in.mask]).any()):
            return None
        is_meant = self.is_passed_in or not FailingCall(self.replay, last.hop.site).signals_failure
        return inf_to_nan if is_meant and inf_to_nan else last

    def _made(self, failing: ScopedHop) -> Culprit:
        """The culprit, where an operation is to blame: that of `failing`, or the one in whose derivative that is."""
        replay, walk, hop = self.replay, self.walk, failing.hop
        is_constant = not self.is_computed and failing is not walk.inf_to_nan
        overflowed = self.is_computed and _has_overflowed(hop)
        is_forward = replay.is_primal(hop.site)

        # If the failing equation is a part of a derivative, blame the operation that is being differentiated.
        differentiated = None
        if self.is_computed and not is_forward and (not overflowed or _ops.of_primitive(hop.site.name).singular):
            differentiated = differentiated_operation(replay, failing, FailingCall(replay, hop.site).is_known_whole)
        if differentiated and _is_computed_again(differentiated, hop):
            differentiated, is_forward = None, True
        elif self.is_computed and is_forward:
            differentiated = slope_inside_value(replay, failing)
        node = differentiated or failing.node
        in_derivative = differentiated is not None or not is_forward or walk.backward_product is not None
        derivative = which_derivative(replay, failing.scope, node) if in_derivative else None
        is_second = derivative is not None and derivative.order > 1

        # A scalar constant has an index only once the same call has selected it into an array.
        selections = self._selections_in_call(hop) if is_constant and not hop.element else []
        made = MadeByOperation(
            place=_place(replay, failing, node),
            phase=Phase.FORWARD if is_forward else Phase.BACKWARD,
            primitive=node.name,
            cause="",
            element=selections[0].element if selections else hop.element,
            value=hop.value,
            step=operands_of_hop(hop),
            in_slope=differentiated is not None,
            conversion=self._conversion(failing),
            stopped_solver=walk.stopped_solver.operation if walk.stopped_solver else None,
            mask=masking(replay, walk.backward_product, node, _result_is_bad(failing, node), is_second),
            derivative=derivative,
            arrays=whole_operands(failing, node),
        )
        if not is_constant:
            made = with_operands(made, failing, node)
        if walk.input and self.input_name and self.is_passed_in:
            made = dataclasses.replace(made, infinite_input=(self.input_name, first(walk.input.mask)))

        # An adjoint's own solve is to blame only for a value that leaves its range, and not for a slope or a mask.
        is_off_course = (overflowed or is_forward) and not made.in_slope and not made.mask
        in_backward_solve = is_off_course and _ops.is_inside(hop.site, Trait.SOLVES_BACKWARD)

        # Ask the registry for the cause.
        call, operands = FailingCall(replay, node.site), made.operands.values if made.operands else ()
        if not operands and node.name == hop.site.name == "pow":  # its derivative is a power of the same base
            operands = hop.operands
        if unset := unset_memory(failing):
            made, explanation = dataclasses.replace(made, unset_memory=unset[0]), Explanation(unset[1])
        elif is_constant:
            explanation = call.why_constant()
        elif not self.is_computed:
            explanation = call.why_converted(operands)
        elif overflowed and differentiated is None:
            explanation = why_overflowed(hop.site.transposed and not in_backward_solve, in_loop=bool(hop.iterations))
        else:
            explanation = call.why_failed(operands, made.in_slope, in_derivative=not is_forward)
            if walk.inf_to_nan:
                explanation = call.revised_for_product(made, walk.inf_to_nan.hop.site, explanation)

        # Inside a library's function, show what the user passed to it.
        if self.is_computed and (index := bad_index(replay, failing)):
            made = dataclasses.replace(made, bad_index=index)
        elif not unset and (passed := self._arguments(failing, node, call, is_constant)) is not None:
            explanation = call.revised_for(passed, explanation)
            inside_call = InsideCall(passed, cause_is_of_step=not call.is_about_function(explanation.cause))
            made = dataclasses.replace(made, inside_call=inside_call)

        cause = explanation.cause
        dtype = str(failing.scope.graph.avals[failing.slot].dtype) if isinstance(cause, _ops.Overflow) else None
        made = dataclasses.replace(made, cause=cause.text.removesuffix("."), overflowed=dtype)
        reads_carry = is_forward and _reads_carry(failing.scope, failing.node.ins)
        advice = call.advice(cause, made, reads_carry)
        evidence = NonFinite(
            symptom_of(self.run),
            made,
            advice=advice,
            has_remedy=explanation.remedy is not None,
            in_backward_solve=in_backward_solve,
        )
        return Culprit(evidence, node.site, explanation, is_constant=is_constant)

    def _arguments(
        self, failing: ScopedHop, node: Node, call: FailingCall, is_constant: bool
    ) -> list[PassedArgument] | None:
        """What the user passed to the call, or None if the culprit's own operands tell as much."""
        if is_constant:
            if call.copies_constant:
                return None
            return passed_arguments(self.replay, node.site, failing.scope, self._deciding_entries(failing)) or None
        if not call.hides_the_operation:
            return None
        return passed_arguments(self.replay, node.site, failing.scope, failing_operands(failing, node))

    def _selections_in_call(self, hop: Hop) -> list[Hop]:
        """The selects of the same call that the value went through, in the order in which they ran."""
        same_call = [other for other in reversed(self.walk.hops) if other.site.frames == hop.site.frames]
        return [other for other in same_call if _ops.has_trait(other.site.name, Trait.SELECTS)]

    def _deciding_entries(self, failing: ScopedHop) -> list[MarkedEntries]:
        """The entry of the condition by which a function chose to return a constant."""
        scope = failing.scope
        for selection in self._selections_in_call(failing.hop):
            for node in scope.tape.plan.nodes:
                if node.site.path == selection.site.path:
                    shape = scope.graph.avals[node.ins[0]].shape
                    return [MarkedEntries(scope, node.ins[0], only(selection.element if shape else (), shape))]
        return []

    def _conversion(self, failing: ScopedHop) -> InfToNan | None:
        if self.walk.inf_to_nan is None or self.walk.inf_to_nan is failing:
            return None
        hop = self.walk.inf_to_nan.hop
        is_elsewhere = bool(hop.site.frames) and hop.site.line != failing.hop.site.line
        frame = hop.site.frames[0] if is_elsewhere else None
        return InfToNan(hop.site.operation, operands_of_hop(hop), hop.site.transposed, frame)

    def _came_in(self, entries: MarkedEntries, name: str) -> CameFromInput:
        replay, element, array = self.replay, first(entries.mask), entries.array
        # The replay of a `shard_map`'s body has a leading axis for each mesh axis.
        shard = dict(zip(map(str, replay.subject.manual_axes), element))
        if not shard:
            position = entries.scope.graph.inputs.index(entries.slot)
            shard = shard_of(input_sharding(replay, position), array.shape, element)

        uses = [hop for hop in reversed(self.walk.hops) if hop.site.frames]
        computing = [hop for hop in uses if hop.site.name not in MOVES]
        use = next(iter(computing or uses), None)

        return CameFromInput(
            name=name,
            is_parameter=name in replay.subject.leaves,
            element=element,
            value=array[element],
            spread=count_nonfinite(array),
            shard=shard,
            first_use=place_of(use.site, iterations=use.iterations) if use else None,
            mask=masking(replay, self.walk.backward_product, None, value_is_bad=True),
        )

    def _path(self, start: ScopedHop | None) -> list[PathStep]:
        """Each line from the culprit to the output, with the last value that it has there."""
        hops = []
        for hop in self.walk.hops:
            hops.append(hop)
            if start and hop is start.hop:
                break

        def visit(step: PathStep) -> tuple[object, ...]:
            return step.frame.file, step.frame.line, step.phase, step.iterations

        path: list[PathStep] = []
        for hop in reversed(hops):
            if not hop.site.frames:
                continue
            phase = Phase.FORWARD if self.replay.is_primal(hop.site) else Phase.BACKWARD
            step = PathStep(hop.site.frames[0], phase, hop.iterations, hop.element, hop.value)
            if path and visit(path[-1]) == visit(step):
                path.pop()
            path.append(step)
        if len(path) > MAX_PATH:
            return path[: MAX_PATH // 2] + path[-MAX_PATH // 2 :]
        return path


def _place(replay: Replay, failing: ScopedHop, culprit: Node) -> Place:
    """The place of `failing`, under the name of the `culprit`, in whose derivative it may be."""
    hop = failing.hop
    indices, shard = batch_index(replay, failing)
    return place_of(
        hop.site,
        operation=operation_name(hop.site) or culprit.name,
        iterations=hop.iterations,
        lanes=indices,
        shard=shard or shard_chosen_by_xla(replay, failing),
        layer=layer_of(replay, node_at(replay.graph, hop.site), hop.iterations),
    )


def _result_is_bad(failing: ScopedHop, culprit: Node) -> bool:
    """Whether the culprit's own result is known not to be finite, as against only its slope."""
    return failing.scope.tape.finiteness.get(culprit.outs[0], FINITE) != FINITE


def _has_overflowed(hop: Hop) -> bool:
    overflows = _ops.of_primitive(hop.site.name).overflows
    return overflows is not None and overflows(hop.operands, hop.value)


def _is_computed_again(differentiated: Node, hop: Hop) -> bool:
    """Whether a library's backward pass has just recomputed the primal value, as a checkpointed solver does.

    The same primitive is the sign of that, except for a quotient or a power, which appears in its own derivative.
    """
    return differentiated.name == hop.site.name and hop.site.name not in ("div", "integer_pow", "pow")


def _reads_carry(scope: Scope, slots: Sequence[int]) -> bool:
    """Whether some values depend on what earlier iterations of the innermost loop around them have computed."""
    if scope.parent is None or scope.holder is None:
        return False
    sources = {slot: source for slot in scope.graph.upstream(slots) if (source := scope.source(slot))}
    if scope.holder.name not in LOOPS:
        return _reads_carry(scope.parent, [source.slot for source in sources.values()])
    carried = [slot for slot, source in sources.items() if source.carry is not None]
    return scope.step > 0 and any(is_inexact(scope.graph.avals[slot]) for slot in carried)
