"""Looking at a watched run's steps, some steps late, and acting on what they show."""

import contextlib
import dataclasses
import threading
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from .._calls.wrapping import donated_leaves
from .._delivery import channel, output
from .._delivery.channel import OnFault
from .._jax import eager
from .._jax.meshes import current_mesh
from .._jax.tracing import is_untransformed
from .._jaxpr.rewrite.local import NotReplayable
from .._report import GradientError, Report
from .._report.evidence.origin import GuiltyBatch, Recovery, RunFault, UnknownOrigin
from .._report.messages import describe, evidence_of
from .._report.phrases import listed
from .history import flat
from .history.flat import Step
from .history.journal import Entry
from .history.readings import are_alike
from .history.recorder import LAG, Recorder
from .history.spikes import Rise, Spikes
from .history.stored import Stored

if TYPE_CHECKING:
    from .origin.incident import Incident
    from .origin.rerun import Rerun, Stepper

# Replays that a run can do without, such as those of a rise that was harmless, may take this many steps in all, and
# after that this share of the run's own.
ALLOWED_STEPS, ALLOWED_SHARE = 1000, 0.02
# Steps are looked at a few at a time, since each waking of the host slows a small step. The latest are left alone, so
# that the device never runs dry.
LEFT_RUNNING = LAG // 2


class Options(NamedTuple):
    """Those of `watch`. `tries` is 0 without `recover`."""

    on_fault: OnFault
    history: int
    spikes: bool
    tries: int
    loss: Callable[[Any], Any] | None

    @property
    def must_stop(self) -> bool:
        """Whether a NaN that isn't cured is raised."""
        return self.on_fault == "raise" or self.tries > 0


def _identity(report: Report) -> Hashable:
    """Equal for two reports of one trouble, such as a leaf that crosses 0 again."""
    finding = report.findings[0]
    origin = finding.details["origin"]
    return finding.identity, origin["kind"], origin["leaves"][0] if origin["kind"] == "drift" else origin["step"]


class Supervisor:
    """Every process looks at the same step at the same call, so they all replay together, and raise together."""

    def __init__(self, fun: Callable[..., Any], is_jitted: bool, options: Options) -> None:
        self._step, self._options = Step(fun, options.loss, is_jitted), options
        self._recorder = Recorder(self._step, options.history, donated_leaves)
        self._unseen: deque[Entry] = deque()
        self._spikes = Spikes(options.history)
        self._stepper: Stepper | None = None
        self._mesh: Any = None
        self._callers_state: list[Any] = []
        self._is_ending = False  # whether the run will make no further call, at which it could get a rewound state
        self._rewound: RunFault | None = None  # a recovery whose state the caller hasn't got yet
        self._rise: Rise | None = None  # one that is still to be looked into
        self._last_sizes = np.zeros(0)  # of the state's leaves, in the last healthy step
        self._reads = 0  # of arrays, on this thread, by the end of the last step
        self._warn_once = output.WarnOnce()
        self._last_failure: Report | None = None
        self._last_spike: Hashable = None
        self._is_failing = False  # whether the last step that was looked at failed
        self._recoveries: deque[int] = deque(maxlen=options.tries)  # the steps at which the latest were needed
        self._spare_steps = 0  # replayed, and not needed
        self.thread, self.is_abandoned = threading.current_thread(), False

    def step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not is_untransformed():
            raise TypeError(
                "A watched step is called from Python, once for each step. Put gg.watch around jit, scan and vmap, "
                "and not inside them."
            )
        # Whatever is raised is raised before the step, while the caller's state is not yet donated.
        recorder, has_read = self._recorder, self._count_reads() > self._reads
        arguments, inputs = recorder.take_apart(args, kwargs)
        if begins_run := recorder.begins_run(arguments, inputs):
            self.catch_up(is_ending=True)
            self._spikes, self._last_failure = Spikes(self._options.history), None
            self.thread, self._mesh = threading.current_thread(), current_mesh()
            channel.add_watcher(self)
        elif len(self._unseen) > min(LAG - 1, staying := recorder.journal.staying) or self._rewound:
            with self._given([arguments.leaves[i] for i in inputs.state]):
                self._look(leaving=int(min(LEFT_RUNNING, staying)))
        result, entry = recorder.step(arguments, inputs, begins_run)
        self._unseen.append(entry)
        self._rewound, self._reads, entry.follows_a_read = None, self._count_reads(), has_read
        if self._options.spikes and not entry.outputs.losses:
            self._warn_once(
                "no loss",
                "gg.watch can't tell which of this step's results is the loss, so it won't see a spike. Say which, as "
                "in loss=lambda result: result[1]['mse'], or pass spikes=False.",
            )
        return result

    def _count_reads(self) -> int:
        return eager.count_reads() if self._options.tries else 0

    def settle(self, state: tuple[Any, ...]) -> tuple[Any, ...]:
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
        """The caller's state of this moment isn't in the journal yet, and may have been edited too."""
        if self._rewound and self._recorder.has_new_arrays(state):
            self._take_back_recovery(Recovery.STATE_REPLACED)
        self._callers_state = state
        try:
            yield
        finally:
            self._callers_state = []

    def catch_up(self, is_ending: bool = False) -> None:
        """Look at all steps so far. `gg.wait()` calls this too.

        Args:
            is_ending: The program is at its end, or has begun another run.
        """
        self._is_ending = is_ending or self.is_abandoned
        try:
            if self._rewound and self._is_ending:
                self._take_back_recovery(Recovery.RUN_ENDED)
            self._look(leaving=0)
            while rise := self._spikes.unfinished():
                self._rise = rise
                self._look(leaving=0)
        finally:
            self._is_ending = False

    def end_without_replays(self) -> None:
        """Like `catch_up` at the program's end, if there are other processes, which may have ended already."""
        if self._rewound:
            self._take_back_recovery(Recovery.RUN_ENDED)
        allowed = self._recorder.allowed
        failed = next((entry for entry in self._unseen if entry.reading.bad(allowed)), None)
        if failed is not None:
            from .origin.incident import unexplained

            (self._stop if self._options.must_stop else self._deliver)(unexplained(failed, allowed))

    def _take_back_recovery(self, reason: Recovery) -> None:
        """`gg.wait()` has rewound the run, and the caller can't be given that state after all."""
        assert self._rewound is not None
        self._stop(Report([describe(dataclasses.replace(self._rewound, recovery=reason))]))

    def _stop(self, report: Report) -> None:
        self._unseen.clear()
        self._recorder.end_run()
        self._spikes, self._rewound, self._rise = Spikes(self._options.history), None, None
        if callable(self._options.on_fault):
            self._options.on_fault(report)
        raise GradientError(report)

    @property
    def is_done(self) -> bool:
        """Whether nobody can call the step any more, and its last steps are known to be healthy."""
        if not self.is_abandoned or self._rewound or not all(entry.is_ready for entry in self._unseen):
            return False
        return not any(entry.reading.bad(self._recorder.allowed) for entry in self._unseen)

    def abandon(self) -> None:
        """The watched step is gone. Its history goes too, unless `gg.wait()` may yet have a fault to report."""
        self.is_abandoned = True
        channel.drop_finished_watchers()

    def _look(self, leaving: int) -> None:
        if len(self._unseen) > leaving:
            self._unseen[-leaving - 1].wait()
        while self._rise or len(self._unseen) > leaving:
            if self._rise:
                self._on_rise(self._rise)
                continue
            # A step stays among the unseen until it has been dealt with, so that Ctrl-C doesn't lose its fault.
            entry = self._unseen[0]
            reading = entry.reading
            if reading.bad(self._recorder.allowed):
                self._on_failure(entry)
                continue
            self._unseen.popleft()
            self._is_failing = False
            # A state whose leaves all keep their sizes was only clipped or copied by the loop.
            sizes, self._last_sizes = self._last_sizes, reading.sizes
            if entry.is_restart and not are_alike(sizes, reading.sizes):
                self._spikes, self._last_failure = Spikes(self._options.history), None
            loss = reading.loss
            if self._options.spikes and loss is not None:
                self._rise = self._spikes.add(entry.number, loss)

    def _can_spare_replays(self, step: int) -> bool:
        return self._spare_steps <= ALLOWED_STEPS + ALLOWED_SHARE * step

    @contextlib.contextmanager
    def _replaying(self, failing: Entry | None = None) -> Iterator["Rerun"]:
        from .origin.batch import find_followers  # a healthy run doesn't import the diagnosis
        from .origin.rerun import Rerun, Stepper

        self._stepper = self._stepper or Stepper(self._step)
        with jax.set_mesh(self._mesh), jax.transfer_guard("allow"), jax.debug_nans(False), jax.debug_infs(False):
            past = self._recorder.past(failing)
            find_followers(past.entries)
            yield Rerun(self._stepper, past)

    def _on_failure(self, entry: Entry) -> None:
        from .origin.incident import Failure

        must_stop = self._options.must_stop
        if not must_stop:
            self._spikes.forget()
        if self._last_failure and not must_stop and (self._is_failing or not self._can_spare_replays(entry.number)):
            self._last_failure.count += 1
            self._is_failing = True
            return self._let_go(entry)

        output.log_line(f"gradguard: step {entry.number} of a watched run is not finite. Looking for its origin.")
        with self._replaying(entry) as rerun:
            incident = Failure(rerun, rerun.index_of(entry.number))
            recovery = self._plan_recovery(incident)
            report = incident.report(recovery)
            if recovery is Recovery.DONE:
                self._rewind(incident, report)
        if recovery is Recovery.DONE:
            return self._deliver(report)
        if not must_stop:
            self._spare_steps += rerun.steps
            self._is_failing = True
            self._let_go(entry)
            if self._last_failure and _identity(self._last_failure) == _identity(report):
                self._last_failure.count += 1
                return None
            self._last_failure = report
            return self._deliver(report)
        return self._stop(report)

    def _on_rise(self, rise: Rise) -> None:
        from .origin.incident import Rising

        if not self._recorder.journal.reaches(rise.step) or not (rise.is_severe or self._can_spare_replays(rise.step)):
            self._rise = None
            return None
        with self._replaying() as rerun:
            incident = Rising(rerun, rise)
            if incident.origin is None:
                self._spare_steps, self._rise = self._spare_steps + rerun.steps, None
                return None
            recovery = self._plan_recovery(incident)
            report = incident.report(recovery)
            if recovery is Recovery.DONE:
                self._rewind(incident, report)
            else:
                self._spikes.forget()
        self._rise = None
        is_new, self._last_spike = _identity(report) != self._last_spike, _identity(report)
        return self._deliver(report) if is_new else None

    def _deliver(self, report: Report) -> None:
        if callable(self._options.on_fault):
            self._options.on_fault(report)
        else:
            output.warn(report)

    def _plan_recovery(self, incident: "Incident") -> Recovery | None:
        from .origin.rewinding import obstacle

        origin, rerun, step = incident.origin, incident.rerun, incident.entry.number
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
        return obstacle(rerun, rerun.index_of(origin.step)) or (
            Recovery.RUN_ENDED if self._is_ending else Recovery.DONE
        )

    def _rewind(self, incident: "Incident", report: Report) -> None:
        origin, found = incident.origin, evidence_of(report.findings[0])
        assert isinstance(origin, GuiltyBatch) and isinstance(found, RunFault)
        self._redo(incident.rerun, origin.step, left_out={origin.step, *origin.others})
        self._spikes.rewind(origin.step)
        self._recoveries.append(incident.entry.number)
        self._rewound = found

    def _let_go(self, failing: Entry) -> None:
        """A state that was held takes the steps that it sat out, so that the run has the numbers of a plain one."""
        recorder = self._recorder
        if recorder.holding is None or not recorder.is_holding:
            self._unseen.popleft()
            return
        with self._replaying(failing) as rerun:
            is_spoiled = min(failing.reading.bad(recorder.allowed)) < len(recorder.allowed)
            recorder.is_holding = not is_spoiled
            try:
                self._redo(rerun, failing.number, left_out=())
            except NotReplayable as error:
                output.warn(f"The state was held from step {failing.number} on, and those steps are lost: {error}.")
                recorder.holding.release()
                return self._unseen.clear()
        self._unseen.popleft()  # that is the failing step, which has been dealt with

    def _redo(self, rerun: "Rerun", number: int, left_out: Collection[int]) -> None:
        """Take the steps from `number` on again. They are journalled and looked at like new ones."""
        recorder, start = self._recorder, rerun.index_of(number)
        state, journal = rerun.state_before(start), recorder.journal.rewound(number)
        unseen: deque[Entry] = deque()
        edits: dict[int, Stored] = {}  # those of a step that is left out pass to the next
        if recorder.holding:
            recorder.holding.release()
        for i, entry in enumerate(rerun.entries[start:], start):
            state, edits = rerun.edited(i, state), edits | entry.edits
            if entry.number in left_out:
                continue
            if journal.is_due:
                journal.begin_segment([Stored(leaf) for leaf in state])
            state, measured = (
                recorder.held_step(entry, state) if recorder.is_holding and i > start else rerun.step(i, state)
            )
            unseen.append(dataclasses.replace(entry, measured=measured, edits=edits))
            journal.append(unseen[-1])
            edits = {}
        # Only now, so that a Ctrl-C on the way leaves everything as it was.
        recorder.journal, recorder.replacement, self._unseen = journal, state, unseen
