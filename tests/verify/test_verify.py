import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import GOOD, blames, further

import gradguard as gg
from gradguard._jax.config import enable_x64


def off_by(factor, where=...):
    @jax.custom_vjp
    def identity(x):
        return x

    identity.defvjp(lambda x: (x, None), lambda _, g: (g.at[where].multiply(factor),))
    return identity


def relative(a, b):
    return np.max(np.abs(a - b) / (np.abs(a) + np.abs(b) + 1e-10))


@pytest.mark.slow
def test_reference_values():
    with enable_x64(True):
        x = jnp.array([1.0, 2.0, 3.0])
        result = gg.verify_grad(lambda x: jnp.sum(x**2) + jnp.prod(jnp.sin(x)))(x)
        np.testing.assert_allclose(result.numeric, [2.06933162, 3.95058323, 5.24250981], atol=5e-9)
        assert result.ok and relative(result.numeric, result.analytic) <= 3.1e-11
        result = gg.verify_jacobian(lambda x: jnp.stack([jnp.sum(x**2), jnp.prod(x), jnp.mean(jnp.sin(x))]))(x)
        np.testing.assert_allclose(
            result.numeric, [[2, 4, 6], [6, 3, 2], [0.18010077, -0.13871561, -0.3299975]], atol=5e-9
        )
        assert result.ok and relative(result.numeric, result.analytic) <= 2.6e-11


@pytest.mark.slow
@pytest.mark.parametrize("exhaustive", [True, False])
def test_verdicts_under_jit_and_vmap(exhaustive):
    def loss(x):
        return jnp.abs(x[0]) + jnp.sign(x[1]) + jnp.sqrt(x[2]) + off_by(1.001)(x[3]) ** 2 + x[4] ** 1.5

    points = jnp.array(
        [[1, 1, 1e-12, 0, 1], [0, 1, 1, 0, 1], [1, 0, 1, 0, 1], [1, 1, 0, 0, 1], [1, 1, 1, 2, 1], [1, 1, 1, 0, 0]]
    )
    results = jax.jit(jax.vmap(gg.verify_grad(loss, exhaustive=exhaustive)))(points)
    each = [jax.tree.map(lambda x, i=i: x[i], results) for i in range(len(points))]
    assert [result.verdict for result in each] == [
        "right",
        "not differentiable",
        "not differentiable",
        "wrong",
        "wrong",
        "inconclusive",
    ]
    assert results.ok.tolist() == [True] + [False] * 5
    assert ("kink" in each[1].reason, "jump" in each[2].reason, "NaN" in each[3].reason) == (True,) * 3
    assert each[4].element("x") == [3] and "4.0" in str(each[4])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [further(jnp.float16), jnp.bfloat16])
def test_half_precision_is_widened(dtype):
    x = jnp.linspace(0.1, 2, 40, dtype=dtype)
    assert gg.verify_grad(lambda x: jnp.mean(jax.nn.gelu(x) * jax.scipy.special.erf(x)))(x).ok
    # Eagerly, a wrong gradient has the verifier compiled twice: first without the search for the wrong entry.
    assert jax.jit(gg.verify_grad(lambda x: jnp.sum(off_by(1.0625)(x) ** 2)))(x).verdict == "wrong"


@pytest.mark.matrix
def test_scales_complex_numbers_modules_and_modes():
    params = {"large": 1e6, "small": 1e-6, "z": jnp.array([1 + 2j, 0.5j])}
    loss = lambda p, f=lambda x: x: jnp.log(p["large"]) + jnp.sin(1e6 * f(p["small"])) + jnp.abs(p["z"] ** 3 + 1).sum()
    result = gg.verify_grad(loss)(params)
    assert result.ok
    np.testing.assert_allclose(result.numeric["z"], jax.grad(loss)(params)["z"], rtol=1e-5)
    wrong = jax.jit(gg.verify_grad(lambda p: loss(p, off_by(1.001)), exhaustive=False))(params)
    assert [leaf.verdict for leaf in wrong.leaves.values()] == ["right", "wrong", "right"]
    model = eqx.nn.MLP(2, 3, 8, 1, jnp.tanh, key=jax.random.key(0))
    assert gg.verify_jacobian(lambda model: {"y": model(GOOD)}, mode="forward", order=2)(model).ok
    with pytest.raises(TypeError, match="forward mode"):
        gg.verify_grad(off_by(1.0), mode="forward")(1.0)


@pytest.mark.slow
def test_a_wrong_second_derivative():
    @jax.custom_jvp
    def square(x):
        return x * x

    square.defjvps(lambda dx, _, x: 2 * jax.lax.stop_gradient(x) * dx)
    first, second = (gg.verify_grad(square, order=order)(1.5) for order in (1, 2))
    assert [first.verdict, second.verdict] == ["right", "wrong"]
    assert second.reason.startswith("in the second derivative")


@jax.custom_vjp
def rounded(x):
    return jnp.round(x)


rounded.defvjp(lambda x: (jnp.round(x), None), lambda _, g: (g,))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: x + jax.lax.stop_gradient(jnp.round(x) - x), "stop_gradient"),
        (rounded, "straight-through"),
        (lambda x: gg.clip_gradient(x, 0.1), "clipping"),
    ],
)
def test_a_deliberate_mismatch_is_named(change, words):
    result = gg.verify_grad(lambda x: jnp.sum(change(x) * x))(GOOD + 0.2)
    assert result.verdict == "deliberate" and words in result.reason
    assert gg.verify_grad(lambda x: jnp.sum(change(x) * off_by(2)(x)))(GOOD + 0.2).verdict == "wrong"


@pytest.mark.slow
def test_code_that_cannot_be_widened():
    def sine(slope):
        fun = jax.custom_jvp(lambda x: jax.pure_callback(np.sin, jax.ShapeDtypeStruct((), jnp.float32), x))
        fun.defjvps(lambda dx, _, x: slope * jnp.cos(x) * dx)
        return fun

    result = gg.verify_grad(sine(1.0))(0.7)
    assert result.ok and "pure_callback can't be widened" in result.reason
    assert gg.verify_grad(sine(1.1))(0.7).verdict == "wrong"


@pytest.mark.matrix
def test_a_million_parameters():
    w, x = jax.random.normal(jax.random.key(0), (1000, 1000)) / 30, jax.random.normal(jax.random.key(1), (4, 1000))
    result = gg.verify_grad(lambda w: jnp.mean(jax.nn.relu(x @ w) ** 2))(w)
    assert result.ok and result.evaluations < 100
    assert gg.verify_grad(lambda w: jnp.mean(jnp.tanh(x @ off_by(3, (12, 34))(w))))(w).element("w") == [12, 34]
    with pytest.raises(ValueError, match="Leave exhaustive out"):
        gg.verify_grad(jnp.sum, exhaustive=True)(w)


@pytest.mark.slow
def test_no_entry_hides_behind_the_others_in_a_random_direction():
    weights = np.logspace(0, -9, 60, dtype=np.float32)
    verify = jax.jit(gg.verify_grad(lambda x: jnp.sum(weights * jnp.log1p(off_by(1.1, 57)(x)))))
    result = verify(np.ones(60, np.float32))
    assert result.verdict == "wrong" and result.element("x") == [57]


@pytest.mark.slow
def test_exhaustive_in_chunks():
    result = gg.verify_grad(lambda x: jnp.sum(jnp.sin(off_by(-1, 299)(x))), exhaustive=True)(jnp.linspace(0, 1, 300))
    assert result.element("x") == [299] and result.numeric.shape == (300,)


@pytest.mark.matrix
def test_blame_inside_a_scan_for_a_rule_that_is_wrong_only_late():
    @jax.custom_jvp
    def ramp(x):
        return jnp.where(x > 20, x**2, x)

    ramp.defjvps(lambda dx, _, x: jnp.where(x > 20, -2 * x, 1) * dx)

    def loss(x):
        def step(total, t):
            fine = off_by(1.0)(x * t)
            return total + ramp(fine), None  # culprit

        return jax.lax.scan(step, 0.0, jnp.arange(40.0))[0]

    (finding,) = gg.explain(loss, verify=True)(1.01).findings
    assert blames(finding) and finding.iterations[0] >= 20
    assert (finding.details["pattern"], finding.details["arguments"]) == ("sign", ["x"])


@pytest.mark.matrix
def test_safe_eigh_at_a_tie_is_right():
    def loss(a):
        values, vectors = gg.safe_eigh(a + a.T)
        return jnp.sum((vectors * jnp.log(values)) @ vectors.T * jnp.arange(9.0).reshape(3, 3))

    assert gg.verify_grad(loss)(jnp.eye(3)).ok


@pytest.mark.slow
def test_inside_a_vmap_whose_axis_the_loss_names():
    loss = lambda x: jax.lax.pmean(jnp.sin(x), "lanes") ** 2
    x = jnp.array([0.3, 1.1])
    result = jax.vmap(gg.verify_grad(loss), axis_name="lanes")(x)
    assert result.ok.all()
    np.testing.assert_allclose(result.numeric, jax.vmap(jax.grad(loss), axis_name="lanes")(x), rtol=1e-4)


def test_a_wrong_sign_in_a_small_term_beside_a_large_loss():
    square = jax.custom_vjp(lambda x: x**2)
    square.defvjp(lambda x: (x**2, x), lambda x, ct: (-2 * x * ct,))
    params = {"w": jnp.array([300.0, -500.0, 800.0]), "b": jnp.array([0.005, -0.01, 0.008])}
    result = gg.verify_grad(lambda p: jnp.sum(p["w"] ** 2) + 1e-4 * jnp.sum(square(p["b"])))(params)
    assert [leaf.verdict for leaf in result.leaves.values()] == ["wrong", "right"]
