"""Checks a watched run's steps, and reports, raises or rewinds when one has failed or the loss has spiked.

A step is checked a few calls after it was dispatched. Waiting for it at once would leave the device idle.
"""

import contextlib
import dataclasses
import threading
from collections import Counter, deque
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, NoReturn

import jax
import numpy as np

from .._delivery import output, waiting
from .._delivery.channel import OnFault
from .._jax.meshes import current_mesh
from .._jax.patches.array_reads import count_reads
from .._jax.tracing import is_untransformed
from .._jaxpr.rewrite.side_effects import NotReplayable
from .._report import GradientError, Report
from .._report.evidence.origin import GuiltyBatch, Recovery, RunFault, UnknownOrigin
from .._report.messages import describe, evidence_of
from .._report.phrases import listed
from .history import flat
from .history.flat import UserStep
from .history.recorder import LAG, RunRecorder
from .history.spikes import LossRise, SpikeDetector
from .history.step_history import StepRecord, fetch_summaries
from .history.stored import StoredLeaf
from .history.summaries import are_alike
from .history.trend import SAMPLE_EVERY, LossTrend, SlowRise
from .origin.batch import find_state_copies
from .origin.history_replay import HistoryReplay
from .origin.rewinding import obstacle
from .origin.step_runner import StepRunner
from .state_checks import StateChecks

if TYPE_CHECKING:  # it imports the diagnosis, which a healthy run shouldn't have to load
    from .origin.investigation import Investigation

# Optional replays, such as those that find a rise of the loss to be harmless, have a budget: this many steps, plus this
# share of the steps that the run has taken.
ALLOWED_STEPS, ALLOWED_SHARE = 1000, 0.02
# Steps are checked in groups, since each wait for the device slows a small step. This many of the latest are left
# unchecked, so that the device always has work queued.
LEFT_RUNNING = LAG // 2


class WatchOptions(NamedTuple):
    """The arguments of `gg.watch`. `tries` is the number of recoveries that `recover=` allows, or 0."""

    on_fault: OnFault
    history: int
    spikes: bool
    tries: int
    loss: Callable[[Any], Any] | None
    first_step: int = 0

    @property
    def must_stop(self) -> bool:
        """Whether a NaN that the run can't recover from is raised."""
        return self.on_fault == "raise" or self.tries > 0


def _identity(report: Report) -> Hashable:
    """A key that is equal for two reports of the same problem, such as a leaf that drifts past 0 again."""
    finding = report.findings[0]
    origin = finding.details["origin"]
    is_about_a_leaf = origin["kind"] in ("drift", "conjugate")
    return finding.identity, origin["kind"], origin["leaves"][0] if is_about_a_leaf else origin["step"]


class RunWatcher:
    """Takes the steps of one watched function, and checks them.

    With several processes, all check the same step during the same call. So they replay together, and raise together.
    """

    def __init__(self, fun: Callable[..., Any], is_jitted: bool, options: WatchOptions) -> None:
        self._step, self._options = UserStep(fun, options.loss, is_jitted), options
        self._recorder = RunRecorder(self._step, options.history, options.first_step)
        self._unchecked: deque[StepRecord] = deque()
        self._forget_losses()
        self._runner = StepRunner(self._step)
        self._mesh: Any = None
        self._callers_state: list[Any] = []
        self._is_ending = False  # whether no further call will come, to which a rewound state could be passed
        self._rewound: RunFault | None = None  # the fault of a rewind whose state the caller hasn't got yet
        self._rise: LossRise | SlowRise | None = None  # a rise of the loss that is yet to be investigated
        self._last_sizes = np.zeros(0)  # the largest magnitude in each leaf, after the last healthy step
        self._reads = 0  # how often this thread had read an array's value by the end of the last step
        self._warn_once = output.WarnOnce()
        self._last_failure: Report | None = None
        self._last_spike: Hashable = None
        self._state_checks = StateChecks(options.first_step)
        self._is_failing = False  # whether the last step that was checked had failed
        self._recoveries: deque[int] = deque(maxlen=options.tries)  # the failing steps of the latest recoveries
        # The steps that optional replays have taken. Slow rises have a budget of their own, so that looking into them
        # leaves enough for spikes.
        self._spare_steps = Counter[Literal["slow", "other"]]()
        self.thread, self.is_abandoned = threading.current_thread(), False

    def step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not is_untransformed():
            raise TypeError(
                "A watched step is called from Python, once for each step. Put gg.watch around jit, scan and vmap, "
                "and not inside them."
            )
        # Earlier steps are checked first. If that raises, the caller's state has not been donated yet.
        recorder, has_read = self._recorder, self._count_reads() > self._reads
        call = recorder.take_apart(args, kwargs)
        if begins_run := recorder.begins_run(call):
            self.catch_up(is_ending=True)
            self._forget_losses()
            self._last_failure = None
            self.thread, self._mesh = threading.current_thread(), current_mesh()
            waiting.add_watcher(self)
        elif len(self._unchecked) > min(LAG - 1, kept := recorder.history.kept_after_next) or self._rewound:
            with self._given(call.state):
                self._check_steps(leaving=int(min(LEFT_RUNNING, kept)))
        result, record = recorder.step(call, begins_run)
        self._unchecked.append(record)
        if begins_run:
            self._state_checks = StateChecks(record.number)
        self._rewound, self._reads, record.follows_a_read = None, self._count_reads(), has_read
        if self._options.spikes and not record.outputs.losses:
            self._warn_once(
                "no loss",
                "gg.watch can't tell which of this step's results is the loss, so it won't see a spike. Say which, as "
                "in loss=lambda result: result[1]['mse'], or pass spikes=False.",
            )
        return result

    def _forget_losses(self) -> None:
        self._spikes, self._trend = SpikeDetector(self._options.history, self._options.first_step), LossTrend()

    def _forget_level(self) -> None:
        """After a fault, the loss has a new level. Unlike `_forget_losses`, this keeps the highest one of the run."""
        self._spikes.forget()
        self._trend = LossTrend()

    def _count_reads(self) -> int:
        return count_reads() if self._options.tries else 0

    def settle(self, state: tuple[Any, ...]) -> tuple[Any, ...]:
        """Check all steps so far. Returns the caller's `state`, or the rewound one if the run has recovered."""
        recorder, given = self._recorder, flat.flatten(state)
        if (inputs := recorder.inputs) is None:
            return state
        if len(given.leaves) != len(inputs.carried):
            raise TypeError(
                f"settle takes what the step carries, which is {listed(inputs.carried_names, 10) or 'nothing'}, with "
                f"{len(inputs.carried)} leaves in all. It got {len(given.leaves)}."
            )
        is_state = set(inputs.state)
        positions = [k for k, i in enumerate(inputs.carried) if i in is_state]
        with self._given([given.leaves[k] for k in positions]):
            self.catch_up()
        given = recorder.with_replacement(given, positions)
        recorder.hand_over()
        self._rewound = None
        return given.tree

    @contextlib.contextmanager
    def _given(self, state: list[Any]) -> Iterator[None]:
        """Note the state that the caller is passing now. If they have changed it, a rewind would lose their change."""
        if self._rewound and self._recorder.has_new_arrays(state):
            self._take_back_recovery(Recovery.STATE_REPLACED)
        self._callers_state = state
        try:
            yield
        finally:
            self._callers_state = []

    def catch_up(self, is_ending: bool = False) -> None:
        """Check all steps so far. `gg.wait()` calls this too.

        Args:
            is_ending: The program is exiting, or has begun another run.
        """
        self._is_ending = is_ending or self.is_abandoned
        try:
            if self._rewound and self._is_ending:
                self._take_back_recovery(Recovery.RUN_ENDED)
            self._check_steps(leaving=0)
            while rise := self._spikes.unfinished():
                self._rise = rise
                self._check_steps(leaving=0)
        finally:
            self._is_ending = False

    def end_without_replays(self) -> None:
        """`catch_up` at exit, for one of several processes. A replay would wait for others that may have ended."""
        if self._rewound:
            self._take_back_recovery(Recovery.RUN_ENDED)
        allowed = self._recorder.allowed
        failed = next((record for record in self._unchecked if record.summary.bad(allowed)), None)
        if failed is not None:
            from .origin.investigation import unexplained

            report = unexplained(failed, allowed)
            if self._options.must_stop:
                self._stop(report)
            self._deliver(report)

    def _take_back_recovery(self, reason: Recovery) -> None:
        """Raise the fault after all. `gg.wait()` has rewound the run, but the caller can't be given the new state."""
        assert self._rewound is not None
        self._stop(Report([describe(dataclasses.replace(self._rewound, recovery=reason))]))

    def _stop(self, report: Report) -> NoReturn:
        """End the run, and raise the report."""
        self._unchecked.clear()
        self._recorder.end_run()
        self._forget_losses()
        self._rewound, self._rise = None, None
        if callable(self._options.on_fault):
            self._options.on_fault(report)
        raise GradientError(report)

    @property
    def is_done(self) -> bool:
        """Whether nobody can call the step any more, and its last steps are known to be healthy."""
        if not self.is_abandoned or self._rewound or not all(record.is_ready for record in self._unchecked):
            return False
        if any(record.replicas and record.replicas.may_differ for record in self._unchecked):
            return False
        return not any(record.summary.bad(self._recorder.allowed) for record in self._unchecked)

    def abandon(self) -> None:
        """Called when the `WatchedStep` is collected. The history is kept only if a fault may be left to report."""
        self.is_abandoned = True
        waiting.drop_finished_watchers()

    def _check_steps(self, leaving: int) -> None:
        """Check the unchecked steps in order, except for the latest `leaving`."""
        if len(self._unchecked) > leaving:
            fetch_summaries(list(self._unchecked)[: len(self._unchecked) - leaving])
        while self._rise or len(self._unchecked) > leaving:
            if self._rise:
                self._on_rise(self._rise)
                continue
            # A step is removed only once it has been dealt with, so that Ctrl-C doesn't lose its fault.
            record = self._unchecked[0]
            summary = record.summary
            if summary.bad(self._recorder.allowed):
                self._on_failure(record)
                continue
            self._unchecked.popleft()
            self._is_failing = False
            # A whole new state whose leaves have about the old sizes is the old one, clipped or copied. Any other is
            # a checkpoint, and earlier losses say nothing about it.
            if record.is_restart and not are_alike(self._last_sizes, summary.sizes):
                self._forget_losses()
                self._last_failure = None
            self._last_sizes = summary.sizes
            loss = summary.loss
            if self._options.spikes and loss is not None:
                self._rise = self._spikes.add(record.number, loss)
                if self._recorder.has_complex_state:  # without a conjugate, Adam's loss climbs too slowly to jump
                    self._rise = self._rise or self._spikes.climb()
                if record.number % SAMPLE_EVERY == 0 and not (self._rise or self._spikes.began_at_zero):
                    self._rise = self._trend.add(record.number, self._spikes.baseline, summary.sizes)
            if record.replicas or record.number == self._state_checks.first_step:
                for found in self._state_checks.faults(record, self._replaying):
                    self._deliver(Report([describe(found)]))

    def _can_spare_replays(self, step: int, budget: Literal["slow", "other"]) -> bool:
        return self._spare_steps[budget] <= ALLOWED_STEPS + ALLOWED_SHARE * (step - self._options.first_step)

    @contextlib.contextmanager
    def _replaying(self, failing: StepRecord | None = None) -> Iterator[HistoryReplay]:
        """A replay of the history, under the run's mesh and without the JAX settings that would make it raise."""
        with jax.set_mesh(self._mesh), jax.transfer_guard("allow"), jax.debug_nans(False), jax.debug_infs(False):
            past = self._recorder.past(failing)
            find_state_copies(past.records)
            yield HistoryReplay(self._runner, past)

    def _on_failure(self, record: StepRecord) -> None:
        from .origin.investigation import FailureInvestigation

        must_stop = self._options.must_stop
        if not must_stop:
            self._forget_level()
        # Without `must_stop` a run may go on failing for ever, so not each of its failures is investigated.
        can_replay = not self._is_failing and self._can_spare_replays(record.number, "other")
        if self._last_failure and not must_stop and not can_replay:
            self._last_failure.count += 1
            self._is_failing = True
            self._let_go(record)
            return

        output.log_line(f"gradguard: step {record.number} of a watched run is not finite. Looking for its origin.")
        with self._replaying(record) as replay:
            report, has_recovered = self._report_and_recover(FailureInvestigation(replay, record.number))
        if has_recovered:
            self._deliver(report)
            return
        if must_stop:
            self._stop(report)
        self._spare_steps["other"] += replay.steps
        self._is_failing = True
        self._let_go(record)
        if self._last_failure and _identity(self._last_failure) == _identity(report):
            self._last_failure.count += 1
        else:
            self._last_failure = report
            self._deliver(report)

    def _on_rise(self, rise: LossRise | SlowRise) -> None:
        from .origin.investigation import RiseInvestigation, SlowRiseInvestigation

        is_slow = isinstance(rise, SlowRise)
        budget = "slow" if is_slow else "other"
        can_replay = (not is_slow and rise.is_severe) or self._can_spare_replays(rise.step, budget)
        if not can_replay or not self._recorder.history.reaches(rise.step):
            self._rise = None
            return
        with self._replaying() as replay:
            investigation = SlowRiseInvestigation(replay, rise) if is_slow else RiseInvestigation(replay, rise)
            if investigation.origin is None:
                self._spare_steps[budget] += replay.steps
                self._rise = None
                return
            report, has_recovered = self._report_and_recover(investigation)
        if not has_recovered:
            self._forget_level()
        self._rise = None
        if (identity := _identity(report)) != self._last_spike:
            self._last_spike = identity
            self._deliver(report)

    def _deliver(self, report: Report) -> None:
        if callable(self._options.on_fault):
            self._options.on_fault(report)
        else:
            output.warn(report)

    def _plan_recovery(self, investigation: "Investigation") -> Recovery | None:
        """`Recovery.DONE` if the run can be rewound, or else the reason that it can't. None without `recover=`."""
        origin, replay, step = investigation.origin, investigation.replay, investigation.record.number
        if not self._options.tries:
            return None
        if isinstance(origin, UnknownOrigin):
            return Recovery.NO_ORIGIN
        if not isinstance(origin, GuiltyBatch):
            return Recovery.NO_CURE
        if self._recorder.has_new_arrays(self._callers_state):
            return Recovery.STATE_REPLACED
        if len(self._recoveries) == self._options.tries and self._recoveries[0] > step - self._options.history:
            return Recovery.OUT_OF_TRIES
        if found := obstacle(replay, replay.index_of(origin.step)):
            return found
        return Recovery.RUN_ENDED if self._is_ending else Recovery.DONE

    def _report_and_recover(self, investigation: "Investigation") -> tuple[Report, bool]:
        """Make the report, and rewind the run if `recover=` asks for that and it is safe. Also says whether it did."""
        recovery = self._plan_recovery(investigation)
        report = investigation.report(recovery)
        if recovery is Recovery.DONE:
            origin, found = investigation.origin, evidence_of(report.findings[0])
            assert isinstance(origin, GuiltyBatch) and isinstance(found, RunFault)
            self._redo(investigation.replay, origin.step, left_out={origin.step, *origin.others})
            self._spikes.rewind(origin.step)
            self._trend.rewind(origin.step)
            self._recoveries.append(investigation.record.number)
            self._rewound = found
        return report, recovery is Recovery.DONE

    def _let_go(self, failing: StepRecord) -> None:
        """Go on past a failing step without recovering.

        A `HoldingStep` has kept the state as it was before that step. The steps since then are taken again, so that the
        run has the numbers of an unwatched one.
        """
        recorder = self._recorder
        if recorder.holding is None or not recorder.is_holding:
            self._unchecked.popleft()
            return
        with self._replaying(failing) as replay:
            # If only the loss was bad, later steps may be healthy, and holding goes on. A bad state stays bad.
            recorder.is_holding = min(failing.summary.bad(recorder.allowed)) >= len(recorder.allowed)
            try:
                self._redo(replay, failing.number, left_out=())
            except NotReplayable as error:
                output.warn(f"The state was held from step {failing.number} on, and those steps are lost: {error}.")
                recorder.holding.release()
                self._unchecked.clear()
                return
        self._unchecked.popleft()  # that is the failing step, which has been dealt with

    def _redo(self, replay: HistoryReplay, number: int, left_out: Collection[int]) -> None:
        """Take the steps from `number` on again, but for those `left_out`. They are recorded and checked anew."""
        recorder, start = self._recorder, replay.index_of(number)
        state, history = replay.state_before(start), recorder.history.rewound(number)
        unchecked: deque[StepRecord] = deque()
        edits: dict[int, StoredLeaf] = {}  # if a step is left out, the caller's edits before it pass to the next
        if recorder.holding:
            recorder.holding.release()
        for i, record in enumerate(replay.records[start:], start):
            state, edits = replay.edited(i, state), edits | record.edits
            if record.number in left_out:
                continue
            if history.is_due:
                history.begin_segment([StoredLeaf(leaf) for leaf in state])
            if recorder.is_holding and i > start:
                state, measured = recorder.held_step(record, state)
            else:
                state, measured = replay.step(i, state)
            unchecked.append(dataclasses.replace(record, measured=measured, edits=edits, replicas=None))
            history.append(unchecked[-1])
            edits = {}
        # These are assigned last, so that a Ctrl-C on the way leaves everything as it was.
        recorder.history, recorder.replacement, self._unchecked = history, state, unchecked
