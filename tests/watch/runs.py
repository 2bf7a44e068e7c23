"""Training runs, healthy and not, with what a watch should say of each. All are model-written and model-labelled.

`benchmarks/origins.py` runs each on several seeds.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

FAULTY, HEALTHY = {}, {}


class Run(NamedTuple):
    """`batch` gets the index and the state. `origin` has some of the keys that the report's origin must have."""

    step: Callable
    state: object
    batch: Callable
    steps: int
    origin: dict | None = None


def listed_in(table):
    return lambda make: table.setdefault(make.__name__, make)


def train(run, step, without=(), until=lambda: False):
    state = jax.tree.map(jnp.copy, run.state)
    for index in range(run.steps):
        if index not in without and not until():
            state, _ = step(state, run.batch(index, state))
    return state


def fitting(loss, optimizer, params, batch, steps, origin=None):
    def step(state, batch):
        value, grads = jax.value_and_grad(loss)(state["params"], batch)
        updates, moments = optimizer.update(grads, state["moments"], state["params"])
        return {"params": optax.apply_updates(state["params"], updates), "moments": moments}, value

    state = {"params": params, "moments": optimizer.init(params)}
    return Run(jax.jit(step, donate_argnums=0), state, lambda index, state: batch(index), steps, origin)


def layers(seed, *widths):
    rng = np.random.default_rng([seed, *widths])
    return [{"w": jnp.float32(rng.normal(size=(n, m)) / n**0.5), "b": jnp.zeros(m)} for n, m in zip(widths, widths[1:])]


def mlp(params, x, activation=jnp.tanh):
    for layer in params[:-1]:
        x = activation(x @ layer["w"] + layer["b"])
    return x @ params[-1]["w"] + params[-1]["b"]


def squared_error(activation=jnp.tanh):
    return lambda params, batch: jnp.mean((mlp(params, batch["x"], activation)[:, 0] - batch["y"]) ** 2)


def regression(seed, corrupt=lambda index, batch, rng: None, rows=32, noise=0.05):
    def batch(index):
        rng = np.random.default_rng([seed, index])
        x = rng.normal(size=(rows, 8)).astype(np.float32)
        batch = {"x": x, "y": np.float32(np.sin(x[:, 0]) + 0.3 * x[:, 1] + noise * rng.normal(size=rows))}
        corrupt(index, batch, rng)
        return batch

    return batch


def changing(changes):
    """For each step: a leaf, some of its entries, and a function of them."""

    def corrupt(index, batch, rng):
        if index in changes:
            leaf, where, change = changes[index]
            batch[leaf][where] = change(batch[leaf][where])

    return corrupt


def cross_entropy(params, batch):
    logits = jax.nn.log_softmax(mlp(params, batch["x"], jax.nn.relu))
    return -jnp.mean(jnp.take_along_axis(logits, batch["y"][:, None], axis=1))


def classification(seed, corrupt=lambda index, batch, rng: None, rows=64):
    centres = np.random.default_rng(seed).normal(size=(5, 8))

    def batch(index):
        rng = np.random.default_rng([seed, index])
        y = rng.integers(5, size=rows).astype(np.int32)
        batch = {"x": np.float32(centres[y] + 0.8 * rng.normal(size=(rows, 8))), "y": y}
        corrupt(index, batch, rng)
        return batch

    return batch


def guilty(step, examples):
    return {"kind": "batch", "step": step, "examples": examples}


@listed_in(FAULTY)
def kicked_momentum(seed):
    data = regression(seed, changing({70: ("y", [9], lambda y: y + 5000)}))
    optimizer = optax.sgd(0.03, momentum=0.9)
    return fitting(squared_error(jax.nn.softplus), optimizer, layers(seed, 8, 32, 1), data, 120, guilty(70, [9]))


@listed_in(FAULTY)
def kick_after_a_harmless_outlier(seed):
    changes = {30: ("y", [2], lambda y: y + 8), 80: ("x", ([4, 20], 3), lambda x: x * 0 + 900)}
    loss, optimizer = squared_error(jax.nn.softplus), optax.sgd(0.02, momentum=0.9)
    return fitting(
        loss, optimizer, layers(seed, 8, 32, 1), regression(seed, changing(changes)), 130, guilty(80, [4, 20])
    )


@listed_in(FAULTY)
def kick_at_the_second_step(seed):
    data = regression(seed, changing({1: ("y", [0], lambda y: y + 1e5)}))
    return fitting(squared_error(jax.nn.softplus), optax.sgd(0.03), layers(seed, 8, 32, 1), data, 60, guilty(1, [0]))


@listed_in(FAULTY)
def spike_under_adam(seed):
    data = regression(seed, changing({150: ("y", [5, 6], lambda y: y - 300)}))
    return fitting(squared_error(), optax.adam(1e-2), layers(seed, 8, 32, 1), data, 200, guilty(150, [5, 6]))


@listed_in(FAULTY)
def batch_that_is_not_normalised(seed):
    data = classification(seed, changing({90: ("x", slice(None), lambda x: (x + 8) * 255)}))
    return fitting(cross_entropy, optax.sgd(0.1), layers(seed, 8, 32, 5), data, 140, guilty(90, list(range(64))))


@listed_in(FAULTY)
def label_out_of_range(seed):
    data = classification(seed, changing({300: ("y", [17], lambda y: y * 0 + 5)}))
    return fitting(cross_entropy, optax.adam(3e-3), layers(seed, 8, 32, 5), data, 330, guilty(300, [17]))


@listed_in(FAULTY)
def moment_overflows(seed):
    """The loss and the parameters stay finite, and Adam never moves some of them again."""
    data = classification(seed, changing({25: ("x", (3, 1), lambda x: 1e28)}))
    loss = lambda params, batch: cross_entropy(params, batch) + 1e-3 * jnp.mean(batch["x"] @ params[0]["w"])
    return fitting(loss, optax.adam(3e-3), layers(seed, 8, 32, 5), data, 50, guilty(25, [3]))


@listed_in(FAULTY)
def rare_row_is_read_200_steps_later(seed):
    def loss(params, batch):
        log_rate = params["table"][batch["token"]]
        return jnp.mean(jnp.exp(log_rate) - batch["count"] * log_rate)

    def batch(index):
        rng = np.random.default_rng([seed, index])
        token, count = rng.integers(0, 30, 16).astype(np.int32), rng.poisson(2.0, 16).astype(np.float32)
        if index in (100, 300):
            token[7], count[7] = 30, 65535 if index == 100 else 2
        return {"token": token, "count": count}

    return fitting(loss, optax.sgd(0.1), {"table": jnp.zeros(31)}, batch, 320, guilty(100, [7]))


def gaussian_fit(seed, optimizer, steps, scale):
    """The third target has no noise, so its scale shrinks without end."""

    def loss(params, batch):
        residual = batch["x"] @ params["w"] - batch["y"]
        return jnp.mean(jnp.log(params["scale"]) + 0.5 * (residual / params["scale"]) ** 2)

    def batch(index):
        rng = np.random.default_rng([seed, index])
        return {"x": np.float32(rng.normal(size=(32, 4))), "y": np.float32(rng.normal(size=(32, 3)) * [1, 0.5, 0])}

    origin = {"kind": "drift", "leaves": ["state['params']['scale']"], "element": [2]}
    return fitting(loss, optimizer, {"w": jnp.zeros((4, 3)), "scale": jnp.full(3, scale)}, batch, steps, origin)


@listed_in(FAULTY)
def one_scale_drifts_under_adam(seed):
    return gaussian_fit(seed, optax.adam(5e-3), 200, 1.0)


@listed_in(FAULTY)
def one_scale_drifts_under_sgd_for_longer_than_the_history(seed):
    return gaussian_fit(seed, optax.sgd(3e-3), 600, 1.0 + seed / 100)


@listed_in(FAULTY)
def correlation_drifts_past_one(seed):
    def loss(params, batch):
        a, b, rho = batch[:, 0] - params["mean"][0], batch[:, 1] - params["mean"][1], params["rho"]
        return jnp.mean(0.5 * jnp.log(1 - rho**2) + (a**2 - 2 * rho * a * b + b**2) / (2 * (1 - rho**2)))

    batch = lambda index: np.float32(np.random.default_rng([seed, index]).normal(size=(64, 1)) * [1, 1])
    params, origin = (
        {"mean": jnp.zeros(2), "rho": jnp.float32(0)},
        {"kind": "drift", "leaves": ["state['params']['rho']"]},
    )
    return fitting(loss, optax.adam(1e-2), params, batch, 150, origin)


@listed_in(FAULTY)
def temperature_grows_until_exp_overflows(seed):
    def loss(params, batch):
        scores = jnp.tanh(batch["x"] @ params["w"]) * jnp.sign(batch["x"][:, 0])
        return -jnp.mean(jnp.log(jnp.exp(params["sharpness"] * scores) + 1))

    params = {"w": jnp.float32([3, 0, 0, 0, 0, 0, 0, 0]), "sharpness": jnp.float32(1)}
    optimizer = optax.partition({"slow": optax.sgd(1e-4), "fast": optax.adam(0.5)}, {"w": "slow", "sharpness": "fast"})
    origin = {"kind": "drift", "leaves": ["state['params']['sharpness']"]}
    return fitting(loss, optimizer, params, regression(seed), 220, origin)


@listed_in(FAULTY)
def diffusivity_drifts_past_the_solvers_limit(seed):
    """There the gradient is huge, and throws it far off."""

    def loss(diffusivity, batch):
        spread = lambda u, _: (u + diffusivity * (jnp.roll(u, 1, 1) + jnp.roll(u, -1, 1) - 2 * u), None)
        return jnp.mean(jax.lax.scan(spread, batch["x"], length=1000)[0] ** 2) - diffusivity

    return fitting(loss, optax.sgd(1e-2), jnp.float32(0.106), regression(seed), 200, {"kind": "drift"})


@listed_in(FAULTY)
def predicted_variance_with_too_large_steps(seed):
    def loss(params, batch):
        mean, log_scale = mlp(params, batch["x"], jax.nn.relu).T
        return jnp.mean(log_scale + 0.5 * ((batch["y"] - mean) * jnp.exp(-log_scale)) ** 2)

    optimizer = optax.sgd(0.06, momentum=0.9)
    return fitting(loss, optimizer, layers(seed, 8, 64, 2), regression(seed), 300, {"kind": "unstable"})


@listed_in(FAULTY)
def adams_rate_jumps(seed):
    """The loss stays finite, and comes most of the way back."""
    optimizer = optax.adam(optax.piecewise_constant_schedule(1e-3, {150: 1000.0}))
    loss, origin = squared_error(jax.nn.relu), {"kind": "unstable"}
    return fitting(loss, optimizer, layers(seed, 8, 64, 64, 1), regression(seed), 200, origin)


@listed_in(FAULTY)
def too_large_from_the_start(seed):
    loss = squared_error(jax.nn.softplus)
    return fitting(loss, optax.sgd(1.0), layers(seed, 8, 32, 1), regression(seed), 40, {"kind": "unstable"})


@listed_in(FAULTY)
def warm_up_with_momentum_and_small_batches(seed):
    optimizer = optax.sgd(optax.linear_schedule(0, 0.5, 300), momentum=0.9)
    loss = squared_error(jax.nn.softplus)
    return fitting(loss, optimizer, layers(seed, 8, 32, 1), regression(seed, rows=8), 300, {"kind": "unstable"})


@listed_in(FAULTY)
def slowly_diverging_least_squares(seed):
    x = np.float32(np.random.default_rng(seed).normal(size=(64, 8)))
    rate = 1.08 / np.linalg.eigvalsh(x.T @ x / 64).max()
    loss = lambda w, x: jnp.mean((x @ w - x[:, 0] ** 2) ** 2)
    return fitting(loss, optax.sgd(float(rate)), jnp.zeros(8), lambda index: x, 400, {"kind": "unstable"})


@listed_in(FAULTY)
def schedule_runs_out(seed):
    optimizer = optax.sgd(lambda count: 0.02 * jnp.sqrt(1 - count / 50.5))
    return fitting(squared_error(), optimizer, layers(seed, 8, 32, 1), regression(seed), 70, {"kind": "unknown"})


@listed_in(HEALTHY)
def warm_restarts(seed):
    cycle = optax.cosine_decay_schedule(3e-2, 150, 1e-3)
    optimizer = optax.adam(lambda count: cycle(count % 150))
    return fitting(squared_error(), optimizer, layers(seed, 8, 32, 32, 1), regression(seed, noise=0), 620)


@listed_in(HEALTHY)
def heavy_tails_in_small_batches(seed):
    def corrupt(index, batch, rng):
        batch["y"] += np.float32(0.2 * rng.standard_t(3, 4))

    return fitting(squared_error(), optax.adam(3e-3), layers(seed, 8, 32, 1), regression(seed, corrupt, rows=4), 800)


@listed_in(HEALTHY)
def curriculum(seed):
    def harder(index, batch, rng):
        batch["y"] *= 8 ** (index // 150)

    return fitting(squared_error(), optax.adam(1e-2), layers(seed, 8, 32, 1), regression(seed, harder), 440)


@listed_in(HEALTHY)
def another_task_now_and_then(seed):
    def other_task(index, batch, rng):
        if index % 100 in range(60, 64):
            batch["y"] = 6 * batch["y"] + 3

    loss = squared_error(jax.nn.relu)
    return fitting(loss, optax.adam(1e-3), layers(seed, 8, 64, 64, 1), regression(seed, other_task), 400)


@listed_in(HEALTHY)
def full_batch_adam_at_the_edge_of_stability(seed):
    batch = regression(seed, noise=0)(0)
    return fitting(squared_error(), optax.adam(1e-2), layers(seed, 8, 32, 1), lambda index: batch, 1200)


@listed_in(HEALTHY)
def accumulated_gradients_and_a_plateau_that_starts_at_infinity(seed):
    plateau = optax.contrib.reduce_on_plateau(accumulation_size=20)
    inner = optax.chain(optax.adam(1e-2), plateau)
    update = lambda grads, state, params: inner.update(grads, state, params, value=optax.tree.norm(grads))
    optimizer = optax.MultiSteps(optax.GradientTransformation(inner.init, update), 4)
    return fitting(cross_entropy, optimizer, layers(seed, 8, 32, 5), classification(seed, rows=8), 400)


@listed_in(HEALTHY)
def gan(seed):
    adam = optax.adam(3e-3, b1=0.5)

    def critic_loss(critic, generator, real, noise):
        fake = mlp(generator, noise, jax.nn.relu)
        scores = mlp(critic, real, jax.nn.leaky_relu), mlp(critic, fake, jax.nn.leaky_relu)
        return jnp.mean(jax.nn.softplus(-scores[0]) + jax.nn.softplus(scores[1]))

    def generator_loss(generator, critic, noise):
        return jnp.mean(jax.nn.softplus(-mlp(critic, mlp(generator, noise, jax.nn.relu), jax.nn.leaky_relu)))

    def improved(player, loss, *args):
        value, grads = jax.value_and_grad(loss)(player[0], *args)
        updates, moments = adam.update(grads, player[1])
        return (optax.apply_updates(player[0], updates), moments), value

    def step(state, real):
        key, noise_key = jax.random.split(state["key"])
        noise = jax.random.normal(noise_key, (len(real), 4))
        critic, first = improved(state["critic"], critic_loss, state["generator"][0], real, noise)
        generator, second = improved(state["generator"], generator_loss, critic[0], noise)
        return {"critic": critic, "generator": generator, "key": key}, {"d_loss": first, "g_loss": second}

    def ring(index, state):
        rng = np.random.default_rng([seed, index])
        angle = rng.integers(8, size=64) * np.pi / 4
        return np.float32(2 * np.stack([np.cos(angle), np.sin(angle)], 1) + 0.05 * rng.normal(size=(64, 2)))

    critic, generator = layers(seed, 2, 32, 32, 1), layers(seed, 4, 32, 32, 2)
    state = {"critic": (critic, adam.init(critic)), "generator": (generator, adam.init(generator))}
    return Run(jax.jit(step, donate_argnums=0), state | {"key": jax.random.key(seed)}, ring, 1000)


@listed_in(HEALTHY)
def q_learning_with_a_rare_reward(seed):
    """A corridor whose end pays 10. The target network is renewed every 100 steps, and the loss jumps each time."""
    adam, length = optax.adam(3e-3), 12
    values = lambda params, place: mlp(params, jax.nn.one_hot(place, length), jax.nn.relu)

    def loss(params, target, batch):
        future = jnp.where(batch["reward"] > 0, 0, values(target, batch["next"]).max(axis=1))
        chosen = jnp.take_along_axis(values(params, batch["place"]), batch["action"][:, None], axis=1)[:, 0]
        return jnp.mean((chosen - batch["reward"] - 0.95 * future) ** 2)

    def step(state, batch):
        value, grads = jax.value_and_grad(loss)(state["params"], state["target"], batch)
        updates, moments = adam.update(grads, state["moments"])
        params = optax.apply_updates(state["params"], updates)
        target = optax.periodic_update(params, state["target"], moments[0].count, 100)
        return {"params": params, "target": target, "moments": moments}, value

    def replayed(index, state):
        rng = np.random.default_rng([seed, index])
        place = rng.integers(min(3 + index // 25, length - 1), size=16).astype(np.int32)  # it explores by degrees
        action = rng.integers(2, size=16).astype(np.int32)
        after = np.maximum(place + 2 * action - 1, 0)
        return {"place": place, "action": action, "next": after, "reward": np.float32(10 * (after == length - 1))}

    params = layers(seed, length, 32, 2)
    state = {"params": params, "target": params, "moments": adam.init(params)}
    return Run(jax.jit(step, donate_argnums=0), state, replayed, 900)


@listed_in(HEALTHY)
def policy_gradient(seed):
    """The episodes are played inside the step, from a key. The loss has either sign, and is mostly noise."""

    def loss(params, key):
        def move(place, key):
            logits = mlp(params, place[:, None] / 5)
            action = jax.random.categorical(key, logits)
            log_chance = jnp.take_along_axis(jax.nn.log_softmax(logits), action[:, None], axis=1)[:, 0]
            return place + 2 * action - 1, (log_chance, jnp.where(place >= 8, 5.0, -0.01))

        _, (log_chances, rewards) = jax.lax.scan(move, jnp.zeros(8), jax.random.split(key, 16))
        returns = jnp.cumsum(rewards[::-1], axis=0)[::-1]
        return -jnp.mean(log_chances * (returns - returns.mean(axis=1, keepdims=True)))

    keys = list(jax.random.split(jax.random.key(seed), 400))
    return fitting(loss, optax.adam(3e-3), layers(seed, 1, 16, 2), keys.__getitem__, 400)
