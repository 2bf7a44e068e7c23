"""GPT-2, with 124 million parameters and a planted fault: the time and the memory that its diagnosis takes.

Each case has a process of its own, and its peak memory is compared with that of a process which only runs the plain
step. For a sharded model, the most that the host and any one device held is compared with the size of the parameters.
Needs the `gpt2` extra, and downloads 550 MB of weights from Hugging Face.
"""

import contextlib
import sys

import jax
import jax.numpy as jnp
import optax
from common import apart, peak_megabytes, seconds, table
from distilgpt2 import batch, normalise, pretrained
from held_memory import most_held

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


def measure(name, way="checked"):
    fun, model = globals()[name], pretrained(model="openai-community/gpt2", layers=12)
    model = sharded(model) if jax.device_count() > 1 else model
    args = model, batch()
    if fun is distance_from_the_start:
        args += ([block.up.bias for block in model.blocks],)
    if fun is loss:
        step = jax.jit(jax.value_and_grad(loss))
        return seconds(step, *args), peak_megabytes()
    reports, size = [], sum(x.nbytes for x in jax.tree.leaves(model))
    with most_held(seconds_between_samples=1) if jax.device_count() > 1 else contextlib.nullcontext() as held:
        if fun is wrong_rule or way == "explain":
            elapsed = seconds(lambda: reports.append(gg.explain(fun, verify=fun is wrong_rule)(*args)))
        else:
            step = jax.jit(gg.checked_value_and_grad(fun, on_fault=reports.append))
            results = jax.block_until_ready(step(*args))
            elapsed = seconds(gg.wait)
            del results  # a training loop would hold them meanwhile
    print(reports[0])
    shares = [f"{most / size:.2f}" for most in (held.host, held.device)] if held else ["-", "-"]
    return elapsed, peak_megabytes(), reports[0].findings[0].kind, "proven" if reports[0].patch() else "none", *shares


if sys.argv[1:]:
    print(*measure(*sys.argv[1:]))
else:
    rows = []
    labels = {fun: label for label, fun in FAULTS.items()}
    on_one = [(fun, "explain" if fun is wrong_rule else "checked") for fun in labels]
    on_eight = [(masked_root, "checked"), (masked_root, "explain"), (wrong_rule, "explain")]
    for devices, cases in (("1", on_one), ("8", on_eight)):
        plain = float(apart(__file__, "loss", JAX_NUM_CPU_DEVICES=devices)[1])
        for fun, way in cases:
            elapsed, peak, kind, patch, *shares = apart(__file__, fun.__name__, way, JAX_NUM_CPU_DEVICES=devices)
            figures = round(float(elapsed)), round(plain), float(peak) / plain
            rows.append([labels[fun], way, devices, kind, patch, *figures, *shares])
    columns = ["fault", "by", "devices", "finding", "patch", "seconds", "a plain step's MB", "peak memory over that"]
    columns += ["most on the host, over the parameters", "most on one device, over the parameters"]
    table("GPT-2 with 2 × 64 tokens", columns, rows)
