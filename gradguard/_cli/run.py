"""`gradguard run`: a script as `python` would run it, with its gradients checked."""

import argparse
import atexit
import contextlib
import pdb
import sys
from collections.abc import Callable

from .._process.exit import fail_at_exit
from .._report import Frame, GradientError, Report, printable
from .._report.display.text import console
from .._report.report import complete
from . import launch
from .patching import patch
from .patching.session import Session


def _debug(report: Report) -> None:
    """Open pdb at the guilty line, with its operands as variables.

    A compiled step has no Python frame to stop in. So this makes one, by raising an error from code that has the guilty
    line's file name, function name and line number.
    """
    finding = report.findings[0]
    names = {
        "report": report,
        "finding": finding,
        "operands": finding.arrays,
        "element": tuple(finding.details.get("element", ())),
    }
    frame = finding.frames[0] if finding.frames else Frame("<fault>", 1, "fault")
    code = compile("\n" * (frame.line - 1) + "raise FloatingPointError", frame.file, "exec")
    print(f"At hand: {', '.join(names)}, np", file=sys.stderr)
    try:
        exec(code.replace(co_name=frame.function), {**names, "np": sys.modules["numpy"]})
    except FloatingPointError as error:
        pdb.post_mortem(error.__traceback__ and error.__traceback__.tb_next)


class FaultHandler:
    """Prints and saves each fault of a script, and stops it unless it is to keep going."""

    def __init__(self, keep_going: bool, save: Callable[[Report], None]) -> None:
        self.keep_going, self._save = keep_going, save
        self.reports: list[Report] = []

    def __call__(self, report: Report) -> None:
        # Under a `vmap` over seeds, one that diverges does the others no harm.
        goes_on = self.keep_going or report.findings[0].details.get("spares_lanes", False)
        line = report.findings[0].frames[:1]
        if goes_on and any(line == earlier.findings[0].frames[:1] for earlier in self.reports):
            return
        if not goes_on:
            complete(report)
        self.add(report)
        if not goes_on:
            raise GradientError(report)

    def add(self, report: Report) -> None:
        self.reports.append(report)
        console(sys.stderr).print(report)
        self.save()  # now, since a script may leave by a way that runs no more of this code

    def explain_error(self, error: BaseException, session: Session) -> bool:
        """Explain a solver's error that has ended the script. Returns whether a report now takes its place."""
        if report := session.explain_uncaught(error):
            self.add(report)
        return report is not None

    def save(self) -> None:
        """Save the findings of all the faults so far as one report."""
        first = self.reports[0] if self.reports else Report()
        findings = [finding for report in self.reports for finding in report.findings]
        self._save(Report(findings, first.count, graph=first.graph))

    def caused(self, error: BaseException) -> bool:
        """Whether an error comes from a reported fault. One that stops a compiled loop is wrapped in JAX's error."""
        return bool(self.reports) and (isinstance(error, GradientError) or "GradientError" in str(error))


def starter(options: argparse.Namespace) -> Callable[[], None]:
    """A function that runs the script or the module of a command line."""
    if options.module:
        return launch.module(options.module[0], [*options.module[1:], *options.script])
    script, *arguments = options.script[options.script[0] == "--" :]
    return launch.script(script, arguments)


def run(options: argparse.Namespace, save: Callable[[Report], None]) -> None:
    start = starter(options)
    faults, patches = FaultHandler(options.keep_going, save), contextlib.ExitStack()
    status, succeeded, has_ended = None, False, False

    # Registered before any handler of the script's, so it runs after those, and after the script's threads have ended.
    @atexit.register
    def finish() -> None:
        with patches, contextlib.suppress(GradientError):
            if faults.reports:
                session.forget()
            session.finish()
        # A script that has crashed, or has refused its arguments, keeps its own last line.
        if faults.reports or succeeded or (has_ended and session.calls):
            if faults.reports and (frames := faults.reports[0].findings[0].frames):
                print(printable(f"gradguard: if that is meant, pass --allow {frames[0].place}"), file=sys.stderr)
            print(session.summary(), file=sys.stderr)
        if succeeded and faults.reports:
            fail_at_exit()

    session = patches.enter_context(patch.patched(faults, options.allow))
    try:
        try:
            start()
        except SystemExit as leaving:
            status = leaving.code
        has_ended = True
        session.finish()
    except BaseException as error:
        if not faults.caused(error) and not faults.explain_error(error, session):
            launch.hide_from_traceback()
            raise
    finally:
        faults.save()
    if faults.reports and options.pdb:
        _debug(faults.reports[0])
    succeeded = not status and not faults.reports
    sys.exit(status or (1 if faults.reports else status))
