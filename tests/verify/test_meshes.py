from pathlib import Path

import pytest
from support import ROOT, python


@pytest.mark.slow
def test_four_devices():
    tests = Path(__file__).with_name("on_a_mesh.py")
    run = python("-m", "pytest", "-q", tests, cwd=ROOT, JAX_NUM_CPU_DEVICES="4", JAX_PLATFORMS="cpu")
    assert run.returncode == 0, run.stdout[-6000:]
