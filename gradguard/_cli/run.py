"""`gradguard run`: a script as `python` would run it, with its gradients checked."""

import argparse
import importlib.util
import os
import pdb
import runpy
import sys
from collections.abc import Callable
from types import TracebackType
from typing import Any

from .._report import GradientError, Report
from .._report.text import console
from . import patch


def _debug(report: Report) -> None:
    """The step was compiled and is gone, so the debugger gets a frame made to look like the guilty line."""
    finding = report.findings[0]
    names = {
        "report": report,
        "finding": finding,
        "operands": finding.arrays,
        "element": tuple(finding.details.get("element", ())),
    }
    frame = finding.frames[0] if finding.frames else None
    code = compile(
        "\n" * (frame.line - 1 if frame else 0) + "raise FloatingPointError", frame.file if frame else "<fault>", "exec"
    )
    print(f"At hand: {', '.join(names)}, np", file=sys.stderr)
    try:
        exec(code.replace(co_name=frame.function if frame else "fault"), {**names, "np": sys.modules["numpy"]})
    except FloatingPointError as error:
        pdb.post_mortem(error.__traceback__ and error.__traceback__.tb_next)


def _as_python_would(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    """Print an uncaught exception without the frames of this runner."""
    files = []
    entry = traceback
    while entry:
        files.append((entry, entry.tb_frame.f_globals.get("__name__")))
        entry = entry.tb_next
    start = max((i for i, (_, name) in enumerate(files) if name == "runpy"), default=-1) + 1
    shown = files[start][0] if start < len(files) else None
    sys.__excepthook__(kind, error.with_traceback(shown), shown)


def _launcher(options: argparse.Namespace) -> Callable[[], Any]:
    if options.module:
        sys.argv[:], sys.path[0] = [*options.module, *options.script], os.getcwd()
        name = options.module[0]
        if name.startswith(".") or importlib.util.find_spec(name.partition(".")[0]) is None:
            sys.exit(f"{sys.executable}: No module named {name}")
        return lambda: runpy.run_module(name, run_name="__main__", alter_sys=True)
    sys.argv[:] = options.script[options.script[0] == "--" :]
    script = sys.argv[0]
    try:
        os.stat(script)
    except OSError as error:
        print(
            f"{sys.executable}: can't open file {os.path.abspath(script)!r}: [Errno {error.errno}] {error.strerror}",
            file=sys.stderr,
        )
        sys.exit(2)
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    return lambda: runpy.run_path(script, run_name="__main__")


def run(options: argparse.Namespace, save: Callable[[Report], None]) -> None:
    launch, reports = _launcher(options), []

    def on_fault(report: Report) -> None:
        # A gradient's fault shows again in the outputs of the step around it.
        if (
            any(report.findings[0].frames[:1] == earlier.findings[0].frames[:1] for earlier in reports)
            and options.keep_going
        ):
            return
        reports.append(report)
        console(sys.stderr).print(report)
        if not options.keep_going:
            raise GradientError(report)

    sys.excepthook = _as_python_would
    status = None
    try:
        with patch.patched(on_fault):
            try:
                launch()
            except SystemExit as leaving:
                status = leaving.code
            patch.wait()
    except Exception as error:
        # A fault that has to stop a compiled loop comes out as JAX's error.
        if not reports or not (isinstance(error, GradientError) or "GradientError" in str(error)):
            raise
    finally:
        first = reports[0] if reports else Report()
        save(Report([finding for report in reports for finding in report.findings], first.count, graph=first.graph))
    if reports and options.pdb:
        _debug(first)
    sys.exit(status or (1 if reports else status))
