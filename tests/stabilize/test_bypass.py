import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradguard as gg


@jax.custom_jvp
def cube(x):
    return x**3


cube.defjvp(lambda primals, tangents: (primals[0], 5 * primals[0] * tangents[0]))


def halved(x):
    return jax.lax.stop_gradient(x) * x


def both(x, power=1):
    return jax.lax.fori_loop(0, 1, lambda _, total: total + cube(x) ** power + halved(x), 0.0)


def test_each_option_bypasses_only_what_it_names():
    def value_and_slope(**options):
        return tuple(map(float, jax.jit(jax.value_and_grad(gg.bypass(both, **options)))(2.0)))

    assert value_and_slope(rule="other", stop_gradient_in="both") == (2 + 4, 10 + 2)
    assert value_and_slope(rule="cube") == (8 + 4, 12 + 2)
    assert value_and_slope(rule_value="cube") == (8 + 4, 10 + 2)
    assert value_and_slope(stop_gradient_in="halved") == (2 + 4, 10 + 4)


def test_it_takes_closures_and_static_arguments_and_can_be_transformed():
    def outer(x):
        return gg.bypass(lambda power: both(x, power), rule="cube", stop_gradient_in="halved")(power=2)

    x = jnp.array([1.0, 2.0])
    np.testing.assert_allclose(jax.vmap(jax.hessian(outer))(x), 30 * x**4 + 2)


def test_it_works_without_jit():
    assert jax.grad(gg.bypass(halved, stop_gradient_in="halved"))(3.0) == 6


def test_it_needs_something_to_bypass():
    with pytest.raises(TypeError, match="what to bypass"):
        gg.bypass(both)
