"""Weights that are laid out in other ways, left out, or trained or tied on one side only."""

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from flax import nnx
from porting import array, assert_same_model, compared, dense, normal, only_finding, params_of, seeded
from support import blames, further
from torch import nn

X = normal(6, 8)


def two_layers(zero_biases=False):
    model = seeded(lambda: nn.ModuleDict({"a": nn.Linear(8, 8), "b": nn.Linear(8, 8)}))
    for layer in model.values() if zero_biases else ():
        nn.init.zeros_(layer.bias)
    return model


def torch_loss_of(model):
    return lambda x: model.b(model.a(x).tanh()).sin().mean()


def loss(params, x):
    h = jnp.tanh(x @ params["a.weight"].T + params["a.bias"])
    return jnp.sin(h @ params["b.weight"].T + params["b.bias"]).mean()  # culprit


def test_equal_values_prove_no_tie():
    model = two_layers(zero_biases=True)
    model.b.weight.data.copy_(model.a.weight)
    stacked = {name: jnp.stack([array(getattr(model[k], name)) for k in "ba"]) for name in ("weight", "bias")}
    unstacked = lambda p: {f"{k}.{name}": p[name][i] for i, k in enumerate("ba") for name in p}
    assert_same_model(compared(torch_loss_of(model), model, lambda p, x: loss(unstacked(p), x), stacked, X))


@pytest.mark.parametrize("name", ["weight", further("bias")])
def test_a_tie_on_one_side_is_found(name):
    model = two_layers(zero_biases=True)
    getattr(model.b, name).data.copy_(getattr(model.a, name))
    params = params_of(model)
    shared = {key: value for key, value in params.items() if key != f"b.{name}"}
    tied_loss = lambda p, x: loss(p | {f"b.{name}": p[f"a.{name}"]}, x)
    finding = only_finding(compared(torch_loss_of(model), model, tied_loss, shared, X), "tied_in_jax")
    assert finding.details["reference_weights"] == [f"a.{name}", f"b.{name}"] and blames(finding)

    setattr(model.b, name, getattr(model.a, name))
    finding = only_finding(compared(torch_loss_of(model), model, loss, params, X), "tied_in_torch")
    assert finding.leaves == [f"params['a.{name}']", f"params['b.{name}']"] and blames(finding)
    assert_same_model(compared(torch_loss_of(model), model, tied_loss, shared, X))


def test_a_weight_that_is_trained_on_one_side_is_found():
    model = two_layers()
    params = params_of(model)
    frozen = {"b.weight": params.pop("b.weight")}
    report = compared(torch_loss_of(model), model, lambda p, x: loss(p | frozen, x), params, X)
    assert only_finding(report, "trained_in_torch").details["reference_weights"] == ["b.weight"]

    model.b.weight.requires_grad_(False)
    assert_same_model(compared(torch_loss_of(model), model, lambda p, x: loss(p | frozen, x), params, X))
    finding = only_finding(compared(torch_loss_of(model), model, loss, params | frozen, X), "trained_in_jax")
    assert blames(finding) and finding.details["reference_module"] == "b"


@pytest.mark.matrix
def test_a_zero_bias_on_one_side_is_found():
    model = two_layers(zero_biases=True)
    params = params_of(model)
    without = {name: value for name, value in params.items() if name != "b.bias"}
    report = compared(torch_loss_of(model), model, lambda p, x: loss(p | {"b.bias": 0}, x), without, X)
    assert blames(only_finding(report, "trained_in_torch"))
    model.b.bias = None
    assert only_finding(compared(torch_loss_of(model), model, loss, params, X), "trained_in_jax").leaves == [
        "params['b.bias']"
    ]


@pytest.mark.parametrize("name, value", [("b.weight", normal(8, 8) / 3), further("b.bias", jnp.zeros(8))])
def test_a_weight_that_was_not_carried_over_is_found(name, value):
    model = two_layers()
    report = compared(torch_loss_of(model), model, loss, params_of(model) | {name: value}, X)
    finding = only_finding(report, "not_carried")
    assert blames(finding) and finding.details["confirmed"] and finding.details["reference_weights"] == [name]
    assert [check.status for check in report.checks[:2]] == ["failed", "failed"]


def test_a_square_weight_that_was_not_transposed_is_found():
    model = two_layers()
    params = params_of(model)
    (finding,) = compared(torch_loss_of(model), model, loss, params | {"b.weight": params["b.weight"].T}, X).findings
    assert blames(finding) and finding.details["confirmed"]


@pytest.mark.matrix
def test_a_folded_scale_is_no_pass_and_no_error():
    model = two_layers()
    params = params_of(model)
    unfolded = lambda p, x: loss(p | {"b.weight": p["b.weight"] * 3}, x)
    report = compared(torch_loss_of(model), model, unfolded, params | {"b.weight": params["b.weight"] / 3}, X)
    only_finding(report, "derived", "warning")
    assert report.checks[0].status == "skipped"


def test_two_biases_may_be_held_as_their_sum_and_a_scale_as_its_distance_from_one():
    model = seeded(lambda: nn.ModuleDict({"cell": nn.RNNCell(8, 8), "norm": nn.RMSNorm(8, 1e-6)}))
    nn.init.normal_(model.norm.weight, 1, 0.1)
    cell = model.cell
    kernel = jnp.concatenate([array(cell.weight_ih), array(cell.weight_hh)], 1).T
    params = {"kernel": kernel, "bias": array(cell.bias_ih + cell.bias_hh), "scale": array(model.norm.weight) - 1}

    def loss(params, x):
        h = jnp.tanh(jnp.concatenate([x, x[::-1]], 1) @ params["kernel"] + params["bias"])
        return jnp.sin(h * jax.lax.rsqrt(jnp.mean(h**2, 1, keepdims=True) + 1e-6) * (1 + params["scale"])).mean()

    assert_same_model(compared(lambda x: model.norm(cell(x, x.flip(0))).sin().mean(), model, loss, params, X))


@pytest.mark.matrix
def test_a_zero_bias_may_be_split_head_by_head():
    model = seeded(lambda: nn.Linear(8, 24))
    nn.init.zeros_(model.bias)
    params = [(array(model.weight).reshape(4, 3, 2, 8)[:, i], jnp.zeros((4, 2))) for i in range(3)]

    def loss(params, x):
        q, k, v = (jnp.einsum("hed,bd->bhe", weight, x) + bias for weight, bias in params)
        return jnp.sin(q * k + v).mean()

    def torch_loss(x):
        q, k, v = model(x).view(6, 4, 3, 2).unbind(2)
        return (q * k + v).sin().mean()

    assert_same_model(compared(torch_loss, model, loss, params, X))


def test_heads_that_start_at_zero_may_be_fused():
    """The classes that no example has all get the same gradient."""
    model = nn.ModuleDict({"policy": nn.Linear(8, 5), "value": nn.Linear(8, 1)})
    for weight in model.parameters():
        nn.init.zeros_(weight)

    def loss(params, x):
        out = x @ params[0] + params[1]
        return -jax.nn.log_softmax(out[:, :5])[:, 0].mean() + jnp.mean((out[:, 5] - 1) ** 2)

    torch_loss = lambda x: -model.policy(x).log_softmax(1)[:, 0].mean() + (model.value(x) - 1).square().mean()
    assert_same_model(compared(torch_loss, model, loss, (jnp.zeros((8, 6)), jnp.zeros(6)), X))


@pytest.mark.matrix
def test_a_weight_that_was_not_carried_over_is_found_beside_a_convention():
    model = two_layers()
    torch_loss = lambda x: model.b(F.gelu(model.a(x))).sin().mean()
    loss = lambda p, x: jnp.sin(dense(p, "b", jax.nn.gelu(dense(p, "a", x)))).mean()
    report = compared(torch_loss, model, loss, params_of(model) | {"a.bias": jnp.zeros(8)}, X)
    assert [(each.details["pattern"], each.details["confirmed"]) for each in report.findings] == [
        ("not_carried", True),
        ("convention", True),
    ]


@pytest.mark.parametrize("base, pattern", [(0.77, "tables"), further(0.78, "rows")])
def test_the_rounding_of_a_table_is_a_warning_and_another_table_an_error(base, pattern):
    model = two_layers()
    model.register_buffer("table", torch.sin(torch.arange(6.0)[:, None] * 100 * torch.exp(-torch.arange(8.0) * 0.77)))
    table = lambda: jnp.sin(jnp.arange(6.0)[:, None] * 100 * jnp.exp(-jnp.arange(8.0) * base))
    torch_loss = lambda x: torch_loss_of(model)(x + model.table)
    report = compared(torch_loss, model, lambda p, x: loss(p, x + table()), params_of(model), X)
    only_finding(report, pattern, "warning" if pattern == "tables" else "error")


def test_complex_gradients_are_compared_with_their_conjugates():
    model = seeded(lambda: nn.Linear(8, 8, bias=False, dtype=torch.cfloat))
    torch_loss = lambda x: (model(x + 0j) * model.weight[0].conj()).real.sin().mean()
    loss = lambda w, x: jnp.sin((x @ w.T * w[0].conj()).real).mean()
    only_finding(compared(torch_loss, model, loss, array(model.weight), X), "convention", "warning")
    parts = jnp.real(array(model.weight)), jnp.imag(array(model.weight))
    assert_same_model(compared(torch_loss, model, lambda w, x: loss(w[0] + 1j * w[1], x), parts, X))

    def forgetful(w, x):
        product = x @ w.T * w[0]  # culprit
        return jnp.sin(product.real).mean()

    (finding,) = compared(torch_loss, model, forgetful, array(model.weight), X).findings
    assert blames(finding) and "complex conjugate" in finding.fix


class Normalised(nnx.Module):
    def __init__(self, momentum):
        self.norm = nnx.BatchNorm(8, momentum=momentum, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.norm(x)  # culprit


def nnx_loss(model, x):
    return jnp.sin(model(x) + x).mean()


@pytest.mark.parametrize("momentum", [0.1, further(0.9)])
def test_running_statistics_are_compared(momentum):
    model = nn.BatchNorm1d(8)
    report = compared(lambda x: (model(x) + x).sin().mean(), model, nnx_loss, Normalised(momentum), X)
    finding = only_finding(report, "statistics", "warning")
    assert "by n - 1" in finding.cause and ("keeps 0.1 of the old value, and PyTorch 0.9" in finding.cause) == (
        momentum == 0.1
    )


@pytest.mark.matrix
def test_running_statistics_that_were_not_carried_over_are_found():
    model, port = nn.BatchNorm1d(8), Normalised(0.9)
    model(F.softplus(torch.tensor(X.tolist())))
    model.eval(), port.eval()
    finding = only_finding(compared(lambda x: (model(x) + x).sin().mean(), model, nnx_loss, port, X), "not_carried")
    assert blames(finding) and sorted(finding.details["reference_weights"]) == ["running_mean", "running_var"]
