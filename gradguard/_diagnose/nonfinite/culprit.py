"""From the trail of a walk to evidence: which operation is to blame, and why.

The end of the trail is usually the culprit, with two exceptions:

    jnp.where(mask, scores, -jnp.inf) * 0    # the infinity is meant, so the blame is on the `*` that makes it NaN
    jax.grad(jnp.sqrt)(0.0)                  # the trail ends at a division, and the blame is on the root's slope
"""

import contextlib
import dataclasses
from typing import NamedTuple

import numpy as np

from ... import _ops
from ..._jaxpr.graph import Node
from ..._jaxpr.sites import ELEMENTWISE, MOVES, Site
from ..._ops import Trait
from ..._replay.run import Run
from ..._replay.tape import Tape
from ..._report import Frame
from ..._report.evidence import CameIn, Conversion, Made, NonFinite, Operands, PathStep, ReturnedConstant
from ..._report.evidence.nonfinite import Argument, InsideCall
from ..._report.kinds import Phase
from ..places import place_of
from . import surroundings
from .arguments import arguments
from .causes import Explanation, FailingCall, why_overflowed
from .feeding import Marks, all_of, operands_feeding
from .indices import bad_index
from .masks import first, only, spread_of
from .reproduce import NotReproduced, symptom_of
from .slopes import differentiated_operation, slope_inside_value
from .walk import Exit, Hop, Stop, Trail, operands_at, trace_back

MAX_PATH = 200  # lines; of a longer path, nobody reads more than the two ends
MAX_KEPT = 4_000_000  # entries of the culprit's operands that a finding holds on to, which is 16 MB in float32


class Culprit(NamedTuple):
    """The evidence, and what a fix needs if an operation is to blame: its site, and what its entry says."""

    evidence: NonFinite
    site: Site | None = None
    explanation: Explanation | None = None
    root_site: Site | None = None
    is_constant: bool = False

    @property
    def expression(self) -> Frame | None:
        """The expression that the report points at."""
        origin, place = self.evidence.origin, None
        if isinstance(origin, Made):
            place = origin.place
        elif isinstance(origin, CameIn):
            place = origin.first_use
        return place.frames[0] if place and place.frames else None

    def updated(self, **changes: object) -> "Culprit":
        """The same, with some fields of its evidence changed."""
        return self._replace(evidence=dataclasses.replace(self.evidence, **changes))


def locate(run: Run) -> Culprit:
    """Find what spoiled a run's outputs. A value comes before a gradient."""
    bad = run.bad_values or run.bad
    for tape in run.tapes(bad):
        allowed = {tape.graph.outputs[i]: run.allowed[i] for i in bad}
        too_bad = {slot: limit for slot, limit in allowed.items() if tape.finiteness[slot] > limit}
        with contextlib.suppress(NotReproduced):
            trail, way_in = trace_back(tape, too_bad)
            return _Blame(run, tape, trail, way_in).culprit()
    raise NotReproduced


class _Blame:
    """Reads one trail. `way_in` is the input of the program at which it ends, if it does."""

    def __init__(self, run: Run, tape: Tape, trail: Trail, way_in: Exit | None) -> None:
        self.run, self.replay, self.tape, self.trail, self.way_in = run, run.replay, tape, trail, way_in
        self.input_name = self.replay.input_name(way_in.position) if way_in else None
        self.is_passed_in = way_in is not None and self.replay.is_passed_in(way_in.position)
        self.is_computed = way_in is None and not trail.ends_at_constant

    def culprit(self) -> Culprit:
        stop = self._guilty_stop()
        if stop:
            culprit = self._made(stop)
        elif self.way_in and self.input_name:
            culprit = Culprit(NonFinite(symptom_of(self.run), self._came_in(self.way_in, self.input_name)))
        else:
            culprit = Culprit(NonFinite(symptom_of(self.run), ReturnedConstant()))

        subject, was_given = self.replay.subject, False
        if not self.is_computed and not self.trail.converter:
            was_given = stop is None or FailingCall(self.replay, stop.hop.site).copies_constant
        is_state = self.input_name is not None and (self.input_name in subject.leaves or not subject.wrt)
        return culprit.updated(path=self._path(stop), was_given=was_given, may_be_inherited=is_state)

    def _guilty_stop(self) -> Stop | None:
        """The operation to blame, or None if that is an input or a bare constant."""
        last, converter = self.trail.last, self.trail.converter
        if self.is_computed or last is None:
            return last
        if self.way_in and self.input_name:
            came_in = self.tape.array(self.tape.graph.inputs[self.way_in.position])[self.way_in.mask]
            if converter is None or np.isnan(came_in).any():
                return None
        is_meant = self.is_passed_in or not FailingCall(self.replay, last.hop.site).signals_failure
        return converter if is_meant and converter else last

    def _made(self, stop: Stop) -> Culprit:
        replay, hop = self.replay, stop.hop
        is_constant = not self.is_computed and stop is not self.trail.converter
        overflowed = self.is_computed and _has_overflowed(hop)
        is_forward = replay.is_primal(hop.site)

        differentiated = None
        if self.is_computed and not is_forward and (not overflowed or _ops.of_primitive(hop.site.name).singular):
            differentiated = differentiated_operation(replay, stop, FailingCall(replay, hop.site).is_known_whole)
        if differentiated and _is_computed_again(differentiated, hop):
            differentiated, is_forward = None, True
        elif self.is_computed and is_forward:
            differentiated = slope_inside_value(replay, stop)
        node = differentiated or stop.node

        made = Made(
            place=surroundings.full_place(replay, stop, node),
            phase=Phase.FORWARD if is_forward else Phase.BACKWARD,
            primitive=node.name,
            cause="",
            element=self._element_of_constant(hop) if is_constant else hop.element,
            value=hop.value,
            step=_operands(hop),
            in_slope=differentiated is not None,
            conversion=self._conversion(stop),
            stopped_solver=self.trail.stopped_solver.operation if self.trail.stopped_solver else None,
            masked_by=self._masking_where(stop._replace(node=node), is_forward),
            arrays=_whole_operands(stop, node),
        )
        if not is_constant:
            made = _with_operands(made, stop, node)
        if self.way_in and self.input_name and self.is_passed_in:
            made = dataclasses.replace(made, infinite_input=(self.input_name, first(self.way_in.mask)))

        call, operands = FailingCall(replay, node.site), made.operands.values if made.operands else ()
        if not operands and node.name == hop.site.name == "pow":  # its derivative is a power of the same base
            operands = hop.operands
        if is_constant:
            explanation = call.why_constant()
        elif not self.is_computed:
            explanation = call.why_converted(operands)
        elif overflowed and differentiated is None:
            explanation = why_overflowed(hop.site, in_loop=bool(hop.iterations))
        else:
            explanation = call.why_failed(operands, made.in_slope, in_derivative=not is_forward)

        if self.is_computed and (index := bad_index(replay, stop)):
            made = dataclasses.replace(made, bad_index=index)
        elif (passed := self._arguments(stop, node, call, is_constant)) is not None:
            explanation = call.in_view_of(explanation, passed)
            inside_call = InsideCall(passed, cause_is_of_step=not call.is_of_a_function(explanation.cause))
            made = dataclasses.replace(made, inside_call=inside_call)

        cause = explanation.cause
        dtype = str(stop.tape.graph.avals[stop.slot].dtype) if isinstance(cause, _ops.Overflow) else None
        made = dataclasses.replace(made, cause=cause.text.removesuffix("."), overflowed=dtype)
        advice = call.advice(cause, made.masked_by is not None, is_forward and surroundings.reads_loop_state(stop))
        evidence = NonFinite(symptom_of(self.run), made, advice=advice, has_remedy=explanation.remedy is not None)
        return Culprit(evidence, node.site, explanation, is_constant=is_constant)

    def _arguments(self, stop: Stop, node: Node, call: FailingCall, is_constant: bool) -> list[Argument] | None:
        """What the user passed to the call, or None if the guilty operation's own operands tell as much."""
        if is_constant:
            if call.copies_constant:
                return None
            return arguments(self.replay, node.site, stop.tape, stop.enclosures, self._deciding_entries(stop)) or None
        if not call.hides_the_operation:
            return None
        return arguments(self.replay, node.site, stop.tape, stop.enclosures, _failing_operands(stop, node))

    def _deciding_entries(self, stop: Stop) -> Marks:
        """The entries of the test by which a function chose to return a constant."""
        for later in reversed(self.trail.hops):
            if later.site.frames == stop.hop.site.frames and _ops.has_trait(later.site.name, Trait.SELECTS):
                for node in stop.tape.plan.nodes:
                    if node.site.path == later.site.path:
                        shape = stop.tape.graph.avals[node.ins[0]].shape
                        return {node.ins[0]: only(later.element if shape else (), shape)}
        return {}

    def _element_of_constant(self, hop: Hop) -> tuple[int, ...]:
        """A scalar constant has entries only once the same call has selected it into an array."""
        if not hop.element:
            for later in reversed(self.trail.hops):
                if later.site.frames == hop.site.frames and _ops.has_trait(later.site.name, Trait.SELECTS):
                    return later.element
        return hop.element

    def _conversion(self, stop: Stop) -> Conversion | None:
        if self.trail.converter is None or self.trail.converter is stop:
            return None
        hop = self.trail.converter.hop
        is_elsewhere = bool(hop.site.frames) and hop.site.line != stop.hop.site.line
        frame = hop.site.frames[0] if is_elsewhere else None
        return Conversion(hop.site.operation, _operands(hop), hop.site.transposed, frame)

    @property
    def _loss_is_bad(self) -> bool:
        return self.run.loss is not None and not np.isfinite(self.run.loss)

    def _masking_where(self, stop: Stop, is_forward: bool) -> Frame | None:
        """The `where` of the well-known trap: it hides a value, and its zero cotangent then meets that one's slope."""
        backward = [hop for hop in reversed(self.trail.hops) if hop.site.transposed]
        if self._loss_is_bad or not backward:
            return None
        if not is_forward:
            product = next(
                (hop for hop in backward if _ops.has_trait(hop.site.name, Trait.SCALES) and hop.operands), None
            )
            if product is None or not any(operand == 0 for operand in product.operands):
                return None
        return surroundings.masking_where(self.replay, stop, is_forward)

    def _came_in(self, way_in: Exit, name: str) -> CameIn:
        replay, element = self.replay, first(way_in.mask)
        array = self.tape.array(self.tape.graph.inputs[way_in.position])
        shard = dict(zip(map(str, replay.subject.manual_axes), element))
        if not shard:
            shard = surroundings.shard_of(surroundings.input_sharding(replay, way_in.position), array.shape, element)

        uses = [hop for hop in reversed(self.trail.hops) if hop.site.frames]
        computing = [hop for hop in uses if hop.site.name not in MOVES]
        use = next(iter(computing or uses), None)

        masked_by, last = None, self.trail.last
        if last and self.run.loss is not None and not self._loss_is_bad:
            masked_by = surroundings.masking_where(replay, last, not last.hop.site.transposed)
        return CameIn(
            name=name,
            is_parameter=name in replay.subject.leaves,
            element=element,
            value=array[element],
            spread=spread_of(array),
            shard=shard,
            first_use=place_of(use.site, iterations=use.iterations) if use else None,
            masked_by=masked_by,
        )

    def _path(self, start: Stop | None) -> list[PathStep]:
        """Each line from the culprit to the output, with the last value that it has there."""
        hops = []
        for hop in self.trail.hops:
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


def _has_overflowed(hop: Hop) -> bool:
    overflows = _ops.of_primitive(hop.site.name).overflows
    return overflows is not None and overflows(hop.operands, hop.value)


def _is_computed_again(differentiated: Node, hop: Hop) -> bool:
    """Whether a library's backward pass has just repeated the value, as a checkpointed solver does.

    A quotient or a power also appears in its own derivative, and so proves nothing.
    """
    return differentiated.name == hop.site.name and hop.site.name not in ("div", "integer_pow", "pow")


def _operands(hop: Hop) -> Operands:
    symbol = _ops.of_primitive(hop.site.name).symbol if len(hop.operands) == 2 else None
    return Operands(hop.operands, symbol)


def _is_on_tape(node: Node, tape: Tape) -> bool:
    """Whether a tape has an operation's operands. It holds one loop body, and only what the bad outputs need."""
    is_in_graph = any(node is maker for maker in tape.graph.producers.get(node.outs[0], ()))
    return is_in_graph and all(slot in tape.finiteness for slot in node.ins)


def _with_operands(made: Made, stop: Stop, node: Node) -> Made:
    """Add what the guilty operation got. That isn't known if it ran in another loop than its derivative."""
    tape, avals = stop.tape, stop.tape.graph.avals
    if not _is_on_tape(node, tape):
        return made
    if node.name in ELEMENTWISE and avals[node.outs[0]].shape == avals[stop.slot].shape:
        at_element = stop.hop._replace(site=node.site, operands=operands_at(node, tape, stop.hop.element))
        return dataclasses.replace(made, operands=_operands(at_element), spread=spread_of(tape.array(stop.slot)))

    floats = [slot for slot in node.ins if avals[slot].size and np.issubdtype(tape.array(slot).dtype, np.inexact)]
    largest = [np.max(np.abs(tape.array(slot))) for slot in floats]
    # Size explains an overflow, and says nothing of an operation that has a domain, such as a decomposition.
    tell_largest = bool(largest) and not _ops.of_primitive(node.name).domain
    return dataclasses.replace(made, largest_operands=largest, tell_largest=tell_largest)


def _failing_operands(stop: Stop, node: Node) -> Marks:
    """The entries that the guilty operation read or, if it isn't on the tape, those that its derivative did."""
    tape, avals = stop.tape, stop.tape.graph.avals
    failing = only(stop.hop.element, avals[stop.slot].shape)
    if node is stop.node or not _is_on_tape(node, tape):
        return operands_feeding(stop.node, tape, stop.slot, failing)
    if node.name in ELEMENTWISE and avals[node.outs[0]].shape == failing.shape:
        return operands_feeding(node, tape, node.outs[0], failing)
    return all_of(tape, node.ins)


def _whole_operands(stop: Stop, node: Node) -> list[np.ndarray]:
    tape = stop.tape
    slots = node.ins if _is_on_tape(node, tape) else stop.node.ins
    if sum(tape.graph.avals[slot].size for slot in slots) > MAX_KEPT:
        return []
    return [np.array(tape.array(slot)) for slot in slots]
