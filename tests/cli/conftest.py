import contextlib

import pytest

import gradguard as gg
from gradguard._cli.patching import patch


def stop(report):
    raise gg.GradientError(report)


@pytest.fixture
def patched():
    with patch.patched(stop):
        yield


@pytest.fixture(params=["plain", "patched"])
def either(request):
    """Runs a test twice. That it passes without gradguard shows that it asks only for the library's own behaviour."""
    with patch.patched(stop) if request.param == "patched" else contextlib.nullcontext():
        yield
