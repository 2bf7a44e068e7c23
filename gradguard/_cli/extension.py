"""`%load_ext gradguard`: the cells of a notebook are checked as `gradguard run` checks a script."""

import contextlib
import sys
from typing import Any

from .._delivery import notebook
from .._report import GradientError, Report
from .._report.display.text import console
from .patching import patch

_loaded = contextlib.ExitStack()


def _stop(report: Report) -> None:
    if not report.findings[0].details.get("spares_lanes"):
        raise GradientError(report)
    console(sys.stderr).print(report)  # under a `vmap` over seeds, the others go on


def load(shell: Any) -> None:
    _loaded.close()
    session = _loaded.enter_context(patch.patched(_stop, namespace=shell.user_ns))

    def after_cell(result: Any) -> None:
        try:
            session.finish()
        except GradientError as error:
            console(sys.stderr).print(error.report)

    shell.events.register("post_run_cell", after_cell)
    _loaded.callback(shell.events.unregister, "post_run_cell", after_cell)
    notebook.explainers.append(session.explain_uncaught)
    _loaded.callback(notebook.explainers.remove, session.explain_uncaught)
    notebook.show_errors_as_reports(shell)
    _loaded.callback(lambda: print(session.summary(), file=sys.stderr))


def unload() -> None:
    _loaded.close()
