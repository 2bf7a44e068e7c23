import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import ROOT, python

pytestmark = pytest.mark.slow

CPUS = {"JAX_PLATFORMS": "cpu"}


@pytest.mark.parametrize("name", ["many_devices.py", "many_shards.py"])
def test_eight_devices(name):
    run = python("-m", "pytest", "-q", Path(__file__).with_name(name), cwd=ROOT, JAX_NUM_CPU_DEVICES="8", **CPUS)
    assert run.returncode == 0, run.stdout[-6000:]


@pytest.mark.parametrize("devices", [pytest.param(1, marks=pytest.mark.matrix), 2])
def test_two_processes(devices):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    path, environment = Path(__file__).with_name("two_processes.py"), {"JAX_NUM_CPU_DEVICES": str(devices), **CPUS}
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(lambda index: python(path, address, index, **environment), range(2)))
    assert [run.returncode for run in runs] == [0, 0], [run.stderr[-3000:] for run in runs]
    assert all("all passed" in run.stdout for run in runs)
