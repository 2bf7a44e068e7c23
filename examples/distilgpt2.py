"""Fine-tunes pretrained distilgpt2 on a little text: first in float32, then in float16 with a fixed loss scale.

2**15 is where dynamic loss scaling usually starts. Kept fixed, it makes the backward pass overflow. Needs the `gpt2`
extra, and downloads 350 MB of weights from Hugging Face.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import gradguard as gg

NAME, HEADS = "distilbert/distilgpt2", 12
TEXT = """A gradient tells each parameter which way to move. When one of them is not a number, the next update spreads
it to every weight, and the run is lost. The cause is usually one line: a root of zero, a logarithm of nothing, a square
too large for its type. Finding that line by hand takes a day. Reading it in a report takes a minute. """


class Affine(eqx.Module):
    weight: jax.Array
    bias: jax.Array

    def __call__(self, x):
        return x @ self.weight + self.bias


def normalise(x, scale):
    wide = x.astype(jnp.float32)
    centred = wide - wide.mean(axis=-1, keepdims=True)
    variance = jnp.mean(centred * centred, axis=-1, keepdims=True)
    return (centred * jax.lax.rsqrt(variance + 1e-5)).astype(x.dtype) * scale.weight + scale.bias


class Block(eqx.Module):
    ln_1: Affine
    qkv: Affine
    out: Affine
    ln_2: Affine
    up: Affine
    down: Affine

    def __call__(self, x):
        q, k, v = jnp.split(self.qkv(normalise(x, self.ln_1)).reshape(*x.shape[:2], 3 * HEADS, -1), 3, axis=2)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q / 8, k)
        weights = jax.nn.softmax(scores, where=jnp.tri(x.shape[1], dtype=bool))
        x = x + self.out(jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape))
        return x + self.down(jax.nn.gelu(self.up(normalise(x, self.ln_2))))


class GPT2(eqx.Module):
    tokens: jax.Array
    positions: jax.Array
    blocks: list[Block]
    ln_f: Affine

    def __call__(self, tokens):
        x = self.tokens[tokens] + self.positions[: tokens.shape[1]]
        for block in self.blocks:
            x = block(x)
        return normalise(x, self.ln_f) @ self.tokens.T


def pretrained(dtype=jnp.float32, model=NAME, layers=6):
    path = hf_hub_download(model, "model.safetensors")
    stored = {name.removeprefix("transformer."): array for name, array in load_file(path).items()}
    array = lambda name: jnp.asarray(stored.pop(name), dtype)
    affine = lambda name: Affine(array(f"{name}.weight"), array(f"{name}.bias"))
    parts = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")
    blocks = [Block(*(affine(f"h.{i}.{part}") for part in parts)) for i in range(layers)]
    return GPT2(array("wte.weight"), array("wpe.weight"), blocks, affine("ln_f"))


def batch(rows=2, length=64):
    ids = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json")).compile().encode(TEXT).ids
    return jnp.asarray(np.resize(ids, (rows, length + 1)))


def loss(model, tokens, scale=1):
    logits = model(tokens[:, :-1]).astype(jnp.float32)
    return scale * optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def fine_tune(model, scale, steps):
    optimizer, tokens = optax.sgd(1e-3), batch()

    @gg.checked
    @jax.jit
    def step(model, state, tokens):
        value, grads = gg.checked_value_and_grad(loss)(model, tokens, scale)
        updates, state = optimizer.update(jax.tree.map(lambda g: g / scale, grads), state)
        return optax.apply_updates(model, updates), state, value / scale

    state = optimizer.init(model)
    for i in range(steps):
        model, state, value = step(model, state, tokens)
        print(f"step {i}: loss {value:.3f}")


if __name__ == "__main__":
    print("float32")
    fine_tune(pretrained(), scale=1, steps=5)
    print("\nfloat16, loss scale 2**15")
    try:
        fine_tune(pretrained(jnp.float16), scale=2**15, steps=5)
    except gg.GradientError as error:
        error.report.show()
