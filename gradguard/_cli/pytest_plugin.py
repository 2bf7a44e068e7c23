"""`pytest --gradguard`: every gradient in a test suite is checked, and a fault fails its test."""

import contextlib
from collections.abc import Generator
from typing import Any

import pytest

from .._report import GradientError, Report
from .._report.report import complete
from .patching import patch
from .patching.allowed import ALLOW_OPTION
from .patching.session import Session

_SESSION = pytest.StashKey[Session]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--gradguard", action="store_true", help="check the tests' JAX gradients, and name the line of a NaN"
    )
    parser.addoption("--gradguard-allow", **ALLOW_OPTION)


def _fail(report: Report) -> None:
    raise GradientError(report)


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    options = early_config.known_args_namespace
    if options.gradguard:
        patches = contextlib.ExitStack()
        early_config.stash[_SESSION] = patches.enter_context(patch.patched(_fail, options.gradguard_allow))
        early_config.add_cleanup(patches.close)


@pytest.hookimpl(wrapper=True)
def _fail_on_a_fault(item: pytest.Item) -> Generator[None, Any, Any]:
    """Waits for the faults of one phase of a test, so that none of them is blamed on a later one."""
    session = item.config.stash.get(_SESSION, None)
    if session is None:
        return (yield)
    try:
        try:
            return (yield)
        finally:
            session.finish()
    except GradientError as error:
        complete(report := error.report)
    except Exception as error:
        if (report := session.explain_uncaught(error)) is None:
            raise
    pytest.fail(f"GradientError: {report}\n\nIf that is meant, end the line with `# gradguard: allow`.", pytrace=False)


pytest_runtest_setup = pytest_runtest_call = pytest_runtest_teardown = _fail_on_a_fault


def pytest_sessionfinish(session: pytest.Session) -> None:
    """A worker of pytest-xdist sends its count to the process that prints the summary."""
    config = session.config
    if _SESSION in config.stash and (output := getattr(config, "workeroutput", None)) is not None:
        output["gradguard_calls"] = config.stash[_SESSION].calls


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    if _SESSION in node.config.stash:
        node.config.stash[_SESSION].calls += getattr(node, "workeroutput", {}).get("gradguard_calls", 0)


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if session := config.stash.get(_SESSION, None):
        terminalreporter.write_line(session.summary(), yellow=not session.calls)
