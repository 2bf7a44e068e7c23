"""The test of a patch's second derivative, on two runs that are given."""

import jax.numpy as jnp
import numpy as np

import gradguard as gg
from gradguard._diagnose.entry_points import loss_subject
from gradguard._diagnose.fixes.curvature import curvature_error
from gradguard._replay.replay import Replay
from gradguard._replay.run import Run


def error_of(original, patched, x):
    before, after = (Run(Replay(loss_subject(fun, 0, False, (x,), {}), gradient=True)) for fun in (original, patched))
    assert before.bad and not after.bad
    return curvature_error(before, after, [len(after.replay.values) - 1])


def test_a_flat_point_in_place_of_a_curved_one_is_an_error():
    assert error_of(lambda x: jnp.linalg.norm(x) ** 2, lambda x: gg.safe_norm(x) ** 2, np.zeros(2, np.float32)) > 0.5


def test_a_pole_between_the_sampled_points_refutes_nothing():
    """The second root is a tenth of a step from its edge. Its curvature is right, and 30 times any that is sampled."""
    edges = np.float32([2, 1 - 2.0**-20])

    def original(w):
        return jnp.sum(jnp.where(w > edges, jnp.sqrt(w - edges), 0))

    def patched(w):
        return jnp.sum(jnp.where(w > edges, jnp.sqrt(jnp.where(w > edges, w - edges, 1)), 0))

    assert error_of(original, patched, np.float32(1)) == 0
