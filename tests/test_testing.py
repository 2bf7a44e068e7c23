import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import BAD, GOOD, root_loss

from gradguard import testing


@pytest.mark.slow
def test_gradient_assertions():
    testing.assert_grads(root_loss, GOOD)
    testing.assert_finite_grads(root_loss, GOOD)
    testing.assert_nonzero_grads(root_loss, GOOD)
    testing.assert_grads(jnp.abs, 0.0, allow=["not differentiable"])
    with pytest.raises(AssertionError, match="kink"):
        testing.assert_grads(jnp.abs, 0.0)
    with pytest.raises(AssertionError, match="jnp.sqrt got 0.0"):
        testing.assert_finite_grads(root_loss, BAD)
    with pytest.raises(AssertionError, match="jnp.floor is a step"):
        testing.assert_nonzero_grads(lambda x: jnp.floor(x), 0.5)
    double = jax.custom_jvp(lambda x: 2 * x)
    double.defjvps(lambda dx, _, x: dx)
    with pytest.raises(AssertionError, match=r"0.5\s+times\s+the\s+true\s+value"):
        testing.assert_grads(lambda x: double(x), 1.0)


def test_closeness_goes_by_dtype():
    testing.assert_close({"a": GOOD.astype(jnp.bfloat16)}, {"a": GOOD * 1.01})
    for actual, words in (
        ({"a": GOOD * 1.01}, r"actual\['a'\]: 2 of 2.*at \[1\]"),
        ({"a": GOOD[:1]}, "shape"),
        ([GOOD], "structures"),
    ):
        with pytest.raises(AssertionError, match=words):
            testing.assert_close(actual, {"a": GOOD})
    with pytest.raises(AssertionError):
        testing.assert_close(jnp.nan, jnp.nan)


def test_a_recompile_names_the_argument():
    step = testing.assert_no_recompile(jax.jit(lambda params, batch: params * batch["x"].sum()))
    step(1.0, {"x": GOOD}), step(1.0, {"x": BAD})
    with pytest.raises(AssertionError, match=r"batch\['x'\]: float32\[2\] -> float32\[1\]"):
        step(1.0, {"x": GOOD[:1]})


def test_a_nan_that_jit_hides_is_seen_if_an_eager_call_gives_it():
    def loss(p):
        return jnp.sum(jnp.sqrt(p * (p > 0).astype(p.dtype)))  # XLA turns the product into a select

    p = np.float32([-1, 0.5])
    assert np.isnan(jax.grad(loss)(p)).any() and np.isfinite(jax.jit(jax.grad(loss))(p)).all()
    with pytest.raises(AssertionError, match="sqrt"):
        testing.assert_finite_grads(loss, p)
    # A `jit` of the user's own is compiled in an eager call too.
    testing.assert_finite_grads(jax.jit(lambda p: jnp.sum(jnp.log(p) * (p > 0).astype(p.dtype))), p)


def test_an_eager_call_is_judged_as_it_really_runs():
    x = jnp.array([0.0, 2.0])
    testing.assert_finite_grads(lambda w, x: jnp.sum(w * (jnp.log(x) * (x > 0))), x + 1, x)  # XLA makes it a select
    times = 1.7e9 + np.arange(2.0)  # equal in float32
    with pytest.raises(AssertionError, match=r"jnp.sqrt got -1.0"):
        testing.assert_finite_grads(lambda w, t: jnp.sum(w * jnp.sqrt(t[0] - t)), x, times)
