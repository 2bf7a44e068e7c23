"""A small transformer learns to count, and one example in batch 120 has a corrupt weight.

That step survives. Momentum carries the weights off, and a later one overflows. `gg.watch` finds the example, and the
run goes on without its batch. With several devices, such as under `JAX_NUM_CPU_DEVICES=8`, it is sharded over them.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradguard as gg

VOCABULARY, WIDTH, HEADS, LENGTH, ROWS = 32, 32, 2, 12, 16
optimizer = optax.sgd(0.03, momentum=0.9)


def new_params(layers):
    rng = np.random.default_rng(0)
    dense = lambda n, m: np.float32(rng.normal(size=(n, m)) / (2 * n**0.5))
    shapes = {"qkv": (WIDTH, 3 * WIDTH), "out": (WIDTH, WIDTH), "up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
    blocks = [{name: dense(*shape) for name, shape in shapes.items()} for _ in range(layers)]
    return {"embed": 8 * dense(VOCABULARY, WIDTH), "blocks": blocks, "head": dense(WIDTH, VOCABULARY)}


def loss(params, batch):
    x = params["embed"][batch["tokens"][:, :-1]]
    for block in params["blocks"]:
        qkv = (jax.nn.standardize(x) @ block["qkv"]).reshape(*x.shape[:2], 3 * HEADS, -1)
        mixed = jax.nn.dot_product_attention(*jnp.split(qkv, 3, axis=2), is_causal=True)
        x = x + mixed.reshape(x.shape) @ block["out"]
        x = x + jax.nn.gelu(jax.nn.standardize(x) @ block["up"]) @ block["down"]
    errors = optax.softmax_cross_entropy_with_integer_labels(x @ params["head"], batch["tokens"][:, 1:])
    return jnp.mean(batch["weight"][:, None] * errors)


@jax.jit(donate_argnums=(0, 1))
def train_step(params, opt_state, batch):
    value, grads = jax.value_and_grad(loss)(params, batch)
    updates, opt_state = optimizer.update(grads, opt_state)
    return optax.apply_updates(params, updates), opt_state, value


def load(index, corrupt):
    """Each example counts up from a random start, in strides of 1, 2 or 3."""
    rng = np.random.default_rng(index)
    start, stride = rng.integers(VOCABULARY, size=(ROWS, 1)), rng.integers(1, 4, size=(ROWS, 1))
    weight = np.float32(rng.uniform(0.5, 1.5, ROWS))
    if index == corrupt:
        weight[13] = 65535  # the code for a missing value
    return {"tokens": np.int32((start + stride * np.arange(LENGTH + 1)) % VOCABULARY), "weight": weight}


def sharded(tree):
    """Each array is split over all devices, along its first axis."""
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,))
    sharding = jax.NamedSharding(mesh, jax.P("data"))
    return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), tree)


def train(step, steps=200, corrupt=120, without=None, layers=2):
    params = sharded(new_params(layers))
    opt_state = optimizer.init(params)
    for index in range(steps):
        if index != without:
            params, opt_state, _ = step(params, opt_state, sharded(load(index, corrupt)))
    return params, opt_state


if __name__ == "__main__":
    step = gg.watch(train_step, recover=True, on_fault=print)
    params, _ = step.settle(*train(step))

    held_out = load(1000, corrupt=None)
    print(f"\nThe loss on held-out data, watched: {loss(params, held_out):.3f}")
    print(f"Without the watch: {loss(train(train_step)[0], held_out):.3f}")
    print(f"Without batch 120: {loss(train(train_step, without=120)[0], held_out):.3f}")
