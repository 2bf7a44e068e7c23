"""A report speaks of the user's own arguments, indices and layers."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn, nnx
from jax import lax
from jax.scipy.linalg import expm
from jax.scipy.special import gammainc
from support import report_raised_by

import gradguard as gg

ROWS = np.array([[1.0, 2.0], [3.0, 4.0], [0.0, 0.0]], np.float32)


def found(fun, *args):
    return gg.explain(fun)(*args).findings[0]


def test_a_norm_shows_its_row():
    finding = found(lambda x: jnp.linalg.norm(2 * x, axis=1).sum(), ROWS)
    assert finding.cause.startswith("jnp.linalg.norm got all zeros at [2, :]. A norm")
    assert (finding.details["element"], finding.details["operands"]) == ([2], [0.0])


def test_a_deviation_shows_the_equal_entries():
    assert "jnp.std got 2.5 in all of x at [:, 1]." in found(lambda x: jnp.std(x, 0).sum(), ROWS * [1, 0] + 2.5).cause


def test_a_softmax_shows_its_masked_row():
    def loss(x):
        return jax.nn.softmax(jnp.where(x > 0, x, -jnp.inf))[:, 0].sum()

    assert "jax.nn.softmax got -inf in all of [2, :], which led to NaN." in found(loss, ROWS).cause


def test_huge_logits_are_shown_and_not_taken_for_a_mask():
    x = 3 + jax.random.normal(jax.random.key(0), (4, 64))
    report = gg.explain(lambda x: jax.nn.logsumexp(x / 1.3e-10))(x)
    if report.ok:
        pytest.skip("the fault needs a fused multiply-add")
    cause = report.findings[0].cause
    assert "logsumexp got entries from 4.49e+09 to 4.34e+10" in cause and "rounding" in cause and "masked" not in cause


@pytest.mark.slow
@pytest.mark.proofs
def test_an_internal_value_is_labelled_and_gets_no_advice_of_its_own():
    finding = found(lambda x: gammainc(1.0, x).sum(), ROWS[:, 0])
    assert "gammainc got 0.0 in x at [2]" in finding.cause and "Inside the call's derivative, `log`" in finding.cause
    assert "logits" not in finding.fix


def test_several_arguments_are_told_apart():
    cause = found(lambda a: jnp.linalg.solve(a, 3 * a[0]).sum(), jnp.ones((2, 2))).cause
    assert cause.startswith("jnp.linalg.solve got 1.0 in all of a, and 3.0 in all of another argument. Inside the call")


def test_of_chained_calls_the_failing_one_is_shown():
    def loss(x):
        for _ in range(2):
            x = jnp.std(x, axis=0)
        return x

    assert "jnp.std got 1.0 in every entry." in found(loss, ROWS[:2]).cause


@pytest.mark.slow
@pytest.mark.parametrize("batched", [False, True])
def test_expm_shows_the_matrix_that_it_gave_up_on(batched):
    matrices = np.array([np.eye(2), -1e7 * np.eye(2)], np.float32)
    finding = found(lambda a: expm(a).sum(), matrices if batched else matrices[1])
    assert f"expm got entries from -1e+07 to -0.0 in a{' at [1, :, :]' * batched}, " in finding.cause
    assert "max_squarings" in finding.cause


def label_loss(w, labels):
    return optax.softmax_cross_entropy_with_integer_labels(jnp.ones((*labels.shape, 4)) @ w, labels).mean()


def scanned_label_loss(w, labels):
    return lax.map(lambda row: label_loss(w, row), labels).sum()


@pytest.mark.proofs
@pytest.mark.parametrize("loss", [label_loss, scanned_label_loss, lambda w, y: label_loss(w, y.T.reshape(-1))])
def test_an_index_is_shown_as_it_came_in(loss):
    finding = found(lambda w, batch: loss(w, batch["y"]), jnp.eye(4), {"y": jnp.array([[1, 2, 3], [-100, 0, 1]])})
    assert "the index -100 for an axis of size 4" in finding.cause
    assert "came from batch['y'] at [1, 0]." in finding.cause and "mode" not in finding.fix


def test_an_index_that_was_computed_says_so():
    cause = found(lambda table, ids: jnp.take(table, ids + 1, axis=0).sum(), ROWS, jnp.array([0, 2])).cause
    assert "the index 3 for an axis of size 3" in cause and "was computed from ids at [1]." in cause


@pytest.mark.slow
@pytest.mark.proofs
def test_a_smaller_step_is_advised_only_where_the_state_of_a_loop_is_involved():
    def drained(x):
        return lax.fori_loop(0, 9, lambda _, level: level - jnp.sqrt(level), x)

    assert "smaller" in found(drained, 2.0).fix
    assert "smaller" not in found(drained, -1.0).fix
    assert "smaller" not in found(lambda x: lax.map(jnp.sqrt, x).sum(), jnp.array([1.0, -1.0])).fix


# The third of four layers has a weight of zero.
WEIGHTS = np.ones((4, 2, 2), np.float32) * np.array([1, 1, 0, 1], np.float32)[:, None, None]
X = np.ones(2, np.float32)


def through(stack, layer, x):
    return lax.scan(lambda x, one: (layer(one, x), None), x, stack)[0].sum()


@pytest.mark.parametrize("wrap", [lambda layer: layer, jax.checkpoint])
@pytest.mark.parametrize("activation", [jnp.sqrt, lambda x: 1 / x])
def test_a_stack_of_dicts(wrap, activation):
    def layer(p, x):
        return x + activation(p["attn"] @ x) * p["gain"]

    params = {"layers": {"attn": WEIGHTS, "gain": np.ones(4, np.float32)}, "scale": 1.0}
    finding = found(lambda params: through(params["layers"], wrap(layer), X * params["scale"]), params)
    assert finding.details["layer"] == "after params['layers'][2]['attn']"


def test_a_fault_before_a_layers_first_parameter():
    def loss(layers):
        return through(layers, lambda p, x: p["w"] @ (1 / x) + p["b"], X)

    assert found(loss, {"w": WEIGHTS, "b": np.zeros((4, 2), np.float32)}).details["layer"] == "in layers[3]"


def test_a_map_over_a_batch_is_no_stack():
    assert "layer" not in found(lambda x: lax.map(jnp.log, x).sum(), WEIGHTS).details


def test_a_stack_in_a_whole_train_step():
    def step(layers, x):
        return jax.grad(through)(layers, lambda p, x: x + jnp.linalg.norm(p["w"] @ x), x)

    finding = report_raised_by(lambda: gg.checked(step)({"w": WEIGHTS}, X)).findings[0]
    assert finding.details["layer"] == "after layers[2]['w']" and "norm got all zeros." in finding.cause


def test_a_stack_in_equinox():
    class Block(eqx.Module):
        attn: eqx.nn.Linear

    class Model(eqx.Module):
        layers: Block

    linear = eqx.nn.Linear(2, 2, use_bias=False, key=jax.random.key(0))
    model = Model(Block(eqx.tree_at(lambda linear: linear.weight, linear, jnp.asarray(WEIGHTS))))
    finding = found(lambda model: through(model.layers, lambda block, x: x + jnp.sqrt(block.attn(x)), X), model)
    assert finding.details["layer"] == "after model.layers[2].attn.weight"


def test_a_stack_in_linen():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return x + jnp.sqrt(nn.Dense(2, use_bias=False, name="attn")(x)), None

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            stack = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=4)
            return stack(name="layers")(x, None)[0].sum()

    finding = found(lambda v: Model().apply(v, X), {"params": {"layers": {"attn": {"kernel": WEIGHTS}}}})
    assert finding.details["layer"] == "after v['params']['layers'][2]['attn']['kernel']"


def test_a_stack_in_nnx():
    class Block(nnx.Module):
        def __init__(self):
            self.attn = nnx.Linear(2, 2, use_bias=False, kernel_init=lambda *_: jnp.asarray(WEIGHTS), rngs=nnx.Rngs(0))

    class Model(nnx.Module):
        def __init__(self):
            self.layers = Block()

    def loss(model):
        layer = nnx.scan(lambda x, block: x + jnp.sqrt(block.attn(x)), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return layer(jnp.asarray(X), model.layers).sum()

    assert found(loss, Model()).details["layer"].startswith("after model.layers[2].attn.kernel")


def rows_of(loss, *args):
    table = gg.gradient_flow(loss)(*args).tables[1]
    return [dict(zip(table.columns, row)) for row in table.rows]


@pytest.mark.parametrize("activation", [jax.nn.gelu, jax.nn.silu, jax.nn.mish, jax.nn.hard_silu, jax.nn.sigmoid])
def test_the_row_of_an_activation_has_its_result(activation):
    x = jnp.array([-1.0, 5.0])
    (row,) = [row for row in rows_of(lambda x: (activation(x) * 3).sum(), x) if row["operation"] == "activation"]
    assert (row["min"], row["max"]) == pytest.approx(activation(x).tolist(), rel=1e-5)
    assert (row["saturated"] is not None) == (activation is jax.nn.sigmoid)


@pytest.mark.slow
@pytest.mark.parametrize(("activation", "name"), [(jnp.tanh, "tanh"), (jax.nn.gelu, "gelu"), (jax.nn.relu, "relu")])
def test_an_activation_inside_a_module_says_so(activation, name):
    mlp = eqx.nn.MLP(2, 1, 3, 1, activation, key=jax.random.key(0))
    operations = [row["operation"] for row in rows_of(lambda mlp: mlp(X).sum(), mlp)]
    assert operations.count(f"{name} inside mlp") == 1 and "mlp" not in operations
