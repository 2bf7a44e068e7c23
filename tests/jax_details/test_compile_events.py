from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from gradguard._jax.compile_events import record_compilations
from gradguard._jax.config import caching_quick_compilations


def test_jax_sends_an_event_for_each_new_program_only():
    """If JAX renamed the event, `assert_no_recompile` would never fail."""
    double, counts = jax.jit(lambda x: 2 * x), []
    for size in (2, 2, 3):
        with record_compilations() as compilations:
            double(np.ones(size, np.float32))
        counts.append(len(compilations))
    assert counts == [1, 0, 1]


@pytest.mark.parametrize(("own", "inside"), [(1.0, 0), (5.0, 5)])
def test_the_threshold_of_the_persistent_cache_can_be_lowered_for_one_thread(own, inside):
    name = "jax_persistent_cache_min_compile_time_secs"
    before = jax.config.values[name]
    jax.config.update(name, own)
    try:
        with caching_quick_compilations(), ThreadPoolExecutor() as other:
            assert (jax.config.values[name], other.submit(lambda: jax.config.values[name]).result()) == (inside, own)
    finally:
        jax.config.update(name, before)
