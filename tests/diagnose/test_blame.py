import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend import core
from jax.interpreters import ad, mlir
from support import GOOD, blames

import gradguard as gg

pytestmark = pytest.mark.slow


def blamed(loss, *args, depth=1):
    (finding,) = gg.explain(loss, verify=True)(*args).findings
    assert finding.kind == "wrong" and blames(finding, depth), finding
    return finding


@jax.custom_jvp
def huber(x):
    return jnp.where(jnp.abs(x) < 1, x * x / 2, jnp.abs(x) - 0.5)


huber.defjvps(lambda dx, _, x: jnp.where(jnp.abs(x) < 1, x, 1) * dx)  # wrong below -1


@pytest.mark.matrix
def test_a_rule_that_is_wrong_in_one_iteration_of_many():
    inputs = np.where(np.arange(200) == 77, -3, 0.2).astype(np.float32)

    def loss(a):
        return lax.scan(lambda total, x: (total + huber(a * x), None), 0.0, inputs)[0]  # culprit

    finding = blamed(loss, 1.0)
    assert (finding.iterations, finding.details["pattern"]) == ([77], "sign")


@pytest.mark.matrix
def test_a_kink_elsewhere_hides_no_wrong_rule():
    def loss(x):
        smooth = huber(x - 3)  # culprit
        return smooth + jnp.abs(x)

    assert blamed(loss, 0.0).leaves == ["x"]


@pytest.mark.matrix
def test_the_wrong_one_of_two_implicit_solves():
    def root(a, sign):
        newton = lambda f, x: lax.fori_loop(0, 20, lambda _, x: (x + a / x) / 2, x)
        return lax.custom_root(lambda x: x * x - a, 1.0, newton, lambda g, y: sign * y / g(1.0))

    def loss(a):
        right = root(a, 1)
        return root(right, -1)  # culprit

    blamed(loss, 3.0, depth=2)


@pytest.mark.matrix
def test_a_linear_solve_that_is_not_symmetric():
    def loss(b):
        solve = lambda _, b: jnp.array([b[0] - b[1], b[1]])
        x = lax.custom_linear_solve(lambda x: jnp.array([x[0] + x[1], x[1]]), b, solve, symmetric=True)  # culprit
        return jnp.sum(x**2)

    blamed(loss, GOOD)


def test_a_primitive_of_the_users():
    cube = core.Primitive("cube")
    cube.def_abstract_eval(lambda x: x)
    cube.def_impl(lambda x: x**3)
    mlir.register_lowering(cube, mlir.lower_fun(lambda x: x**3, multiple_results=False))
    ad.primitive_jvps[cube] = lambda xs, ts: (cube.bind(*xs), 2 * xs[0] ** 2 * ts[0])

    finding = blamed(lambda x: jnp.sin(cube.bind(x)), 1.0)  # culprit
    assert "primitive_jvps" in finding.details["rule"]["source"]


@pytest.mark.matrix
def test_a_rejection_sampler_is_not_called_wrong():
    result = gg.verify_grad(lambda a: jax.random.gamma(jax.random.key(1), a))(1.3)
    assert result.verdict == "inconclusive" and "random_gamma" in result.reason
