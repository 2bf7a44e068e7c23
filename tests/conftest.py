import contextlib
import os

import jax
import pytest

import gradguard as gg

pytest_plugins = ["pytester"]

# For a user, a stage of a diagnosis that fails becomes a warning. Here it raises, in subprocesses too.
os.environ["_GRADGUARD_RAISE_FAILURES"] = "1"


@pytest.fixture(autouse=True)
def nothing_left_over():
    """A fault that a test leaves pending fails that test, not a later one."""
    yield
    gg.wait()


@pytest.fixture
def as_for_users(monkeypatch):
    """gradguard's own failures are reported, and not raised."""
    monkeypatch.delenv("_GRADGUARD_RAISE_FAILURES")


@pytest.fixture
def settings():
    with contextlib.ExitStack() as stack:
        yield lambda **changes: stack.callback(gg.configure, **gg.configure(**changes))


@pytest.fixture
def as_accelerator(monkeypatch):
    """A CPU's programs are compiled and stopped as a GPU's are."""
    monkeypatch.setenv("_GRADGUARD_AS_ACCELERATOR", "1")
    jax.clear_caches()
    yield
    gg.wait()
    jax.clear_caches()
