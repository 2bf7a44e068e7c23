"""Finding the conventions in which a port differs, by giving them to the PyTorch model until the two agree.

The model is run once, and *follows* the port: where a layer's result has no twin in the JAX program and one of its
alternatives has, the run goes on with that. So it finds any number of such differences, each by itself.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from .._compare.fingerprints import Fingerprint, Trace, fingerprint_of
from .._compare.summary import gap
from .._compare.twins import Lookup, Twins
from .._report.evidence.compare import Counterpart
from .._report.evidence.port import Difference
from ._calls import Alternative, Choice, TorchCall, tensors_in, with_choices
from ._jax_lines import JaxLines
from ._kinks import kink_alternatives
from ._layers import LARGEST_EPSILON, layer_alternatives
from ._operations import as_array
from ._orders import OrderSurvey, Proposal
from ._recording import TorchRecording
from ._side import Adjustments, PortAgreement, TorchSide

_EXACT = 1e-12  # a twin at this relative distance leaves nothing to explain
_CLOSER = 30  # if a layer's result has a twin, an alternative has to be so many times closer to one
_MAX_MISSES = 6  # after so many layers in a row without any twin, the models have parted for another reason
_MAX_EPSILONS = 6
_MAX_ORDERS = 48  # trials, each of one forward pass
_MAX_KINKS = 8  # lines


class Found(NamedTuple):
    """Some calls that have the same other conventions, and the port's step that stands for the first of them."""

    differences: tuple[Difference, ...]
    where: Counterpart
    calls: list[int]
    step: int | None


def find_conventions(agreement: PortAgreement) -> tuple[PortAgreement, list[Found]]:
    """The conventions that differ, and the agreement once the PyTorch model has JAX's."""
    lines = JaxLines(agreement.candidate.trace, agreement.tolerance)
    follower = _Follower(agreement.adjustments, lines)
    outputs_agree = follower.follow(agreement)
    found, adjustments = follower.found(), follower.adjustments
    if not outputs_agree:
        if ordered := _with_other_order(agreement, adjustments, lines):
            found, adjustments = [*found, *ordered[0]], ordered[1]
        else:
            followers = [follower]
            if follower.has_changed_a_shape:  # that may have been wrong, and then hides what comes after it
                followers.append(_Follower(agreement.adjustments, lines, keeps_shapes=True))
                followers[-1].follow(agreement)
            options = [_those_that_help(agreement, each) for each in followers if each.found()]
            _, found, adjustments = min(options, key=lambda each: each[0], default=(0, [], agreement.adjustments))
    if found:
        agreement = agreement.port.compare(adjustments)
    if agreement.differing and not agreement.differing_outputs and (kinks := _with_other_slopes(agreement, lines)):
        found, agreement = [*found, *kinks[0]], agreement.port.compare(kinks[1])
    return agreement, found


def agree_with_conventions(agreement: PortAgreement, adjustments: Adjustments) -> bool:
    """Whether the outputs agree under some adjustments, if the model's layers follow the port too."""
    return _Follower(adjustments, JaxLines(agreement.candidate.trace, agreement.tolerance)).follow(agreement)


class _Follower:
    """A handler that gives each layer the conventions with which its result has a twin in the JAX program."""

    def __init__(self, adjustments: Adjustments, lines: JaxLines, keeps_shapes: bool = False) -> None:
        self._given, self._lines, self._keeps_shapes = adjustments, lines, keeps_shapes
        self.has_changed_a_shape = False
        small = {x for x in lines.trace.constants.values() if 0 < x <= LARGEST_EPSILON}
        is_round = lambda x: float(f"{x:.1g}") == x
        epsilons = sorted(small, key=lambda x: (not is_round(x), x))[:_MAX_EPSILONS]
        self._family = functools.partial(layer_alternatives, epsilons)
        self._choices: dict[int, Choice] = {}
        self._found: dict[tuple[Counterpart, tuple[Difference, ...]], Found] = {}
        self._latest: dict[Counterpart, tuple[Difference, ...]] = {}
        self._misses = 0

    @property
    def adjustments(self) -> Adjustments:
        return self._given.with_choices(self._choices)

    def found(self) -> list[Found]:
        return list(self._found.values())

    def follow(self, agreement: PortAgreement) -> bool:
        """Run the model. Returns whether its outputs then agree with the port's."""
        try:
            return agreement.outputs_agree_with(self._given, self._handle)
        except (RuntimeError, ValueError, IndexError):  # a result of another shape doesn't fit what comes later
            self._choices, self._found = {}, {}
            return False

    def _handle(self, call: TorchCall) -> Any:
        alternatives = [] if call.number in self._given.choices or self._misses > _MAX_MISSES else self._family(call)
        result = with_choices(self._given.choices)(call)
        if not alternatives:
            return result
        look_up = lambda value: self._lines.look_up(as_array(tensors_in(value)[0]), call.name)
        own = look_up(result)
        if own.share == 1 and own.distance < _EXACT:
            self._misses = 0
            return result

        alternatives.sort(key=lambda each: each.differences != self._latest.get(call.where))
        best = _closest(alternatives, look_up)
        self._misses = 0 if best or own.share == 1 else self._misses + 1
        if not best or (own.share == 1 and own.distance < _CLOSER * best[2].distance):
            return result
        alternative, other_result, twin = best
        if tensors_in(other_result)[0].shape != tensors_in(result)[0].shape:
            if self._keeps_shapes:
                return result
            self.has_changed_a_shape = True
        self._choices[call.number] = Choice(self._family, alternative.differences)
        self._latest[call.where] = alternative.differences
        if (key := (call.where, alternative.differences)) not in self._found:
            before, after = (_trace_of(compute, self._lines.trace.rate) for compute in (call.run, alternative.compute))
            step = self._lines.first_step_like(after, before, alternative.differences[0], twin.slot)
            self._found[key] = Found(alternative.differences, call.where, [], step)
        self._found[key].calls.append(call.number)
        return other_result


def _closest(
    alternatives: Sequence[Alternative], look_up: Callable[[Any], Lookup]
) -> tuple[Alternative, Any, Lookup] | None:
    """The first alternative with a twin, unless a later one is much closer to one. Also its result and its twin."""
    best = None
    for alternative in alternatives:
        try:
            result = alternative.compute()
        except RuntimeError:  # it doesn't fit these shapes
            continue
        twin = look_up(result)
        if twin.share == 1 and (not best or _CLOSER * twin.distance < best[2].distance):
            best = alternative, result, twin
            if twin.distance < _EXACT:
                break
    return best


def _trace_of(compute: Callable[[], Any], rate: float) -> Trace:
    recording = TorchRecording(rate)
    with recording.observer:
        compute()
    return recording.trace


def _those_that_help(agreement: PortAgreement, follower: _Follower) -> tuple[int, list[Found], Adjustments]:
    """If the outputs differ even so: how many of the port's steps stay open, and the conventions that clear some.

    A convolution whose result PyTorch crops has a twin without its padding, and yet nothing is wrong with it.
    """
    trace = agreement.candidate.trace
    outputs = [trace.results[i] for i in agreement.differing_outputs]

    def open_steps(trial: Adjustments) -> int:
        side = agreement.side if not trial.choices else TorchSide(agreement.port, trial)
        return len(Twins(trace, side.trace, agreement.tolerance, [], outputs).open_steps)

    by_line, adjustments = defaultdict(list), follower.adjustments
    for each in follower.found():
        by_line[each.where.frames[:1], each.differences].append(each)
    kept, fewest = [], open_steps(adjustments)
    for group in by_line.values():
        without = adjustments.without_calls(number for each in group for number in each.calls)
        if (count := open_steps(without)) > fewest:
            kept += group
        else:
            adjustments, fewest = without, count
    return fewest, kept, adjustments


def _with_other_order(
    agreement: PortAgreement, adjustments: Adjustments, lines: JaxLines
) -> tuple[list[Found], Adjustments] | None:
    """One convention that only moves entries, and the layers after it, if the outputs agree with those."""
    survey = OrderSurvey(with_choices(adjustments.choices))
    agreement.outputs_agree_with(adjustments, survey.handle)
    for proposal in survey.proposals()[:_MAX_ORDERS]:
        follower = _Follower(adjustments.with_choices(proposal.choices), lines)
        if not follower.follow(agreement):
            continue
        before, after = (TorchSide(agreement.port, each).trace for each in (adjustments, follower.adjustments))
        step = lines.first_step_like(after, before, proposal.differences[0])
        found = Found(proposal.differences, proposal.where, list(proposal.choices), step)
        return [found, *follower.found()], follower.adjustments
    return None


def _with_other_slopes(agreement: PortAgreement, lines: JaxLines) -> tuple[list[Found], Adjustments] | None:
    """Slopes at kinks with which all gradients agree. Each line gets the one that brings them closest."""
    options: dict[Any, dict[tuple[Difference, ...], Proposal]] = {}
    results: dict[Any, Fingerprint] = {}
    adjustments, handler = agreement.adjustments, with_choices(agreement.adjustments.choices)

    def survey(call: TorchCall) -> Any:
        alternatives, result = kink_alternatives(call), handler(call)
        for alternative in alternatives:
            line = call.where.frames, call.name
            proposal = options.setdefault(line, {}).setdefault(alternative.differences, Proposal(call.where, {}))
            proposal.choices[call.number] = Choice(kink_alternatives, alternative.differences)
            if line not in results:
                results[line] = fingerprint_of(as_array(tensors_in(result)[0]), lines.trace.rate)
        return result

    def excess(trial: Adjustments) -> float:
        """The sum of the gaps that are larger than allowed."""
        side, own = TorchSide(agreement.port, trial), agreement.candidate
        theirs = dict(zip(side.keys, side.exact))
        gaps = {i: gap(own.exact[i], theirs[own.keys[i]], True) for i in agreement.theirs if own.keys[i] in theirs}
        return sum(min(each, 2.0) for i, each in gaps.items() if each > agreement.allowed[i])

    agreement.outputs_agree_with(adjustments, survey)
    least, chosen = sum(min(agreement.gaps[i], 2.0) for i in agreement.differing), {}
    for line, proposal in _twice_over(options):
        if (
            least
            and proposal is not chosen.get(line)
            and (left := excess(adjustments.with_choices(proposal.choices))) < least * (1 - 1e-6)
        ):
            least, chosen[line], adjustments = left, proposal, adjustments.with_choices(proposal.choices)
    if least:
        return None
    found = [
        Found(each.differences, each.where, list(each.choices), lines.kink_with(results[line], each.differences[0]))
        for line, each in chosen.items()
    ]
    return found, adjustments


def _twice_over(options: dict[Any, dict[tuple[Difference, ...], Proposal]]) -> Iterator[tuple[Any, Proposal]]:
    """The proposals of the first lines. One line's effect may show only once another is right, as behind a NaN."""
    lines = list(options)[:_MAX_KINKS]
    for line in lines * min(len(lines), 2):
        yield from ((line, proposal) for proposal in options[line].values())
