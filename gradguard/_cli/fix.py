"""`gradguard fix`: run a script up to its first fault, and print or apply the fix that was proven for it.

Only the diff goes to standard output, so `gradguard fix train.py | git apply` works. The script's own output and the
report go to standard error.
"""

import argparse
import contextlib
import linecache
import os
import sys
from collections.abc import Callable, Iterator
from typing import NoReturn

from .._report import GradientError, Report, printable
from .._report.display.text import console
from .._report.edits import FileChange, file_changes, unified_diff
from .._report.report import complete, stored_edits
from .._report.storage.files import write_atomically
from . import launch
from .patching import patch
from .patching.session import wait
from .run import FaultHandler, starter
from .stored_reports import read_report

_STDOUT, _STDERR = 1, 2


def fix(options: argparse.Namespace, save: Callable[[Report], None]) -> None:
    if options.script[1:] == ["--write"]:  # it would go to the script, which seldom has such an option
        options.script, options.write = options.script[:1], True
    if not options.module and options.script[0].lower().endswith(".json"):
        try:
            report = read_report(options.script[0])
        except (OSError, ValueError) as error:
            _fail(str(error))
    else:
        with _output_to_stderr():
            report = _first_fault(options, save)
    if report is None:
        _say("no fault found, so there is nothing to fix.")
    else:
        _offer(report, options.write)


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Redirect the file descriptor, and not just `sys.stdout`, to cover compiled code and child processes too."""
    saved = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    try:
        yield
    finally:
        for stream in filter(None, (sys.stdout, sys.__stdout__)):
            stream.flush()
        os.dup2(saved, _STDOUT)
        os.close(saved)


def _first_fault(options: argparse.Namespace, save: Callable[[Report], None]) -> Report | None:
    start, faults, folder = starter(options), FaultHandler(keep_going=False, save=save), os.getcwd()
    linecache.getlines(os.path.join(folder, sys.argv[0]))  # cache the text that runs: the file may change
    try:
        with patch.patched(faults, options.allow) as session:
            try:
                start()
            except SystemExit as leaving:
                session.finish()
                if leaving.code and not faults.reports:
                    raise
            except Exception as error:
                if not faults.explain_error(error, session):
                    if not faults.reports:
                        session.finish()  # the script may have raised because it saw a NaN
                    raise
            session.finish()
    except BaseException as error:
        if isinstance(error, GradientError) and not faults.reports:  # from one of the script's own checks
            complete(error.report)
            console(sys.stderr).print(error.report)
            faults.reports.append(error.report)
        if not faults.caused(error):
            launch.hide_from_traceback()
            raise
    finally:
        with contextlib.suppress(GradientError):  # later steps may have failed too
            wait()
        os.chdir(folder)  # the diff's paths start here
        faults.save()
    return faults.reports[0] if faults.reports else None


def _offer(report: Report, write: bool) -> None:
    """Print the diff of a report's proven fixes, and apply it if `write` is set."""
    try:
        changes = file_changes(stored_edits(report))
    except ValueError as error:
        _fail(f"{error} Nothing was written." if write else str(error))
    if not changes:
        _fail("no edit is proven to cure this fault, so there is no diff. The report says what to look at.")
    _print("".join(map(unified_diff, changes)))
    if not write:
        return _say("to apply this, run again with --write, or pipe it into git apply.")
    if protected := [change.path for change in changes if not os.access(change.path, os.W_OK)]:
        _fail(f"{protected[0]} can't be written. Nothing was written.")
    for change in changes:
        _write(change)
    return None


def _print(diff: str) -> None:
    if os.isatty(_STDOUT):  # a file's text must not drive the terminal
        diff = "".join(printable(line.rstrip("\r").expandtabs()) + "\n" for line in diff.split("\n")[:-1])
    with open(_STDOUT, "wb", closefd=False) as stdout:
        stdout.write(diff.encode(errors="surrogateescape"))


def _write(change: FileChange) -> None:
    try:
        with write_atomically(change.path) as file:
            file.write(change.new)
    except OSError as error:
        _fail(f"{change.path} is unchanged: {error}")
    _say(f"wrote {os.path.relpath(change.path)}.")


def _say(text: str) -> None:
    print(printable(f"gradguard: {text}"), file=sys.stderr)


def _fail(text: str) -> NoReturn:
    _say(text)
    sys.exit(1)
