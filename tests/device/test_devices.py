import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import further, pytest_on_devices, python

pytestmark = pytest.mark.slow

CPUS = {"JAX_PLATFORMS": "cpu"}


@pytest.mark.parametrize("marks", ["not matrix", further("matrix")])
def test_eight_devices(marks):
    pytest_on_devices(8, "-m", marks, *map(Path(__file__).with_name, ["many_devices.py", "many_shards.py"]))


@pytest.mark.parametrize("devices", [further(1), 2])
def test_two_processes(devices):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    path, environment = Path(__file__).with_name("two_processes.py"), {"JAX_NUM_CPU_DEVICES": str(devices), **CPUS}
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(lambda index: python(path, address, index, **environment), range(2)))
    assert [run.returncode for run in runs] == [0, 0], [run.stderr[-3000:] for run in runs]
    assert all("all passed" in run.stdout for run in runs)
