"""Running the PyTorch model: in 64 bits, on what the candidate gets, and without a trace."""

import random
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from porting import array, assert_same_model, compared, dense, normal, only_finding, params_of, seeded
from support import blames, further
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradguard as gg
from gradguard.torch import reference

X = normal(6, 4)


def linear():
    return seeded(lambda: nn.ModuleDict({"a": nn.Linear(4, 8)}))


def tanh_loss(params, x):
    return jnp.tanh(dense(params, "a", x)).mean()


class Stateful(nn.Module):
    """Changes all that a forward pass can."""

    def __init__(self):
        super().__init__()
        self.a, self.norm = nn.Linear(4, 8), nn.BatchNorm1d(8)
        self.calls, self.cache, self.seen = torch.zeros((), dtype=torch.long), None, []
        self.generator = torch.Generator().manual_seed(1)

    def forward(self, x):
        self.calls += 1
        self.cache = torch.arange(8) / 7
        self.seen.append(random.random() + np.random.random())
        self.register_buffer("late", torch.rand(2, generator=self.generator))
        self.a.weight.data.mul_(0.5)
        x = F.dropout(self.norm(self.a(x.mul_(2))), 0.5)
        self.eval()
        return x


def everything_of(model):
    states = [torch.get_rng_state(), model.generator.get_state(), torch.tensor(np.random.get_state()[1].astype(int))]
    tensors = [*model.state_dict().values(), model.calls, model.a.weight.grad, *states]
    plain = [model.cache, list(model.seen), model.training, model.a.bias.grad, torch.get_default_dtype()]
    return [(x.dtype, x.tolist()) for x in tensors], plain, random.getstate(), np.random.get_state()[2], [*vars(model)]


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_and_the_random_state_are_left_as_they_were(fails, as_for_users):
    model = seeded(Stateful)
    model.a.weight.grad = torch.ones(8, 4)
    before, storage, x = everything_of(model), model.a.weight.data_ptr(), np.array(X)

    def torch_loss(x):
        y = model(x)
        if fails and y.dtype == torch.float64:
            raise RuntimeError("no kernel for Double")
        return y.square().mean()

    report = gg.compare(reference(torch_loss, model), tanh_loss)(params_of(model), x)
    assert everything_of(model) == before and model.a.weight.data_ptr() == storage
    assert not report.ok and ("no kernel for Double" in str(report)) == fails
    np.testing.assert_array_equal(x, X)


def test_the_weights_are_back_when_time_runs_out(settings):
    model = linear()

    def torch_loss(x):
        for _ in range(1000 if x.dtype == torch.float64 else 0):
            time.sleep(0.3)
            x = x + 0
        return model.a(x).tanh().mean()

    settings(time_budget=1.5)
    report = gg.compare(reference(torch_loss, model), tanh_loss)(params_of(model), X)
    assert "time budget" in str(report) and model.a.weight.dtype == torch.get_default_dtype() == torch.float32


def test_casts_tables_and_closed_over_tensors_are_in_64_bits():
    model, shift, table = linear(), torch.linspace(0.1, 0.9, 8), np.linspace(1, 2, 8, dtype=np.float32)
    penalised = list(model.parameters())

    def torch_loss(x):
        y = F.softmax(model.a(x).half().float() + shift, -1, dtype=torch.float32) * torch.from_numpy(table)
        out = torch.zeros(6, 8, dtype=torch.float32)
        out[:, :] = F.rms_norm(y, [8])
        return out.square().cumsum(1).mean() + 0.1 * sum(p.square().sum() for p in penalised)

    def loss(params, x):
        y = jax.nn.softmax(dense(params, "a", x) + array(shift)) * table
        y = y * jax.lax.rsqrt(jnp.mean(y**2, -1, keepdims=True) + 2.0**-23)
        return jnp.cumsum(y**2, 1).mean() + 0.1 * sum(jnp.sum(p**2) for p in params.values())

    report = compared(torch_loss, model, loss, params_of(model), X)
    assert_same_model(report)
    assert float(report.checks[1].note.split()[-1]) < 1e-13


def test_the_batch_keeps_its_structure_and_aux_and_inputs_are_compared():
    model = linear()

    def torch_loss(batch, name, *, scale):
        assert batch["y"].dtype == torch.int64 and name == "train"
        logits = model.a(batch["x"]) * scale
        return F.cross_entropy(logits, batch["y"]), {"best": logits.argmax(-1), "logits": logits}

    def loss(params, batch, name, *, scale, sign=1):
        logits = dense(params, "a", batch["x"]) * scale
        picked = jnp.take_along_axis(jax.nn.log_softmax(logits), jnp.arange(6)[:, None], 1)
        return -picked.mean(), {"best": logits.argmax(-1), "logits": sign * logits}

    run = lambda loss: gg.compare(reference(torch_loss, model), loss, has_aux=True)
    args = params_of(model), {"x": X, "y": jnp.arange(6)}, "train"
    assert_same_model(run(loss)(*args, scale=2.0))
    report = run(lambda *args, scale: loss(*args, scale=scale, sign=-1))(*args, scale=2.0)
    assert report.findings[0].leaves == ["output[1]['logits']"]


@pytest.mark.parametrize("argnums", [1, further((0, 1))])
def test_the_gradient_of_an_input_is_compared(argnums):
    model = linear()
    torch_loss = lambda x: model.a(x).tanh().mean()
    assert_same_model(compared(torch_loss, model, tanh_loss, params_of(model), X, argnums=argnums))

    def stopped(params, x):
        x = jax.lax.stop_gradient(x)  # culprit
        return tanh_loss(params, x)

    (finding,) = compared(torch_loss, model, stopped, params_of(model), X, argnums=argnums).findings
    assert blames(finding) and finding.leaves == ["the gradient of x"]


def test_plain_functions_and_outputs_are_compared():
    gg.testing.assert_equivalent(reference(lambda x: x.logsumexp(1).sum()), lambda x: jax.nn.logsumexp(x, 1).sum(), X)
    with pytest.raises(AssertionError, match="another variance"):
        gg.testing.assert_equivalent(reference(lambda x: x.std(1)), lambda x: x.std(1), X, argnums=None)


@pytest.mark.matrix
@pytest.mark.parametrize("name", ["hard_sigmoid", "hard_swish", "selu", "celu", "mish", "softplus", "log_sigmoid"])
def test_an_activation_has_no_constant_of_float32(name):
    original, port = getattr(F, name.replace("_", "")), getattr(jax.nn, name)
    assert_same_model(compared(lambda x: original(3 * x).sum(), None, lambda x: port(3 * x).sum(), X))


def test_a_port_in_bfloat16_is_the_same_model():
    model = linear()
    params = jax.tree.map(lambda x: x.astype(jnp.bfloat16), params_of(model))
    report = compared(lambda x: model.a(x).tanh().mean(), model, tanh_loss, params, X.astype(jnp.bfloat16))
    assert_same_model(report)


@pytest.mark.matrix
@pytest.mark.parametrize("wrap", [torch.compile, getattr(torch.jit, "script", nn.Module.eval), nn.Module.double])
def test_compiled_and_wide_modules_are_run(wrap):
    layer = wrap(linear().a)
    assert_same_model(compared(lambda x: layer(x).tanh().mean(), layer, tanh_loss, params_of(linear()), X))


def test_a_convention_is_found_inside_a_checkpoint():
    model = linear()
    torch_loss = lambda x: checkpoint(lambda x: F.gelu(model.a(x)), x, use_reentrant=False).mean()
    loss = lambda params, x: jax.nn.gelu(dense(params, "a", x)).mean()
    assert (
        "all results agree" in only_finding(compared(torch_loss, model, loss, params_of(model), X), "convention").cause
    )


def test_bad_input_is_named():
    model = linear()
    compare = lambda torch_loss, module=model: gg.compare(reference(torch_loss, module), tanh_loss)(params_of(model), X)
    with pytest.raises(TypeError, match=r"reference\(loss, module\)"):
        reference(model, lambda x: x)
    with pytest.raises(TypeError, match=r"scalar tensor.*shape \(6, 8\).*argnums=None"):
        compare(model.a)
    with pytest.raises(TypeError, match="after the first"):
        compare(lambda params, x: x.sum())
    with pytest.raises(ValueError, match="has no values yet"):
        compare(lambda x: x.sum(), nn.LazyLinear(3))
    with pytest.raises(TypeError, match="comes first"):
        gg.compare(tanh_loss, reference(lambda x: x.sum()))
    with pytest.raises(TypeError, match="can't hold PyTorch's tensors"):
        gg.compare(reference(lambda x: x.sum(), model), tanh_loss)(model.state_dict(), X)
    with pytest.raises(ValueError, match=r"calls backward\(\)"):
        compare(lambda x: model.a(x).sum().backward())


def dropped(key, x, rate=0.5):
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)  # culprit


@pytest.mark.parametrize("in_jax, in_torch", [(False, True), (True, False), (True, True)])
def test_dropout_is_told_as_that(in_jax, in_torch):
    model = seeded(lambda: nn.ModuleDict({"a": nn.Linear(4, 8), "drop": nn.Dropout(0.5)})).train(in_torch)

    def loss(params, x, key):
        h = dense(params, "a", x)
        return jnp.tanh(dropped(key, h) if in_jax else h).mean()

    torch_loss = lambda x, key: model.drop(model.a(x)).tanh().mean()
    report = compared(torch_loss, model, loss, params_of(model), X, jax.random.key(0))
    finding = only_finding(report, "random", "warning" if in_jax and in_torch else "error")
    assert "all results agree" in finding.cause and blames(finding) == in_jax
    assert finding.details.get("reference_module") == ("drop" if in_torch else None)


@pytest.mark.matrix
def test_another_dropout_rate_shows_with_the_draws_held():
    model = linear()
    loss = lambda params, x: jnp.tanh(dropped(jax.random.key(0), dense(params, "a", x), 0.1)).mean()
    report = compared(lambda x: F.dropout(model.a(x), 0.2).tanh().mean(), model, loss, params_of(model), X)
    assert not report.ok and "they still differ" in str(report)


@pytest.mark.parametrize("in_jax", [True, further(False)])
def test_draws_that_cannot_be_held_get_no_line_blamed(in_jax):
    model = linear()
    steps = lambda: jax.random.randint(jax.random.key(0), (6, 1), 0, 100) if in_jax else 0
    torch_loss = lambda x: model.a(x + torch.randint(0, 100, (6, 1))).tanh().mean()
    report = compared(torch_loss, model, lambda params, x: tanh_loss(params, x + steps()), params_of(model), X)
    finding = only_finding(report, "random")
    assert finding.kind == ("unverified" if in_jax else "differs") and "was not compared" in finding.cause


@pytest.mark.matrix
def test_a_mask_of_another_shape_is_pointed_out():
    model = linear()
    loss = lambda params, x: jnp.mean(dense(params, "a", x) * dropped(jax.random.key(0), jnp.ones(8)))
    report = compared(lambda x: F.dropout(model.a(x)).mean(), model, loss, params_of(model), X)
    assert "The port draws 8 and PyTorch 48" in only_finding(report, "random", "warning").cause
