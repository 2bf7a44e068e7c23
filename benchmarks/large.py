"""GPT-2, with 124 million parameters and a planted fault: the time and the memory that its diagnosis takes.

Each case has a process of its own, and its peak memory is compared with that of a process which only runs the plain
step. Needs the `gpt2` extra, and downloads 550 MB of weights from Hugging Face.
"""

import sys

import jax
import jax.numpy as jnp
import optax
from common import apart, peak_megabytes, seconds, table
from distilgpt2 import batch, normalise, pretrained

import gradguard as gg


def loss(model, tokens, after_a_layer=lambda x: x):
    x = model.tokens[tokens[:, :-1]] + model.positions[: tokens.shape[1] - 1]
    for block in model.blocks:
        x = after_a_layer(block(x))
    logits = normalise(x, model.ln_f) @ model.tokens.T
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def masked_root(model, tokens):
    def damped(x):
        return x - 0.01 * jnp.where(x > 0, jnp.sqrt(x), 0)

    return loss(model, tokens, damped)


def norm_of_padding(model, tokens):
    embedding = model.tokens * (jnp.arange(len(model.tokens)) > 0)[:, None]  # row 0 is padding
    return loss(model, tokens) + 1e-6 * jnp.linalg.norm(embedding, axis=1).sum()


def distance_from_the_start(model, tokens, start):
    distances = [jnp.linalg.norm(block.up.bias - bias) for block, bias in zip(model.blocks, start)]
    return loss(model, tokens) + 1e-3 * sum(distances)


def overflow(model, tokens):
    def gated(x):
        return x + 0.01 * jnp.log(1 + jnp.exp(x))

    return loss(model, tokens, gated)


@jax.custom_vjp
def squash(x):
    return jnp.tanh(x)


squash.defvjp(lambda x: (jnp.tanh(x), jnp.tanh(x)), lambda y, cotangent: (cotangent * (1 - y),))


def wrong_rule(model, tokens):
    return loss(model, tokens, lambda x: x + 0.1 * squash(x))


FAULTS = {
    "a root under a `where`, in each layer": masked_root,
    "a norm of the embedding's zero row": norm_of_padding,
    "a kink: the distance from the first weights": distance_from_the_start,
    "an overflow, in each layer": overflow,
    "a wrong rule, in each layer": wrong_rule,
}


def sharded(model):
    """Each array is split along its last axis, over all devices."""
    mesh = jax.sharding.Mesh(jax.devices(), "devices")
    split = lambda x: jax.NamedSharding(mesh, jax.P(*[None] * (x.ndim - 1), "devices"))
    return jax.tree.map(lambda x: jax.device_put(x, split(x), donate=True), model)


def measure(name):
    fun, model = globals()[name], pretrained(model="openai-community/gpt2", layers=12)
    model = sharded(model) if jax.device_count() > 1 else model
    args = model, batch()
    if fun is distance_from_the_start:
        args += ([block.up.bias for block in model.blocks],)
    if fun is loss:
        step = jax.jit(jax.value_and_grad(loss))
        return seconds(step, *args), peak_megabytes()
    reports = []
    if fun is wrong_rule:
        elapsed = seconds(lambda: reports.append(gg.explain(fun, verify=True)(*args)))
    else:
        results = jax.block_until_ready(jax.jit(gg.checked_value_and_grad(fun, on_fault=reports.append))(*args))
        elapsed = seconds(gg.wait)
        del results  # a training loop would hold them meanwhile
    print(reports[0])
    return elapsed, peak_megabytes(), reports[0].findings[0].kind, "proven" if reports[0].patch() else "none"


if sys.argv[1:]:
    print(*measure(sys.argv[1]))
else:
    rows = []
    for devices, funs in (("1", FAULTS.values()), ("8", [masked_root, wrong_rule])):
        plain = float(apart(__file__, "loss", JAX_NUM_CPU_DEVICES=devices)[1])
        for label, fun in FAULTS.items():
            if fun in funs:
                elapsed, peak, kind, patch = apart(__file__, fun.__name__, JAX_NUM_CPU_DEVICES=devices)
                rows.append([label, devices, kind, patch, round(float(elapsed)), round(plain), float(peak) / plain])
    columns = ["fault", "devices", "finding", "patch", "seconds", "a plain step's MB", "peak memory over that"]
    table("GPT-2 with 2 × 64 tokens", columns, rows)
