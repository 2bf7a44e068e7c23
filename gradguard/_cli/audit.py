"""`gradguard audit`: run a script until its train step is known, audit that, and end the script."""

import argparse
import contextlib
import dataclasses
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NoReturn

from .._process.exit import exit_now
from .._process.import_hook import after_import
from .._report import Finding, Kind, OutcomeStatus, Report, Severity, Table, printable
from .._report.display.text import console
from .._report.phrases import listed
from . import launch
from .patching import patch
from .run import starter
from .step_search.hooks import HOOKS

if TYPE_CHECKING:
    from .step_search.candidate import StepCandidate
    from .step_search.search import StepSearch

NOT_AUDITED = 2  # the exit status. 1 is for a fault
MAX_REMARKS = 12
SECONDS_FOR_THREADS = 5


class _ScriptEnded(BaseException):
    """Unwinds the script. It is neither an `Exception` nor a `SystemExit`, since the script may catch those."""


class _ScriptAudit:
    """The search in one script, and the audit of what it finds.

    Attributes:
        search: None until the script has imported JAX.
        status: The exit status, once the audit is over.
    """

    def __init__(self, options: argparse.Namespace, save: Callable[[Report], None]) -> None:
        self._options, self._save = options, save
        self.search: StepSearch | None = None
        self.status: int | None = None

    def started_search(self) -> "StepSearch":
        if self.search is None:
            from .step_search.search import StepSearch

            if refusal := _refusal(self._options):
                self._conclude(Report(), [refusal])
                raise _ScriptEnded
            self.search = StepSearch(self._options.step, self._options.loss, self.end_script)
            sys.settrace(self.search.on_python_call)
        return self.search

    def end_script(self) -> NoReturn:
        if self.status is not None:  # the script has caught `_ScriptEnded` with a bare `except`, and trains on
            exit_now(self.status)
        try:
            self.finish()
        except Exception:  # the script must not get this from its step, and perhaps catch it
            traceback.print_exc()
            self.status = NOT_AUDITED
        raise _ScriptEnded

    def finish(self, is_quiet: bool = False) -> int:
        """Audit the steps that have been found, unless that is done already. Returns the exit status."""
        if self.status is not None:
            return self.status
        if (search := self.search) is None:
            cause = "The script didn't import JAX. A step in another process isn't seen."
            return self._conclude(Report(), [_not_audited("No train step was found", cause)], is_quiet)
        sys.settrace(None)
        search.is_over = True
        with search.paused():
            steps = search.steps()
            reports = [self._audit(step) for step in steps]
            missing = search.names_not_found()

        report, gaps = _merged(steps, reports), []
        for step, each in zip(steps, reports):
            if each.ok and all(check.status == OutcomeStatus.SKIPPED for check in each.checks):
                gaps.append(_not_audited(f"No check of {step.place.function} has run", "Each of them was skipped."))
        if missing or not steps:
            gaps.append(_no_step(search, missing))
        else:
            others = [each for each in search.candidates.values() if not any(each in step.inner for step in steps)]
            report.findings += [_left_out(each) for each in others if each.is_untraceable]
        return self._conclude(report, gaps, is_quiet)

    def _conclude(self, report: Report, gaps: list[Finding], is_quiet: bool = False) -> int:
        """`gaps` say what wasn't audited. They are errors too, so that a saved report can't be read as a pass."""
        self.status = 1 if not report.ok else NOT_AUDITED if gaps else 0
        report.findings += gaps
        if not is_quiet:
            console(sys.stderr).print(report)
        self._save(report)
        return self.status

    def _audit(self, found: "StepCandidate") -> Report:
        from .._audit.step.audit_step import audit_call
        from .._checked.selection import Selector

        step, repeated = found.as_called()
        _say(f"auditing {found.place.function} at {found.place.place}")
        if not step.losses:
            _say("none of its results is known to be the loss. If one is, name it as in --loss \"output[1]['nll']\".")
        with found.as_first_called():
            return audit_call(step, Selector(self._options.frozen, "--frozen"), self._options.skip, repeated)


def audit(options: argparse.Namespace, save: Callable[[Report], None]) -> None:
    start, script = starter(options), _ScriptAudit(options, save)
    threads = set(threading.enumerate())
    with contextlib.ExitStack() as undo:
        undo.callback(sys.settrace, sys.gettrace())
        undo.enter_context(patch.replaced(HOOKS, script.started_search))
        try:
            undo.callback(after_import("jax", script.started_search))
            start()
        except KeyboardInterrupt:
            launch.hide_from_traceback()
            raise
        except BaseException as error:
            # A script that fails, or refuses its arguments, keeps its own last line and status. Once it has been ended,
            # what it raises in answer doesn't count.
            if script.status is None and (not isinstance(error, SystemExit) or error.code):
                script.finish(is_quiet=not (script.search and script.search.candidates))
                launch.hide_from_traceback()
                raise
        status = script.finish()
    _abandon(set(threading.enumerate()) - threads, status)
    sys.exit(status)


def _abandon(threads: set[threading.Thread], status: int) -> None:
    """Don't let Python wait for ever for the script's threads, such as one that fills a queue of batches."""
    if not all(thread.daemon for thread in threads):
        timer = threading.Timer(SECONDS_FOR_THREADS, exit_now, [status])
        timer.daemon = True
        timer.start()


def _merged(steps: Sequence["StepCandidate"], reports: Sequence[Report]) -> Report:
    """One report for all the steps, with a table that says which they are."""
    merged, rows = Report(), []
    for step, report in zip(steps, reports):
        name = step.place.function
        prefix = f"{name}: " if len(steps) > 1 else ""
        merged.checks += [dataclasses.replace(check, name=prefix + check.name) for check in report.checks]
        merged.findings += [dataclasses.replace(each, title=prefix + each.title) for each in report.findings]
        merged.tables += report.tables
        rows.append([name, step.place.place, step.calls])
    if rows:
        merged.tables.append(Table("Audited", ["function", "defined at", "calls seen"], rows))
    return merged


def _not_audited(title: str, cause: str, fix: str = "", severity: Severity = Severity.ERROR) -> Finding:
    return Finding(Kind.AUDIT, cause, fix, severity, title)


def _refusal(options: argparse.Namespace) -> Finding | None:
    """Why no audit can run, whatever the script does. The list of checks needs JAX, which the script must import."""
    from .._audit.step.audit_step import CHECKS, names_to_skip
    from .._settings import settings

    if not settings.enabled:
        return _not_audited("Nothing was audited", "gradguard is switched off.", "Unset GRADGUARD.")
    try:
        names_to_skip(options.skip, CHECKS)
    except ValueError as error:
        return _not_audited("Nothing was audited", str(error))
    return None


def _no_step(search: "StepSearch", missing: Sequence[str]) -> Finding:
    remarks = {each.place: each.objection for each in search.candidates.values() if each.objection}
    remarks |= {place: text for place, text in search.remarks.items() if place not in remarks}
    sentences = [f"{place.function} at {place.place} {text}." for place, text in remarks.items()]
    if len(sentences) > MAX_REMARKS:
        sentences[MAX_REMARKS:] = [f"{len(sentences) - MAX_REMARKS} more functions were seen."]
    if search.gradients or not sentences:
        sentences.append(f"Calls that took a gradient: {search.gradients}.")
    fix = (
        "A step is a function that takes a gradient, and returns the updated parameters or changes NNX objects. Name "
        "yours with --step NAME before the script, or pass it to gg.audit_step."
    )
    title = f"No train step named {listed(missing)} was found" if missing else "No train step was found"
    return _not_audited(title, " ".join(sentences), fix)


def _left_out(candidate: "StepCandidate") -> Finding:
    place = candidate.place
    cause = f"{place.function} at {place.place} takes a gradient and may be another step, but {candidate.objection}."
    return _not_audited(f"{place.function} was not audited", cause, severity=Severity.WARNING)


def _say(text: str) -> None:
    print(printable(f"gradguard: {text}"), file=sys.stderr)
