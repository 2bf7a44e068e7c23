from pathlib import Path

import pytest
from support import further, pytest_on_devices


@pytest.mark.slow
@pytest.mark.parametrize("marks", ["not matrix", further("matrix")])
def test_large_steps_stay_on_their_devices(marks):
    pytest_on_devices(8, "-m", marks, Path(__file__).with_name("large_sharded_steps.py"))
