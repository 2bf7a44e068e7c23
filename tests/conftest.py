import contextlib

import pytest

import gradguard as gg

pytest_plugins = ["pytester"]


@pytest.fixture(autouse=True)
def nothing_left_over():
    """A fault that a test leaves pending fails that test, not a later one."""
    yield
    gg.wait()


@pytest.fixture
def settings():
    with contextlib.ExitStack() as stack:
        yield lambda **changes: stack.callback(gg.configure, **gg.configure(**changes))
