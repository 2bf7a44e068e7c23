"""`pytest --gradguard`: every gradient in a test suite is checked, and a fault fails its test."""

import contextlib
from collections.abc import Iterator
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


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Iterator[Any]:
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
