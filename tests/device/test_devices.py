from pathlib import Path

import pytest
from support import further, in_two_processes, pytest_on_devices

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("marks", ["not matrix", further("matrix")])
def test_eight_devices(marks):
    pytest_on_devices(8, "-m", marks, *map(Path(__file__).with_name, ["many_devices.py", "many_shards.py"]))


@pytest.mark.parametrize("devices", [further(1), 2])
def test_two_processes(devices):
    in_two_processes(Path(__file__).with_name("two_processes.py"), devices)
