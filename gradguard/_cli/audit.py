"""`gradguard audit`: run a script until its train step is known, audit that, and end the script."""

import argparse
import contextlib
import dataclasses
import functools
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from .._process.import_hook import after_import
from .._report import Report, Table, printable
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
    """Unwinds the script. It is no `Exception`, and no `SystemExit`, since the script may catch those."""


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
            from .._audit.step.audit_step import CHECKS, names_to_skip
            from .step_search.search import StepSearch

            try:
                names_to_skip(self._options.skip, CHECKS)
            except ValueError as error:
                _say(str(error))
                self.status = NOT_AUDITED
                raise _ScriptEnded from None
            loss = functools.partial(_result_named, self._options.loss) if self._options.loss else None
            self.search = StepSearch(self._options.step, loss, self.end_script)
            sys.settrace(self.search.on_python_call)
        return self.search

    def end_script(self) -> NoReturn:
        self.finish()
        raise _ScriptEnded

    def finish(self) -> int:
        """Audit the steps that have been found, unless that is done already. Returns the exit status."""
        if self.status is not None:
            return self.status
        self.status = NOT_AUDITED
        if (search := self.search) is None:
            _say("found no train step, since the script didn't import JAX. One in another process isn't seen.")
            return self.status
        sys.settrace(None)
        with search.paused():
            steps = search.steps()
            report = _merged(steps, [self._audit(step) for step in steps])
            missing = search.names_not_found()
        if steps:
            console(sys.stderr).print(report)
            self._save(report)
        if missing or not steps:
            _say_what_was_seen(search, missing)
        else:
            self.status = 0 if report.ok else 1
        return self.status

    def _audit(self, found: "StepCandidate") -> Report:
        from .._audit.step.audit_step import audit_call
        from .._checked.selection import Selector

        assert found.step
        _say(f"auditing {found.place.function} at {found.place.place}")
        if not found.step.losses:
            _say("none of its results is known to be the loss. Name that one as in --loss \"output[1]['nll']\".")
        with found.as_first_called():
            frozen = Selector(self._options.frozen, "--frozen")
            return audit_call(found.step, frozen, self._options.skip, found.repeated(found.step))


def audit(options: argparse.Namespace, save: Callable[[Report], None]) -> None:
    start, script = starter(options), _ScriptAudit(options, save)
    threads = set(threading.enumerate())
    with contextlib.ExitStack() as undo:
        undo.callback(sys.settrace, sys.gettrace())
        undo.enter_context(patch.replaced(HOOKS, script.started_search))
        try:
            undo.callback(after_import("jax", script.started_search))
            start()
        except _ScriptEnded:
            pass
        except (Exception, SystemExit) as error:
            # A script that fails, or refuses its arguments, keeps its own last line and status.
            if not isinstance(error, SystemExit) or (error.code and script.status is None):
                if script.search and script.search.candidates:
                    script.finish()
                launch.hide_from_traceback()
                raise
        status = script.finish()
    _abandon(set(threading.enumerate()) - threads, status)
    sys.exit(status)


def _abandon(threads: set[threading.Thread], status: int) -> None:
    """Don't let Python wait for ever for the script's threads, such as one that fills a queue of batches."""
    if not all(thread.daemon for thread in threads):
        sys.stdout.flush()
        timer = threading.Timer(SECONDS_FOR_THREADS, os._exit, [status])
        timer.daemon = True
        timer.start()


def _result_named(name: str, result: Any) -> Any:
    """The leaf of a step's result that `--loss` names."""
    import jax

    leaves = {f"output{jax.tree_util.keystr(path)}": leaf for path, leaf in jax.tree.leaves_with_path(result)}
    if (name := name.replace('"', "'")) not in leaves:
        smallest = sorted(leaves, key=lambda each: (getattr(leaves[each], "size", 1), len(each)))
        raise LookupError(f"--loss {name} is not among the results, which are {listed(smallest, 8)}")
    return leaves[name]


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
    merged.tables.append(Table("Audited", ["function", "defined at", "calls seen"], rows))
    return merged


def _say_what_was_seen(search: "StepSearch", missing: Sequence[str]) -> None:
    _say(f"found no train step named {listed(missing)}." if missing else "found no train step.")
    objections = {each.place: each.objection for each in search.candidates.values() if each.objection}
    remarks = objections | {place: text for place, text in search.remarks.items() if place not in objections}
    lines = [f"{place.function} at {place.place} {text}." for place, text in remarks.items()]
    if len(lines) > MAX_REMARKS:
        lines[MAX_REMARKS:] = [f"{len(lines) - MAX_REMARKS} more functions were seen."]
    if search.gradients or not lines:
        lines.append(f"Calls that took a gradient: {search.gradients}.")
    for line in lines:
        print(printable(f"  {line}"), file=sys.stderr)
    _say("a step is a function that takes a gradient, and returns some of its arguments anew or changes NNX objects.")
    _say("name yours with --step NAME before the script, or pass it to gg.audit_step.")


def _say(text: str) -> None:
    print(printable(f"gradguard: {text}"), file=sys.stderr)
