"""Double DQN, with a target network that is copied every 500 steps; nothing is wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

FLAW = "none"

optimizer = optax.rmsprop(1e-3)


def init_params():
    a, b = jax.random.split(jax.random.key(0))
    return {"w1": jax.random.normal(a, (4, 8)) / 2, "b1": jnp.zeros(8), "w2": jax.random.normal(b, (8, 4)) / 3}


def predict(params, x):
    return jnp.tanh(x @ params["w1"] + params["b1"]) @ params["w2"]


def loss_fn(params, target, batch):
    rows = jnp.arange(len(batch["x"]))
    best = predict(params, batch["y"]).argmax(-1)
    goal = batch["reward"] + 0.99 * (1 - batch["done"]) * predict(target, batch["y"])[rows, best]
    return optax.huber_loss(predict(params, batch["x"])[rows, batch["action"]], goal).mean()


def step(state, batch):
    loss, grads = jax.value_and_grad(loss_fn)(state["params"], state["target"], batch)
    updates, opt_state = optimizer.update(grads, state["opt_state"], state["params"])
    params = optax.apply_updates(state["params"], updates)
    count = state["count"] + 1
    target = optax.periodic_update(params, state["target"], count, 500)
    return {"params": params, "opt_state": opt_state, "target": target, "count": count}, loss


def make_state():
    params = init_params()
    return {"params": params, "opt_state": optimizer.init(params), "target": init_params(), "count": jnp.int32(0)}


def make_batch(index):
    rng = np.random.default_rng(index)
    x, y = rng.normal(size=(2, 16, 4)).astype(np.float32)
    done = (rng.random(16) < 0.2).astype(np.float32)
    return {"x": x, "y": y, "action": rng.integers(0, 4, 16), "reward": x[:, 0], "done": done}
