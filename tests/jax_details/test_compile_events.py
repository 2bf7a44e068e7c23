import jax
import numpy as np

from gradguard._jax.compile_events import record_compilations


def test_jax_sends_an_event_for_each_new_program_only():
    """If JAX renamed the event, `assert_no_recompile` would never fail."""
    double, counts = jax.jit(lambda x: 2 * x), []
    for size in (2, 2, 3):
        with record_compilations() as compilations:
            double(np.ones(size, np.float32))
        counts.append(len(compilations))
    assert counts == [1, 0, 1]
