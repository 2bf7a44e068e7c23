"""The tests that `checked` makes on a function's outputs, and on the derivatives that JAX takes through it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._calls.call import TracedCall
from .._calls.layout import ResultLayout
from .._calls.subject import Subject
from .._device.detect import are_together, nonfinite_flags
from .._device.tripwire import trip
from .._jax.arrays import is_inexact, is_traced
from .._jax.tracing import is_staging
from .._jaxpr.finiteness import FINITE, INF, Finiteness, worst
from .._jaxpr.flat import present, with_gaps
from .._jaxpr.rewrite.intercept import Hooks
from .discarded.choices import without_passed_nans
from .discarded.fault_filter import GradientFilter, HealthyStepAlarm
from .flags import StepFlags, is_known_clear
from .forward_mode import tangent_name, tangents_subject, without_aux
from .nnx_state import state_limits, watched_state, without_inherited
from .recording import Recording
from .reporter import Reporter
from .selection import Selector
from .tripwires import CallTripwires

Limits = dict[int, Finiteness]  # the outputs to check, by their flat positions, with the worst that each may be
ChooseOutputs = Callable[[ResultLayout, Sequence[Any]], Limits]


def _output_flags(outs: list[Any], may_be_infinite: tuple[bool, ...], check: Any) -> tuple[StepFlags, Any]:
    flags = StepFlags(nonfinite_flags(outs, may_be_infinite), check=check)
    return flags, flags.any_set()


_jitted_output_flags = jax.jit(_output_flags, static_argnums=1, inline=True)


def _like_an_output(inputs: Sequence[Any], outs: Sequence[Any]) -> list[int]:
    """The positions of the inputs that may be an earlier call's outputs, as a train step's parameters are."""
    types = {(out.shape, out.dtype) for out in outs}
    return [i for i, x in enumerate(inputs) if is_inexact(x) and (x.shape, x.dtype) in types]


def _guessed_cotangents(traced: TracedCall, largest: Any, vmaps: int) -> list[Any]:
    """Cotangents for the replay of an eager call, of which only the `largest` entry is known.

    If the first float output is a scalar, it is taken to be a loss, and the others to be its `aux`, which gets none.
    """
    avals: list[Any] = [var.aval for var in traced.jaxpr.outvars]
    floats = [i for i, aval in enumerate(avals) if is_inexact(aval)]
    count = floats[0] + 1 if avals[floats[0]].ndim == vmaps else traced.layout.count
    return [jnp.full(avals[i].shape, largest, avals[i].dtype) if i < count else None for i in floats]


@dataclasses.dataclass
class _OutputPositions:
    """Which of a call's outputs are floating-point, and which must be finite. It is filled in once the call has run."""

    floats: Sequence[int] = ()
    finite: Sequence[int] = ()


class CheckHooks(Hooks):
    """Sets tripwires on one call's outputs, and on its tangents or cotangents if JAX differentiates it.

    As in `Hooks`, `moving` lists the inputs that are differentiated, and `flag` says whether the outputs have failed.
    The functions named `subject` are called after a fault, when the trace has ended, so they must not refer to a
    tracer.
    """

    reports_faults = True

    def __init__(
        self, reporter: Reporter, recording: Recording, choose: ChooseOutputs, allow_inf: Selector | None
    ) -> None:
        self.fault_filter = reporter.fault_filter
        self._tripwires, self._choose, self._allow_inf = CallTripwires(reporter, recording), choose, allow_inf
        self._layout, self._offset = recording.layout, recording.offset
        self._is_staged = recording.out_avals is not None
        self._positions = _OutputPositions()  # shared with the copies of these hooks that `vmap` makes

    def test_outputs(self, inputs: Sequence[Any], outs: list[Any]) -> tuple[StepFlags, Any, Limits]:
        """Test the outputs and the changed NNX variables.

        Returns the flags, whether any is set, and what they are for.
        """
        layout = self._layout
        returned, changes = self._choose(layout, outs), state_limits(layout, self._allow_inf)
        limits = returned | {change.output: limit for change, limit in changes.items()}
        check = outs[-1] if len(outs) > layout.size else None

        def test(arrays: list[Any]) -> tuple[StepFlags, Any]:
            flags_of = _jitted_output_flags if arrays and are_together(arrays) else _output_flags
            return flags_of(arrays, tuple(limit >= INF for limit in limits.values()), check)

        arrays = [outs[i] for i in limits]
        if not changes:
            return *test(arrays), limits
        if not is_staging() and not is_traced(arrays):
            # An eager step whose state is all finite needn't read the old values.
            flags, flag = test(arrays)
            if is_known_clear(flag):
                return flags, flag, limits
        state = [without_inherited(change, outs[change.output], inputs[self._offset :]) for change in changes]
        return *test([*arrays[: len(returned)], *state]), limits

    def _wrt(self, traced: TracedCall, moving: list[int]) -> list[int]:
        """The positions of the differentiated inputs in a new trace, which may have more constants in front."""
        return [traced.closed - self._offset + i for i in moving]

    def outputs(self, inputs: list[Any], outs: list[Any], moving: list[int]) -> tuple[list[Any], Any]:
        flags, flag, limits = self.test_outputs(inputs, outs)
        returned = {i: limit for i, limit in limits.items() if i < self._layout.count}
        self._positions.floats = [i for i, out in enumerate(outs) if is_inexact(out)]
        self._positions.finite = [i for i, limit in returned.items() if limit == FINITE]
        if is_known_clear(flag):
            return outs, flag
        is_loss = list(returned) == [0] and not jnp.shape(outs[0]) and not jnp.iscomplexobj(outs[0])
        failing = [] if is_traced([flag]) else [i for i, is_bad in zip(limits, flags.outputs) if is_bad]

        def subject(traced: TracedCall, loss: list[Any]) -> Subject:
            has_gradient = is_loss and (traced.log is None or traced.log.has_all_rules)
            wrt = self._wrt(traced, moving) if has_gradient else ()
            if loss and worst(loss[0]) > returned[0]:
                return Subject(traced, returned, wrt)
            if self.fault_filter and not moving:
                # `gradguard run` lets missing data pass through, but that must not hide a NaN that the call has made.
                return Subject(traced, without_passed_nans(traced, returned, failing))
            # A jitted function is traced only after its fault, and its variables may have other positions in that
            # trace.
            return Subject(traced, returned | watched_state(traced, self._allow_inf), wrt)

        names = lambda: ([self._layout.name(i) for i in limits], [])
        state = moving or _like_an_output(inputs, [outs[i] for i in limits])
        # The loss is sent too if state is checked beside it. If it has failed, it is what the diagnosis starts from.
        loss = outs[:1] if is_loss and moving and len(limits) > 1 else []
        return self._tripwires.trip(outs, flag, flags, inputs, names, subject, state=state, extra=loss)

    def check_tangents(self, inputs: list[Any], moving: list[int], found: list[Any], flag: Any) -> list[Any]:
        floats, finite = self._positions.floats, self._positions.finite
        outputs = finite if self._is_staged else without_aux(self._layout, finite)
        if not outputs:
            return found
        flags = StepFlags(nonfinite_flags([found[floats.index(i)] for i in outputs]))
        subject = lambda traced, _: tangents_subject(traced, self._wrt(traced, moving), outputs)
        names = lambda: ([tangent_name(self._layout, i) for i in outputs], [])
        is_new = flags.any_set() & ~flag
        return self._tripwires.trip(found, is_new, flags, inputs, names, subject, state=moving, hooks=self)[0]

    def cotangents(self, inputs: list[Any], moving: list[int], given: list[Any], found: list[Any], flag: Any) -> Any:
        flags = StepFlags(gradients=nonfinite_flags(found))
        has_failed = flags.any_set()
        if isinstance(self.fault_filter, GradientFilter):
            found, _ = trip(found, ~has_failed & ~flag, [], HealthyStepAlarm(self.fault_filter))
        # A fault in the value is reported already, and a NaN in the `given` cotangents is not this function's fault.
        is_new = has_failed & ~flag & ~StepFlags(nonfinite_flags(present(given))).any_set()
        gaps = [None if ct is None else True for ct in given]

        def subject(traced: TracedCall, cts: list[Any]) -> Subject:
            if self._is_staged:
                cts = with_gaps(gaps, cts)
            else:
                cts = _guessed_cotangents(traced, jnp.ravel(cts[0])[0], len(self.vmaps))
            limits = self._choose(traced.layout, [var.aval for var in traced.jaxpr.outvars])
            return Subject(traced, limits, self._wrt(traced, moving), cts)

        def names() -> tuple[list[str], list[str]]:
            every = self._tripwires.value_names()
            return [], [every[i] for i in moving]

        return self._tripwires.trip(
            found, is_new, flags, inputs, names, subject, state=moving, extra=present(given), hooks=self
        )[0]
