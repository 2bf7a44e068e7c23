"""Runs whose loss rises slowly and stays finite, healthy and not. All are model-written and model-labelled.

`benchmarks/origins.py` runs each on several seeds.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from watch.runs import Run, classification, cross_entropy, fitting, layers, listed_in, mlp, regression, squared_error

DIVERGING, RISING = {}, {}


def grown(feeds, *leaves):
    """The origin of a slow divergence. Any of `leaves` may be named first."""
    return {"kind": "drift", "leaves": [f"state['params']{leaf}" for leaf in leaves], "feeds": feeds}


def is_right(origin, expected):
    feeds = origin.get("activation", {}).get("kind")
    return origin["kind"] == "drift" and origin["leaves"][0] in expected["leaves"] and feeds == expected["feeds"]


def matrices(seed, **shapes):
    rng = np.random.default_rng(seed)
    return {name: jnp.float32(rng.normal(size=shape) / shape[-2] ** 0.5) for name, shape in shapes.items()}


def norm(x):
    return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6)


def unit(x):
    return norm(x) / x.shape[-1] ** 0.5


def growing(rate, *names):
    """Weight decay with the wrong sign, as when it is chained after the learning rate."""
    return optax.add_decayed_weights(rate, mask=lambda params: {name: name in names for name in params})


def cooling(rate, steps=150, floor=0.01):
    return optax.adam(optax.cosine_decay_schedule(rate, steps, floor))


def attention_loss(params, tokens):
    h = norm(params["embed"][tokens[:, :-1]])
    scores = jnp.einsum("bqd,bkd->bqk", h @ params["query"], h @ params["key"]) / 4
    weights = jax.nn.softmax(jnp.where(jnp.tri(h.shape[1], dtype=bool), scores, -1e9))
    logits = (h + weights @ h @ params["value"]) @ params["head"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def attention_model(seed):
    return matrices(seed, embed=(16, 16), query=(16, 8), key=(16, 8), value=(16, 16), head=(16, 16))


def topics(seed, share=lambda index: 0.8):
    def batch(index):
        rng = np.random.default_rng([seed, index])
        is_topic = rng.random((32, 25)) < share(index)
        return np.int32(np.where(is_topic, rng.integers(16, size=(32, 1)), rng.integers(16, size=(32, 25))))

    return batch


def overlapping_classes(seed, rows=256, spread=lambda index: 2.0):
    def blur(index, batch, rng):
        batch["x"] += np.float32(spread(index) * rng.normal(size=batch["x"].shape))

    return classification(seed, blur, rows)


@listed_in(DIVERGING)
def attention_logits_grow(seed):
    optimizer = optax.chain(cooling(2e-2), growing(0.01, "query", "key"))
    origin = grown("attention", "['query']", "['key']")
    return fitting(attention_loss, optimizer, attention_model(seed), topics(seed), 450, origin)


@listed_in(DIVERGING)
def attention_logits_grow_in_scanned_layers_as_the_rate_warms_up(seed):
    def loss(params, tokens):
        def block(h, layer):
            q, k, v = ((norm(h) @ layer[name]).reshape(*h.shape[:2], 2, 8) for name in ("query", "key", "value"))
            return h + jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(h.shape), None

        h, _ = jax.lax.scan(block, params["embed"][tokens[:, :-1]], params["blocks"])
        return optax.softmax_cross_entropy_with_integer_labels(norm(h) @ params["head"], tokens[:, 1:]).mean()

    params = matrices(seed, embed=(16, 16), head=(16, 16))
    params["blocks"] = matrices(seed + 1, query=(2, 16, 16), key=(2, 16, 16), value=(2, 16, 16))
    labels = {"embed": "rest", "head": "rest", "blocks": {"query": "fast", "key": "fast", "value": "rest"}}
    rates = {"rest": optax.adam(1e-2), "fast": optax.adam(optax.linear_schedule(1e-2, 0.6, 300, 100))}
    origin = grown("attention", "['blocks']['query']", "['blocks']['key']")
    return fitting(loss, optax.partition(rates, labels), params, topics(seed), 600, origin)


@listed_in(DIVERGING)
def output_logits_grow(seed):
    def loss(params, batch):
        logits = norm(jnp.tanh(batch["x"] @ params["hidden"])) @ params["head"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()

    optimizer = optax.chain(cooling(1e-2, 100), growing(0.006, "head"))
    params = matrices(seed, hidden=(8, 16), head=(16, 5))
    return fitting(loss, optimizer, params, overlapping_classes(seed), 400, grown("softmax", "['head']"))


@listed_in(DIVERGING)
def all_weights_grow_behind_gelu_silu_and_a_soft_cap(seed):
    """Each has a tanh or a sigmoid inside, whose inputs grow too. But it is the logits that do the harm."""

    def loss(params, batch):
        hidden = jax.nn.softplus(jax.nn.silu(jax.nn.gelu(batch["x"] @ params["first"]) @ params["second"]))
        logits = 30 * jnp.tanh(hidden @ params["head"] / 30)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()

    params = matrices(seed, first=(8, 16), second=(16, 16), head=(16, 5))
    optimizer = optax.chain(cooling(2e-2, 100), growing(0.003, *params))
    origin = grown("softmax", "['first']", "['second']", "['head']")
    return fitting(loss, optimizer, params, overlapping_classes(seed), 400, origin)


@listed_in(DIVERGING)
def output_logits_drift_until_bfloat16_rounds_them(seed):
    """A term that should be a z-loss lacks its square, and pushes all logits down."""

    def loss(params, batch):
        logits = jnp.float32(jnp.bfloat16(jnp.tanh(batch["x"] @ params["hidden"]) @ params["head"] + params["bias"]))
        value = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()
        return value + jnp.mean(params["bias"] - jax.lax.stop_gradient(params["bias"]))

    params = matrices(seed, hidden=(8, 16), head=(16, 5)) | {"bias": jnp.zeros(5)}
    rates = {"rest": optax.adam(1e-2), "bias": optax.sgd(5.0)}
    optimizer = optax.partition(rates, {"hidden": "rest", "head": "rest", "bias": "bias"})
    return fitting(loss, optimizer, params, overlapping_classes(seed), 900, grown("softmax", "['bias']"))


@listed_in(DIVERGING)
def router_logits_grow(seed):
    def mixture(params, x):
        gates = jax.nn.softmax(x @ params["router"])
        return jnp.einsum("be,bd,de->b", gates, x, params["experts"])

    teacher, data = matrices(seed + 1, router=(8, 4), experts=(8, 4)), regression(seed, rows=128)

    def loss(params, batch):
        return jnp.mean((mixture(params, batch["x"]) - mixture(teacher, batch["x"]) - 0.1 * batch["y"]) ** 2)

    optimizer = optax.chain(cooling(3e-2), growing(0.008, "router"))
    params = matrices(seed, router=(8, 4), experts=(8, 4))
    return fitting(loss, optimizer, params, data, 400, grown("softmax", "['router']"))


def cosine_model(seed, scaled, start, push, steps):
    """A classifier on cosines, whose temperature is pushed one way by a term that the returned loss doesn't show."""

    def loss(params, batch):
        features, classes = unit(batch["x"] @ params["project"]), unit(params["classes"]).T
        logits = scaled(features, classes, jax.lax.stop_gradient(params["t"]))
        value = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()
        return value - push * (params["t"] - jax.lax.stop_gradient(params["t"]))

    params = matrices(seed, project=(8, 8), classes=(5, 8)) | {"t": jnp.float32(start)}
    optimizer = optax.partition(
        {"w": cooling(3e-2, floor=0), "t": optax.sgd(1.0)}, {"project": "w", "classes": "w", "t": "t"}
    )
    return fitting(loss, optimizer, params, overlapping_classes(seed), steps, grown("temperature", "['t']"))


@listed_in(DIVERGING)
def logit_scale_runs_away(seed):
    return cosine_model(seed, lambda features, classes, t: jnp.exp(t) * (features @ classes), 0.5, 8e-3, 350)


@listed_in(DIVERGING)
def logit_scale_runs_away_before_the_product(seed):
    return cosine_model(seed, lambda features, classes, t: jnp.exp(t) * features @ classes, 0.5, 8e-3, 350)


@listed_in(DIVERGING)
def logit_scale_runs_away_for_far_longer_than_the_history(seed):
    return cosine_model(seed, lambda features, classes, t: jnp.exp(t) * (features @ classes), 1.0, 6e-4, 3500)


@listed_in(DIVERGING)
def temperature_shrinks(seed):
    return cosine_model(seed, lambda features, classes, t: features @ classes / t, 0.5, -1e-3, 450)


@listed_in(DIVERGING)
def tanh_saturates_under_a_negative_loss(seed):
    def loss(params, batch):
        error = jnp.tanh(batch["x"] @ params["hidden"]) @ params["out"] - batch["y"][:, None]
        return 0.5 * jnp.log(jnp.mean(error**2)) - 20

    optimizer = optax.chain(cooling(2e-2), growing(0.008, "hidden"))
    params, data = matrices(seed, hidden=(8, 16), out=(16, 1)), regression(seed, rows=128, noise=0.1)
    return fitting(loss, optimizer, params, data, 500, grown("saturating", "['hidden']"))


@listed_in(DIVERGING)
def linear_weights_grow(seed):
    loss = lambda params, batch: jnp.mean((batch["x"] @ params["w"] - batch["y"][:, None]) ** 2)
    optimizer = optax.chain(cooling(3e-2, 100), growing(0.006, "w"))
    data = regression(seed, rows=128, noise=0.5)
    return fitting(loss, optimizer, matrices(seed, w=(8, 1)), data, 450, grown(None, "['w']"))


@listed_in(RISING)
def text_gets_noisier(seed):
    data = topics(seed, lambda index: np.interp(index, [120, 350], [0.9, 0.6]))
    return fitting(attention_loss, optax.adam(1e-2), attention_model(seed), data, 500)


@listed_in(RISING)
def targets_grow_and_the_weights_with_them(seed):
    def larger(index, batch, rng):
        batch["y"] *= np.float32(1.01 ** max(index - 100, 0))

    data = regression(seed, larger, noise=0.2)
    return fitting(squared_error(), optax.adam(1e-2), layers(seed, 8, 32, 1), data, 500)


@listed_in(RISING)
def classes_blur_after_the_rate_has_decayed(seed):
    data = overlapping_classes(seed, spread=lambda index: np.interp(index, [150, 400], [0.5, 2.5]))
    return fitting(cross_entropy, cooling(1e-2, 250), layers(seed, 8, 32, 5), data, 500)


@listed_in(RISING)
def rate_warms_up_again(seed):
    again = optax.warmup_cosine_decay_schedule(4e-4, 0.07, 60, 300, 4e-4)
    rate = optax.join_schedules([optax.cosine_decay_schedule(2e-2, 150, 0.02), again], [150])
    return fitting(attention_loss, optax.adamw(rate), attention_model(seed), topics(seed), 500)


@listed_in(RISING)
def rate_warms_up_again_until_the_weights_are_several_times_as_large(seed):
    again = optax.warmup_cosine_decay_schedule(4e-4, 0.2, 60, 300, 4e-4)
    rate = optax.join_schedules([optax.cosine_decay_schedule(2e-2, 150, 0.02), again], [150])
    data = overlapping_classes(seed, 64, lambda index: 1)
    return fitting(cross_entropy, optax.adamw(rate), layers(seed, 8, 32, 32, 5), data, 480)


@listed_in(RISING)
def cyclical_rate(seed):
    optimizer = optax.adam(lambda count: 1e-3 + 0.1 * jnp.sin(count * np.pi / 300) ** 4)
    return fitting(cross_entropy, optimizer, layers(seed, 8, 32, 32, 5), overlapping_classes(seed, 64), 900)


@listed_in(RISING)
def weight_decay_takes_hold(seed):
    decay = optax.inject_hyperparams(optax.adamw)(1e-2, weight_decay=optax.linear_schedule(0, 12.0, 300, 100))
    return fitting(cross_entropy, decay, layers(seed, 8, 32, 5), overlapping_classes(seed, spread=lambda _: 1), 500)


@listed_in(RISING)
def weight_of_a_penalty_is_annealed(seed):
    def loss(params, batch):
        mean, log_scale = jnp.split(mlp(params["encode"], batch["x"]), 2, axis=1)
        decoded = mlp(params["decode"], mean + jnp.exp(log_scale) * batch["noise"])
        divergence = 0.5 * (mean**2 + jnp.exp(2 * log_scale)) - log_scale - 0.5
        return jnp.mean(jnp.sum((decoded - batch["x"]) ** 2, 1) + batch["beta"] * jnp.sum(divergence, 1))

    def add_noise(index, batch, rng):
        batch |= {
            "noise": np.float32(rng.normal(size=(64, 4))),
            "beta": np.float32(np.interp(index, [80, 400], [0, 2])),
        }

    params = {"encode": layers(seed, 8, 32, 8), "decode": layers(seed, 4, 32, 8)}
    return fitting(loss, optax.adam(1e-2), params, classification(seed, add_noise), 500)


def two_players(first_loss, second_loss, rates, params, batch, steps):
    """The first player minimises the loss that is returned, and the second another one."""
    optimizers = [optax.adam(rate, b1=0.5) for rate in rates]

    def step(state, batch):
        players = [params for params, _ in state]
        value, first = jax.value_and_grad(first_loss)(*players, batch)
        grads, new = [first, jax.grad(second_loss, 1)(*players, batch)], []
        for optimizer, grad, (params, moments) in zip(optimizers, grads, state):
            updates, moments = optimizer.update(grad, moments)
            new.append((optax.apply_updates(params, updates), moments))
        return new, value

    state = [(each, optimizer.init(each)) for each, optimizer in zip(params, optimizers)]
    return Run(jax.jit(step, donate_argnums=0), state, lambda index, state: batch(index), steps)


@listed_in(RISING)
def generator_catches_up_with_its_critic(seed):
    score = lambda critic, x: mlp(critic, x, jax.nn.leaky_relu)
    fooled = lambda critic, generator, batch: score(critic, mlp(generator, batch["noise"]))
    critic_loss = lambda c, g, batch: jnp.mean(
        jax.nn.softplus(-score(c, batch["x"])) + jax.nn.softplus(fooled(c, g, batch))
    )
    generator_loss = lambda *args: jnp.mean(jax.nn.softplus(-fooled(*args)))

    def batch(index):
        x, noise = np.float32(np.random.default_rng([seed, index]).normal(size=(2, 128, 2)))
        return {"x": 6 + 2 * x, "noise": noise}

    params = layers(seed, 2, 32, 1), layers(seed, 2, 16, 2)
    return two_players(critic_loss, generator_loss, (5e-3, 2e-3), params, batch, 700)


@listed_in(RISING)
def generator_learns_to_make_one_hot_vectors(seed):
    def fooled(critic, generator, batch):
        return mlp(critic, jax.nn.softmax(mlp(generator, batch["noise"], jax.nn.relu)), jax.nn.leaky_relu)

    def critic_loss(critic, generator, batch):
        real = mlp(critic, batch["x"], jax.nn.leaky_relu)
        return jnp.mean(jax.nn.softplus(-real) + jax.nn.softplus(fooled(critic, generator, batch)))

    def batch(index):
        rng = np.random.default_rng([seed, index])
        return {"x": np.float32(np.eye(4)[rng.integers(4, size=128)]), "noise": np.float32(rng.normal(size=(128, 4)))}

    generator_loss = lambda *args: jnp.mean(jax.nn.softplus(-fooled(*args)))
    params = layers(seed, 4, 32, 1), layers(seed, 4, 16, 4)
    return two_players(critic_loss, generator_loss, (1e-2, 3e-3), params, batch, 500)


@listed_in(RISING)
def policy_sharpens(seed):
    """The loss is negative, and rises to 0 as the policy stops making mistakes."""

    def loss(params, batch):
        logits = mlp(params, batch["x"])
        action = jax.random.categorical(jax.random.key(batch["index"]), logits)
        log_chance = jnp.take_along_axis(jax.nn.log_softmax(logits), action[:, None], axis=1)[:, 0]
        return jnp.mean(log_chance * (action != batch["y"]))

    data = classification(seed, lambda index, batch, rng: batch.update(index=np.int32(index)), rows=128)
    return fitting(loss, optax.adam(2e-3), layers(seed, 8, 32, 5), data, 600)


def leaving_a_reference(seed, surrogate):
    """Actions are drawn outside the step, and the loss rises with the penalty for leaving the reference policy."""
    log_chances = lambda params, x: jax.nn.log_softmax(0.3 * mlp(params, x, jax.nn.relu))
    reference, data = layers(seed, 8, 32, 5), classification(seed, rows=256)

    def loss(params, batch):
        every = log_chances(params, batch["x"])
        chosen = jnp.take_along_axis(every, batch["action"][:, None], axis=1)[:, 0]
        distance = jnp.sum(jnp.exp(every) * (every - log_chances(reference, batch["x"])), axis=1)
        return jnp.mean(0.04 * distance - surrogate(batch["advantage"], chosen - jax.lax.stop_gradient(chosen)))

    @jax.jit
    def rollout(params, batch, index):
        action = jax.random.categorical(jax.random.key(index), log_chances(params, batch["x"]))
        return {"x": batch["x"], "action": action, "advantage": jax.nn.standardize(1.0 * (action == batch["y"]))}

    run = fitting(loss, optax.adam(4e-3), reference, data, 250)
    return run._replace(batch=lambda index, state: rollout(state["params"], data(index), index))


@listed_in(RISING)
def penalty_grows_from_zero(seed):
    return leaving_a_reference(seed, lambda advantage, log_ratio: advantage * log_ratio)


@listed_in(RISING)
def penalty_grows_beside_a_ratio_of_probabilities(seed):
    """As in GRPO. The advantages' mean is a little off 0, so the loss doesn't begin there."""
    return leaving_a_reference(seed, lambda advantage, log_ratio: (advantage - 0.002) * jnp.exp(log_ratio))


@listed_in(RISING)
def multiplier_grows_until_a_constraint_is_met(seed):
    excess = lambda params: sum(jnp.sum(layer["w"] ** 2) for layer in params) / 30
    loss = lambda params, multiplier, batch: squared_error()(params, batch) + jnp.abs(multiplier) * excess(params)
    params, data = (layers(seed, 8, 32, 1), jnp.float32(0.01)), regression(seed, rows=128)
    return two_players(loss, lambda *args: -loss(*args), (1e-2, 2e-3), params, data, 600)


@listed_in(RISING)
def values_grow_as_an_agent_bootstraps(seed):
    def loss(params, batch):
        value = lambda x: mlp(params, x, jax.nn.relu)[:, 0]
        future = jax.lax.stop_gradient(value(0.8 * batch["x"] + 0.6 * jnp.roll(batch["x"], 1, 0)))
        return jnp.mean((value(batch["x"]) - 1 - batch["x"][:, 0] - 0.99 * future) ** 2)

    return fitting(loss, optax.adam(2e-3), layers(seed, 8, 32, 1), regression(seed, rows=128), 900)
