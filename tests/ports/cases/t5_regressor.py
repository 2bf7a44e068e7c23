"""Ports a transformers T5 encoder; T5 does not scale its attention scores and dot_product_attention does by default."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import nn

DIFFERS = "value"
ARGNUMS = 0
HEADS, DEPTH = 3, 2

torch.manual_seed(23)
config = transformers.T5Config(vocab_size=40, d_model=20, d_kv=6, d_ff=28, num_layers=DEPTH, num_heads=HEADS, dropout_rate=0.0)
model = nn.ModuleDict({"t5": transformers.T5EncoderModel(config), "head": nn.Linear(20, 1)}).eval()


def reference(ids, scores):
    return F.mse_loss(model["head"](model["t5"](input_ids=ids.long()).last_hidden_state.mean(1))[:, 0], scores)


def rms(x, scale):
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6) * scale


def buckets(length):
    offset = np.arange(length) - np.arange(length)[:, None]
    far = 8 + (np.log(np.maximum(abs(offset), 1) / 8) / np.log(128 / 8) * 8).astype(int)
    return 16 * (offset > 0) + np.where(abs(offset) < 8, abs(offset), np.minimum(far, 15))


def candidate(params, ids, scores):
    x = params["embed"][ids]
    bias = params["relative"][buckets(ids.shape[1])].transpose(2, 0, 1)[None]
    for p in params["layers"]:
        h = rms(x, p["norm1"])
        q, k, v = (jnp.einsum("btd,dhe->bthe", h, p[name]) for name in "qkv")
        mixed = jax.nn.dot_product_attention(q, k, v, bias)  # culprit
        x += jnp.einsum("bthe,hed->btd", mixed, p["o"])
        x += jax.nn.relu(rms(x, p["norm2"]) @ p["wi"]) @ p["wo"]
    return jnp.mean((rms(x, params["norm"]).mean(1) @ params["w"] + params["b"] - scores) ** 2)


def make_args():
    rng, encoder = np.random.default_rng(23), model["t5"].encoder
    arr = lambda m: jnp.array(m.weight.detach().numpy())
    layers = []
    for block in encoder.block:
        first, second = block.layer
        layers.append({
            **{name: arr(getattr(first.SelfAttention, name)).T.reshape(20, HEADS, 6) for name in "qkv"},
            "o": arr(first.SelfAttention.o).T.reshape(HEADS, 6, 20), "norm1": arr(first.layer_norm),
            "wi": arr(second.DenseReluDense.wi).T, "wo": arr(second.DenseReluDense.wo).T, "norm2": arr(second.layer_norm),
        })
    params = {
        "embed": arr(encoder.embed_tokens), "relative": arr(encoder.block[0].layer[0].SelfAttention.relative_attention_bias),
        "layers": layers, "norm": arr(encoder.final_layer_norm), "w": arr(model["head"])[0],
        "b": jnp.array(model["head"].bias.detach().numpy()),
    }
    return params, jnp.asarray(rng.integers(1, 40, (4, 11)), jnp.int32), jnp.asarray(rng.normal(size=4), jnp.float32)
