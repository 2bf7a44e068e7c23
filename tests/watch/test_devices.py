from pathlib import Path

import pytest
from support import in_two_processes, python

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("on_many_devices.py")
REPLICAS = Path(__file__).with_name("with_replicas.py")


def test_eight_devices_with_the_copies_of_an_accelerator():
    run = python(SCRIPT, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="8", _GRADGUARD_AS_ACCELERATOR="1")
    assert run.returncode == 0 and "all passed" in run.stdout, run.stderr[-5000:]


def test_replicas_that_part_are_noticed():
    run = python(REPLICAS, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4")
    assert run.returncode == 0 and "all passed" in run.stdout, run.stderr[-5000:]


# With one device in each process, only a comparison across processes can see that replicas differ.
@pytest.mark.parametrize(("script", "devices"), [(SCRIPT, "2"), (REPLICAS, "1")])
@pytest.mark.matrix
def test_two_processes(script, devices):
    in_two_processes(script, devices)
