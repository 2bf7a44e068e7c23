"""A replay on the host doesn't blame a line that fails only because a CPU flushes subnormal numbers."""

import jax.numpy as jnp
import numpy as np
import pytest

from gradguard._diagnose import replay_device
from gradguard._diagnose.entry_points import loss_subject
from gradguard._diagnose.pipeline import DiagnosisOptions, run_stages
from gradguard._diagnose.stages import Stages, why_not
from gradguard._diagnose.subnormals import FlushedOnHost
from gradguard._report import Report


class FullGpu:
    platform = "gpu"

    def memory_stats(self):
        return {"bytes_limit": 100, "peak_bytes_in_use": 100}


def replayed_on_the_host(loss, x, stages):
    subject = loss_subject(loss, 0, False, (np.float32(x),), {})
    replay_device.replay_where_it_fits(
        subject, [FullGpu()], lambda here: run_stages(here, stages, DiagnosisOptions()), stages
    )


def two_faults(x):
    entropy = jnp.log(2 * jnp.exp(x[0]))
    return entropy + jnp.log(x[1])


@pytest.mark.slow
@pytest.mark.parametrize("x", [[-95, 0], [0, 1e-40]])
def test_a_flushed_number_is_not_blamed(x):
    stages = Stages(Report())
    with pytest.raises(FlushedOnHost) as caught:
        replayed_on_the_host(two_faults, x, stages)
    assert "test_subnormals.py" in why_not(caught.value) and not stages.report.findings


@pytest.mark.slow
def test_an_underflow_that_a_gpu_has_too_is_located():
    stages = Stages(Report())
    replayed_on_the_host(two_faults, [-200, 1], stages)
    assert "entropy =" in stages.report.findings[0].frames[0].source
