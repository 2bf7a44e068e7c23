from pathlib import Path

import pytest
from support import further, pytest_on_devices


@pytest.mark.slow
@pytest.mark.parametrize("marks", ["not matrix", further("matrix")])
def test_four_devices(marks):
    pytest_on_devices(4, "-m", marks, Path(__file__).with_name("on_a_mesh.py"))
