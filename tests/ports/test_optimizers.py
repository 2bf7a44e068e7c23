"""`gradguard.torch.compare_optimizers`: torch.optim against Optax."""

import copy
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from porting import array
from torch import nn, optim
from torch.optim import lr_scheduler

import gradguard as gg
from gradguard._delivery.deadline import current_deadline
from gradguard.torch import compare_optimizers, reference

X = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)
matrix = pytest.mark.matrix


def mlp():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    w1, b1, w2, b2 = map(array, module.parameters())
    return module, {"w1": w1.T, "b1": b1, "w2": w2.T, "b2": b2}


def loss(params, x):
    return jnp.mean((jnp.tanh(x @ params["w1"] + params["b1"]) @ params["w2"] + params["b2"] - 1) ** 2)


def original(module):
    return reference(lambda x: ((module(x) - 1) ** 2).mean(), module)


def run(make, optimizer, schedule=None, clip=None, steps=5):
    module, params = mlp()
    theirs = make(list(module.parameters()))
    options = {"scheduler": schedule and schedule(theirs), "before_step": clip and (lambda: clip(module.parameters()))}
    return compare_optimizers(original(module), loss, theirs, optimizer, steps=steps, **options)(params, X)


def check_of(report):
    return next(check for check in report.checks if check.name == "same steps")


def finding_of(report):
    (finding,) = [each for each in report.findings if each.details.get("pattern") == "optimizer"]
    assert finding.kind == "differs" and not report.ok and check_of(report).status == "failed"
    return finding


def settings_of(report):
    finding = finding_of(report)
    assert finding.details["confirmed"], finding.cause
    return {each["setting"] for each in finding.details["settings"]}


def assert_silent(report):
    assert not report.findings and check_of(report).status == "passed", report


def of(kind, *args, **options):
    return lambda parameters: kind(parameters, *args, **options)


def in_groups(kind, for_biases, **options):
    return lambda p: kind([{"params": p[::2]}, {"params": p[1::2], **for_biases}], **options)


def by_norm(limit):
    return {"clip": lambda parameters: nn.utils.clip_grad_norm_(parameters, limit)}


def by_value(limit):
    return {"clip": lambda parameters: nn.utils.clip_grad_value_(parameters, limit)}


def matrices(params):
    return jax.tree.map(lambda x: x.ndim > 1, params)


def split(for_matrices, for_biases):
    return optax.multi_transform({True: for_matrices, False: for_biases}, matrices)


def clip_as_torch(grads, _):
    return optax.tree.scale(jnp.minimum(1, 0.01 / (optax.tree.norm(grads) + 1e-6)), grads)


def warm_up_then_decay(theirs):
    parts = [lr_scheduler.LinearLR(theirs, 0.1, total_iters=2), lr_scheduler.ExponentialLR(theirs, 0.5)]
    return lr_scheduler.SequentialLR(theirs, parts, [2])


def cases(table, quick):
    return [pytest.param(*case, id=name, marks=() if name in quick else matrix) for name, case in table.items()]


COSINE = {"schedule": lambda theirs: lr_scheduler.CosineAnnealingLR(theirs, 10)}
WARM_UP = {"schedule": lambda theirs: lr_scheduler.LambdaLR(theirs, lambda step: step / 10)}
cosine, chain = optax.cosine_decay_schedule(0.1, 10), optax.chain
SGD, MOMENTUM, ADAM = of(optim.SGD, 0.1), of(optim.SGD, 0.1, 0.9), of(optim.Adam, 0.01)
RMSPROP = {"decay": 0.99, "eps_in_sqrt": False}
NO_BIAS_DECAY = in_groups(optim.AdamW, {"weight_decay": 0}, lr=0.01)

SAME = {
    "sgd": (SGD, optax.sgd(0.1), {}),
    "momentum": (MOMENTUM, optax.sgd(cosine, 0.9), COSINE),
    "nesterov": (of(optim.SGD, 0.1, 0.9, nesterov=True), optax.sgd(0.1, 0.9, True), {}),
    "adam": (ADAM, optax.adam(0.01), {"steps": 30}),
    "small rate": (of(optim.Adam, 1e-9), optax.adam(1e-9), {}),
    "fused": (of(optim.AdamW, 0.01, fused=True), optax.adamw(0.01, weight_decay=0.01), {}),
    "foreach": (of(optim.Adam, 0.01, foreach=True), optax.adam(0.01), {}),
    "tensor rate": (of(optim.Adam, torch.tensor(0.1)), optax.adam(cosine), COSINE),
    "coupled": (of(optim.Adam, 0.01, weight_decay=0.1), chain(optax.add_decayed_weights(0.1), optax.adam(0.01)), {}),
    "rmsprop": (of(optim.RMSprop, momentum=0.5), optax.rmsprop(0.01, momentum=0.5, **RMSPROP), {}),
    "centered": (of(optim.RMSprop, centered=True), optax.rmsprop(0.01, centered=True, **RMSPROP), {}),
    "adagrad": (of(optim.Adagrad, initial_accumulator_value=0.1), optax.adagrad(0.01, eps=0), {}),
    "adagrad from 0": (of(optim.Adagrad), optax.adagrad(0.01, 0.0, eps=0), {}),
    "adamax": (of(optim.Adamax), optax.adamax(0.002), {}),
    "adadelta": (of(optim.Adadelta), optax.adadelta(1.0), {}),
    "radam": (of(optim.RAdam), optax.radam(1e-3), {}),
    "amsgrad": (of(optim.Adam, 0.01, amsgrad=True), optax.amsgrad(0.01), {"steps": 1}),
    "injected": (of(optim.AdamW, 0.1), optax.inject_hyperparams(optax.adamw)(cosine, weight_decay=0.01), COSINE),
    "injected, no formula": (
        of(optim.RAdam, eps=0),
        optax.inject_hyperparams(optax.radam)(1e-3, eps=0.0),
        {"steps": 10},
    ),
    "float32": (of(optim.RMSprop, alpha=0.999), optax.rmsprop(0.01, jnp.float32(0.999), eps_in_sqrt=False), {}),
    "warm-up": (ADAM, optax.adam(optax.linear_schedule(0, 0.01, 10)), WARM_UP),
    "sequential": (
        SGD,
        optax.sgd(
            optax.join_schedules([optax.linear_schedule(0.01, 0.1, 2), optax.exponential_decay(0.1, 1, 0.5)], [2])
        ),
        {"schedule": warm_up_then_decay},
    ),
    "clipped": (MOMENTUM, chain(optax.clip_by_global_norm(0.01), optax.sgd(0.1, 0.9)), by_norm(0.01)),
    "clipped as torch": (SGD, chain(optax.stateless(clip_as_torch), optax.sgd(0.1)), by_norm(0.01)),
    "mask": (NO_BIAS_DECAY, optax.adamw(0.01, weight_decay=0.01, mask=matrices), {}),
    "groups": (in_groups(optim.Adam, {"lr": 0.1}, lr=0.01), split(optax.adam(0.01), optax.adam(0.1)), {}),
    "frozen": (lambda p: optim.SGD(p[::2], 0.1), split(optax.sgd(0.1), optax.set_to_zero()), {}),
    "dampened": (
        of(optim.SGD, 0.1, 0.9, 0.25),
        chain(optax.scale_by_schedule(lambda count: jnp.where(count, 0.75, 1.0)), optax.sgd(0.1, 0.9)),
        {},
    ),
}
OTHER = {
    "rate": (ADAM, optax.adam(0.03), {}, "rate"),
    "sign": (ADAM, chain(optax.scale_by_adam(), optax.scale(0.01)), {}, "rate"),
    "adamw's defaults": (of(optim.AdamW, 0.01), optax.adamw(0.01), {}, "weight_decay"),
    "rmsprop's defaults": (of(optim.RMSprop), optax.rmsprop(0.01), {}, "b2 eps_in_root"),
    "adagrad's defaults": (of(optim.Adagrad), optax.adagrad(0.01), {}, "eps eps_in_root initial_accumulator"),
    "all at once": (of(optim.AdamW), optax.adamw(3e-4, 0.8, 0.95, 1e-6), {}, "rate b1 b2 eps weight_decay"),
    "injected": (ADAM, optax.inject_hyperparams(optax.adam)(0.01, b2=0.98), {}, "b2"),
    "eps": (ADAM, optax.adam(0.01, eps=1e-7), {}, "eps"),
    "eps_root": (ADAM, optax.adam(0.01, eps_root=1e-8), {}, "eps_root"),
    "decoupled": (of(optim.Adam, 0.01, weight_decay=0.1), optax.adamw(0.01, weight_decay=0.1), {}, "decoupled"),
    "coupled": (of(optim.AdamW, 0.01), chain(optax.add_decayed_weights(0.01), optax.adam(0.01)), {}, "decoupled"),
    "only Optax decays": (ADAM, optax.adamw(0.01), {}, "weight_decay"),
    "only PyTorch decays": (of(optim.SGD, 0.1, 0.9, weight_decay=5e-4), optax.sgd(0.1, 0.9), {}, "weight_decay"),
    "momentum": (MOMENTUM, optax.sgd(0.1), {}, "momentum"),
    "nesterov": (SGD, optax.sgd(0.1, 0.8, True), {}, "momentum nesterov"),
    "nadam": (ADAM, optax.nadam(0.01), {}, "nesterov"),
    "dampening": (of(optim.SGD, 0.1, 0.9, 0.25), optax.sgd(0.1, 0.9), {}, "dampening"),
    "maximize": (of(optim.SGD, 0.01, maximize=True), optax.sgd(0.01), {}, "maximize"),
    "amsgrad": (of(optim.Adam, 0.01, amsgrad=True), optax.amsgrad(0.01), {}, "amsgrad"),
    "centered": (of(optim.RMSprop, centered=True), optax.rmsprop(0.01, **RMSPROP), {}, "centered"),
    "adamax": (of(optim.Adamax), optax.adamax(0.002, b1=0.8), {}, "b1"),
    "adadelta": (of(optim.Adadelta), optax.adadelta(1.0, rho=0.95), {}, "b2"),
    "no formula": (of(optim.RAdam), optax.radam(2e-3), {}, "rate"),
    "momentum with a schedule": (
        of(optim.RMSprop, 0.1, momentum=0.9),
        optax.rmsprop(cosine, momentum=0.9, **RMSPROP),
        COSINE,
        "rate_in_momentum",
    ),
    "ahead": (ADAM, optax.adam(lambda count: (count + 1) / 1000), WARM_UP, "schedule_ahead"),
    "behind": (SGD, optax.sgd(lambda count: cosine(jnp.maximum(count - 1, 0))), COSINE, "schedule_behind"),
    "schedule": (MOMENTUM, optax.sgd(optax.cosine_decay_schedule(0.1, 20), 0.9), COSINE, "schedule"),
    "only Optax clips": (SGD, chain(optax.clip_by_global_norm(0.5), optax.sgd(0.1)), {}, "clipping"),
    "only PyTorch clips": (ADAM, optax.adam(0.01), by_norm(0.5), "clipping"),
    "by value": (SGD, chain(optax.clip_by_global_norm(0.1), optax.sgd(0.2)), by_value(0.1), "clipping rate"),
    "always clipped": (
        of(optim.Adam, 0.01, eps=1e-6),
        chain(optax.clip_by_global_norm(0.01), optax.adam(0.001, eps=1e-5)),
        by_norm(0.01),
        "eps rate",
    ),
    "clipped alike": (ADAM, chain(optax.clip_by_global_norm(0.01), optax.adamw(0.01)), by_norm(0.01), "weight_decay"),
    "groups": (in_groups(optim.Adam, {"lr": 0.1}, lr=0.01), optax.adam(0.01), {}, "rate"),
    "frozen in PyTorch": (lambda p: optim.SGD(p[::2], 0.1), optax.sgd(0.1), {}, "frozen"),
    "frozen in Optax": (SGD, split(optax.sgd(0.1), optax.set_to_zero()), {}, "frozen"),
}


@pytest.mark.parametrize("make, optimizer, options", cases(SAME, {"injected", "clipped", "mask"}))
def test_equivalent_optimizers_are_silent(make, optimizer, options):
    assert_silent(run(make, optimizer, **options))


@pytest.mark.parametrize(
    "make, optimizer, options, expected",
    cases(OTHER, {"rmsprop's defaults", "all at once", "ahead", "only Optax clips"}),
)
def test_the_settings_that_differ_are_named(make, optimizer, options, expected):
    report = run(make, optimizer, **options)
    assert settings_of(report) == set(expected.split())
    assert gg.Report.from_json(report.to_json()).findings[0].details == report.findings[0].details


def test_a_setting_is_not_put_down_to_the_leaves_where_it_shows_most():
    finding = finding_of(run(ADAM, optax.adam(0.01, eps=1e-7)))
    assert len(finding.leaves) < 4 and "The epsilon is 1e-07 in Optax" in finding.cause


@matrix
def test_a_scale_that_is_held_as_its_distance_from_one():
    torch.manual_seed(0)
    layer = nn.Linear(4, 8)
    layer.bias.data += 1
    params = {"w": array(layer.weight), "scale": array(layer.bias) - 1}
    model = reference(lambda x: (x @ layer.weight.T * layer.bias).tanh().mean(), layer)
    port = lambda params, x: jnp.tanh(x @ params["w"].T * (1 + params["scale"])).mean()
    compare = compare_optimizers(model, port, optim.AdamW(layer.parameters()), optax.adamw(1e-3, weight_decay=0.01))
    assert settings_of(compare(params, X)) == {"offset"}


def test_a_missing_mask_names_its_leaves():
    finding = finding_of(run(NO_BIAS_DECAY, optax.adamw(0.01, weight_decay=0.01)))
    leaves = ["params['b1']", "params['b2']"]
    assert finding.leaves == leaves and finding.details["first_step"] == 1 and "mask" in finding.fix
    assert finding.details["settings"] == [
        {"setting": "weight_decay", "reference": 0, "candidate": 0.01, "leaves": leaves}
    ]


@pytest.mark.parametrize(
    "make, optimizer",
    cases(
        {
            "lion": (ADAM, optax.lion(0.01)),
            "lamb": (ADAM, optax.lamb(0.01, eps=1e-8)),
            "sgd": (ADAM, optax.sgd(0.01)),
            "blocks": (SGD, chain(optax.clip_by_block_rms(0.01), optax.sgd(0.1))),
        },
        {"lamb"},
    ),
)
def test_no_cause_is_given_for_another_algorithm(make, optimizer):
    details = finding_of(run(make, optimizer)).details
    assert not details["confirmed"] and not details["settings"] and len(details["unexplained"]) == 4


def test_no_cause_is_given_after_one_step():
    finding = finding_of(run(MOMENTUM, optax.sgd(0.1, 0.9, nesterov=True), steps=1))
    assert not finding.details["settings"] and "at least 3 steps" in finding.fix


def test_the_check_is_skipped_if_the_models_differ():
    module, params = mlp()
    doubled = lambda params, x: 2 * loss(params, x)
    report = compare_optimizers(original(module), doubled, SGD(module.parameters()), optax.sgd(0.1))(params, X)
    assert not report.ok and check_of(report).status == "skipped" and "models" in check_of(report).note


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("rate, note", [(0.0, "neither"), (1e200, "NaN or infinite")])
def test_steps_that_show_nothing_are_no_pass(rate, note):
    report = run(of(optim.SGD, rate), optax.sgd(rate))
    assert check_of(report).status == "skipped" and note in check_of(report).note
    assert not report.ok and [each.kind for each in report.findings] == ["unverified"]


@matrix
@pytest.mark.parametrize(
    "optimizer, options, note",
    [
        (optax.sgd(0.1), by_norm(100), "never changed the gradients"),
        (optax.sgd(cosine), COSINE, "still changing"),
        (optax.sgd(0.1), {"schedule": lambda theirs: lr_scheduler.StepLR(theirs, 30)}, "later steps"),
    ],
)
def test_a_pass_says_what_it_did_not_see(optimizer, options, note):
    report = run(SGD, optimizer, **options)
    assert_silent(report)
    assert note in check_of(report).note


@pytest.mark.parametrize(
    "theirs, own", [(10_000, None), *(pytest.param(*x, marks=matrix) for x in [(10_000, 5000), (None, 8000)])]
)
def test_a_long_schedule_is_not_taken_for_a_shift_or_a_rate(theirs, own):
    schedule = theirs and (lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, theirs))
    report = run(ADAM, optax.adam(optax.cosine_decay_schedule(0.01, own) if own else 0.01), schedule)
    assert settings_of(report) == {"schedule"} and "0.0099999" in finding_of(report).cause


@matrix
@pytest.mark.parametrize("clip", [optax.clip(0.1), optax.clip_by_global_norm(0.25)])
def test_another_clipping_is_to_be_replaced(clip):
    fix = finding_of(run(SGD, chain(clip, optax.sgd(0.1)), **by_norm(0.5))).fix
    assert fix.startswith("Replace optax.clip") and fix.endswith("with optax.clip_by_global_norm(0.5).")


@matrix
@pytest.mark.parametrize("setting", ["rate", "weight_decay", "frozen"])
def test_a_setting_of_one_of_several_stacked_layers(setting):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Tanh(), nn.Linear(4, 4, bias=False))
    module[0].requires_grad_(setting != "frozen")
    first = {"rate": {"lr": 0.05}, "weight_decay": {"weight_decay": 0.1}, "frozen": {}}[setting]
    theirs = optim.SGD([{"params": [module[0].weight], **first}, {"params": [module[2].weight]}], 0.1)
    port = lambda w, x: jnp.mean((jnp.tanh(x @ w[0].T) @ w[1].T - 1) ** 2)
    stacked = jnp.stack([array(each) for each in module.parameters()])
    compare = lambda optimizer: compare_optimizers(original(module), port, theirs, optimizer)(stacked, X)
    finding = finding_of(compare(optax.sgd(0.1)))
    assert [(each["setting"], len(each["parts"])) for each in finding.details["settings"]] == [(setting, 1)]
    assert "only the part" in finding.cause and "0.weight" in finding.cause and "multi_transform" not in finding.fix
    if setting != "weight_decay":
        factors = np.array([0.5 * (setting == "rate"), 1], np.float32)[:, None, None]
        assert_silent(compare(chain(optax.sgd(0.1), optax.stateless(lambda updates, _: factors * updates))))


def with_frozen_biases(optimizer, **options):
    return run(lambda p: ADAM([x.requires_grad_(x.ndim > 1) for x in p]), optimizer, **options)


def test_weights_that_both_sides_freeze():
    clipped = chain(optax.clip_by_global_norm(0.1), optax.adam(0.01))
    report = with_frozen_biases(split(clipped, optax.set_to_zero()), **by_norm(0.1))
    assert not report.findings and all(check.status == "passed" for check in report.checks), report


@matrix
def test_frozen_weights_that_count_in_the_norm_or_move():
    optimizer = chain(optax.clip_by_global_norm(0.1), split(optax.adam(0.01), optax.set_to_zero()))
    report = with_frozen_biases(optimizer, **by_norm(0.1))
    assert len(report.findings) == 1 and "norm over other weights" in finding_of(report).cause
    report = with_frozen_biases(optax.adam(0.01))
    assert settings_of(report) == {"frozen"} and any("only in JAX" in each.title for each in report.findings)


@pytest.mark.parametrize("ending", ["normally", "exception", "deadline"])
def test_everything_is_left_as_it_was(ending):
    module, params = mlp()
    module.unused = nn.Parameter(torch.ones(3))
    theirs = optim.Adagrad(module.parameters(), torch.tensor(0.1), initial_accumulator_value=0.1)
    scheduler = warm_up_then_decay(theirs)
    for parameter in module.parameters():
        parameter.grad = torch.ones_like(parameter)
    pending, calls = module(torch.tensor(X)).sum(), []

    def before_step():
        calls.append(torch.rand(()))
        assert module.unused.grad is None
        if len(calls) == 4 and ending == "exception":
            raise RuntimeError("from before_step")
        if len(calls) == 4 and ending == "deadline":
            current_deadline().end = time.monotonic()

    def snapshot():
        gradients = [parameter.grad for parameter in module.parameters()]
        states = module.state_dict(), theirs.state_dict(), scheduler.state_dict(), list(vars(theirs))
        return repr((states, gradients, torch.get_rng_state().tolist(), torch.get_default_dtype()))

    before = snapshot()
    compare = compare_optimizers(
        original(module), loss, theirs, optax.adagrad(0.1), scheduler=scheduler, before_step=before_step
    )
    try:
        assert not compare(params, X).ok
    except RuntimeError:
        assert ending == "exception"
    assert len(calls) == (5 if ending == "normally" else 4) and snapshot() == before
    pending.backward()


def test_what_cannot_be_compared_is_refused():
    module, params = mlp()

    def refused(error, text, theirs, optimizer=None, **options):
        with pytest.raises(error, match=text):
            compare_optimizers(original(module), loss, theirs, optimizer or optax.sgd(0.1), **options)(params, X)

    fresh, used = SGD(module.parameters()), MOMENTUM(module.parameters())
    used.state[module[0].bias]["momentum_buffer"] = torch.ones(8)
    refused(ValueError, "taken steps", used)
    refused(ValueError, "none of the weights", SGD(copy.deepcopy(module).parameters()))
    refused(TypeError, "closure", optim.LBFGS(module.parameters()))
    refused(TypeError, "nothing further", fresh, optax.polyak_sgd())
    refused(TypeError, "Optax transformation", fresh, optax.adam)
    refused(TypeError, "torch.optim.Optimizer", optax.sgd(0.1), fresh)
    refused(TypeError, "metric", fresh, scheduler=lr_scheduler.ReduceLROnPlateau(fresh))
    refused(ValueError, "another PyTorch optimizer", fresh, scheduler=lr_scheduler.StepLR(used, 1))
    refused(ValueError, "positive", fresh, steps=0)


@pytest.mark.parametrize("library", ["equinox", "nnx"])
def test_models_of_libraries(library):
    module, params = mlp()
    if library == "equinox":
        model = eqx.nn.MLP(4, 1, 8, 1, jnp.tanh, key=jax.random.key(0))
        values = params["w1"].T, params["b1"], params["w2"].T, params["b2"]
        model = eqx.tree_at(lambda m: [x for each in m.layers for x in (each.weight, each.bias)], model, values)
    else:
        model = nnx.Sequential(nnx.Linear(4, 8, rngs=nnx.Rngs(0)), jnp.tanh, nnx.Linear(8, 1, rngs=nnx.Rngs(0)))
        for i, layer in enumerate(model.layers[::2], 1):
            layer.kernel[...], layer.bias[...] = params[f"w{i}"], params[f"b{i}"]
    port = lambda model, x: jnp.mean((jax.vmap(model)(x) - 1) ** 2)
    theirs = NO_BIAS_DECAY(list(module.parameters()))
    compare = lambda **mask: compare_optimizers(
        original(module), port, theirs, optax.adamw(0.01, weight_decay=0.01, **mask)
    )
    assert_silent(compare(mask=matrices)(model, X))
    assert all("bias" in leaf for leaf in finding_of(compare()(model, X)).leaves)


@pytest.mark.parametrize("second_is_zero", [False, pytest.param(True, marks=matrix)])
def test_two_biases_held_as_one_sum(second_is_zero):
    torch.manual_seed(0)
    cell = nn.RNNCell(4, 8)
    cell.bias_hh.data *= not second_is_zero
    params = {"i": array(cell.weight_ih), "h": array(cell.weight_hh), "b": array(cell.bias_ih + cell.bias_hh)}

    def port(params, x):
        first = jnp.tanh(x @ params["i"].T + params["b"])
        return jnp.tanh(x @ params["i"].T + first @ params["h"].T + params["b"]).mean()

    model = reference(lambda x: cell(x, cell(x)).mean(), cell)
    report = compare_optimizers(model, port, ADAM(cell.parameters()), optax.adam(0.01))(params, X)
    assert settings_of(report) == {"one_bias"} and finding_of(report).leaves == ["params['b']"]
    without_second = ADAM([cell.weight_ih, cell.weight_hh, cell.bias_ih])
    assert_silent(compare_optimizers(model, port, without_second, optax.adam(0.01))(params, X))


@matrix
def test_complex_weights():
    torch.manual_seed(0)
    layer = nn.Linear(4, 8, bias=False, dtype=torch.complex64)
    model = reference(lambda x: (layer(x + 1j) - 1).abs().mean(), layer)
    port = lambda w, x: jnp.abs((x + 1j) @ w - 1).mean()
    compare = lambda optimizer: compare_optimizers(model, port, ADAM(layer.parameters()), optimizer)(
        array(layer.weight).T, X
    )
    assert settings_of(compare(optax.adam(0.01))) == {"unconjugated", "complex_modulus"}
    conjugate = optax.stateless(lambda grads, _: jax.tree.map(jnp.conj, grads))
    report = compare(chain(conjugate, optax.contrib.split_real_and_imaginary(optax.adam(0.01))))
    assert report.ok and check_of(report).status == "passed"


@matrix
def test_an_embedding_with_sparse_gradients_and_a_frozen_scale():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Embedding(500, 8, sparse=True), nn.Linear(8, 2, bias=False).requires_grad_(False))
    params = {"table": array(module[0].weight), "fixed": array(module[1].weight)}
    port = lambda params, ids: (jnp.tanh(params["table"][ids] @ jax.lax.stop_gradient(params["fixed"]).T).mean(), ids)
    model = reference(lambda ids: (module(ids).tanh().mean(), ids), module)
    optimizer = chain(optax.add_decayed_weights(0.01), optax.sgd(0.1))
    report = compare_optimizers(model, port, SGD(module.parameters()), optimizer, has_aux=True)(params, jnp.arange(5))
    assert settings_of(report) == {"weight_decay", "frozen"} and "sample" in finding_of(report).cause


def test_a_leaf_that_the_loss_never_uses_has_a_gradient_of_zero():
    module, params = mlp()
    params["spare"] = jnp.ones(2)
    compared = lambda optimizer: compare_optimizers(
        original(module), loss, optim.AdamW(module.parameters(), 0.01, weight_decay=0.1), optimizer
    )(params, X)
    assert_silent(compared(optax.adamw(0.01, weight_decay=0.1)))
    assert settings_of(compared(optax.adamw(0.01, weight_decay=0.2))) == {"weight_decay"}
