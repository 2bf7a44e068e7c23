"""Canaries for JAX's key for its settings, and for its frame around a callback."""

import jax
import jax.numpy as jnp
import pytest

from gradguard._jax.call_context import CallContext, cache_context
from gradguard._jax.tracing import is_in_callback


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="older JAX may keep its key in a private module")
def test_the_settings_of_a_call_are_brought_back():
    with jax.default_matmul_precision("highest"), jax.set_mesh(jax.make_mesh((1,), ("x",))):
        context, key = CallContext.current(), cache_context()
    assert cache_context() != key
    with context.applied():
        assert cache_context() == key
    with jax.numpy_rank_promotion("raise"):
        assert CallContext.current() is None


def test_a_callback_is_recognised():
    seen = []
    jax.jit(lambda x: jax.debug.callback(lambda _: seen.append(is_in_callback()), x))(jnp.ones(1))
    jax.effects_barrier()
    assert seen == [True] and not is_in_callback()
