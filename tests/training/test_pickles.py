"""Users keep optimizer states in pickles, which find each class by the name of its module."""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import optax

import gradguard as gg

OPTIMIZER = gg.monitor(gg.guard(optax.scale(-0.1)))


def test_a_state_that_an_earlier_release_pickled_loads_and_trains_on():
    """It is the state of `OPTIMIZER` after gradients of 1, NaN and 3, with NumPy arrays for leaves."""
    stored = Path(__file__).with_name("released_state.pickle").read_bytes()
    assert b"gradguard._training.guard" in stored and b"gradguard._training.monitor" in stored
    state = pickle.loads(stored)
    assert jax.tree.structure(state) == jax.tree.structure(OPTIMIZER.init(jnp.ones(2)))
    updates, state = OPTIMIZER.update(jnp.ones(2), state)
    assert jnp.allclose(updates, -0.1)
    assert (state.version, state.step, state.inner.steps, state.inner.nonfinite) == (1, 4, 4, 1)


def test_a_new_pickle_names_no_private_module():
    stored = pickle.dumps(OPTIMIZER.init(jnp.ones(2)))
    assert b"gradguard." not in stored
    state = pickle.loads(stored)
    assert type(state) is gg.MonitorState and type(state.inner) is gg.GuardState
