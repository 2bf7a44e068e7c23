"""`pytest --gradguard`: every gradient in a test suite is checked, and a fault fails its test."""

import contextlib
from collections.abc import Generator
from typing import Any

import pytest

from .._report import GradientError, Report
from . import patch


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--gradguard", action="store_true", help="check the tests' JAX gradients, and name the line of a NaN"
    )


def _fail(report: Report) -> None:
    raise GradientError(report)


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    if early_config.known_args_namespace.gradguard:
        patches = contextlib.ExitStack()
        patches.enter_context(patch.patched(_fail))
        early_config.add_cleanup(patches.close)


def _fail_on_a_fault(item: pytest.Item) -> Generator[None, Any, Any]:
    """Waits for the faults of one phase of a test, so that none of them is blamed on a later one."""
    if not item.config.getoption("gradguard"):
        return (yield)
    try:
        try:
            return (yield)
        finally:
            patch.wait()
    except GradientError as error:
        report = error.report
    pytest.fail(f"GradientError: {report}", pytrace=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, Any, Any]:
    return (yield from _fail_on_a_fault(item))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, Any]:
    return (yield from _fail_on_a_fault(item))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None, Any, Any]:
    return (yield from _fail_on_a_fault(item))
