"""Ports a transformers BERT tagger and forgets the token type embedding, which BERT adds even when no types are given."""

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers

DIFFERS = "value"
ARGNUMS = 0
HEADS, DEPTH = 2, 2

torch.manual_seed(43)
config = transformers.BertConfig(
    vocab_size=48, hidden_size=20, num_hidden_layers=DEPTH, num_attention_heads=HEADS, intermediate_size=36,
    max_position_embeddings=14, num_labels=5,
)
model = transformers.BertForTokenClassification(config).eval()


def reference(ids, tags):
    return model(ids.long(), attention_mask=ids > 0, labels=tags.long()).loss


def dense(p, x):
    return x @ p["weight"].T + p["bias"]


def norm(p, x):
    centred = x - x.mean(-1, keepdims=True)
    return p["weight"] * centred / jnp.sqrt((centred**2).mean(-1, keepdims=True) + 1e-12) + p["bias"]


def add_and_norm(p, x, residual):
    return norm(p["LayerNorm"], dense(p["dense"], x) + residual)


def candidate(params, ids, tags):
    tables = params["bert"]["embeddings"]
    words, positions = tables["word_embeddings"]["weight"][ids], tables["position_embeddings"]["weight"][: ids.shape[1]]
    x = norm(tables["LayerNorm"], words + positions)  # culprit
    for i in range(DEPTH):
        p = params["bert"]["encoder"]["layer"][str(i)]
        q, k, v = (dense(p["attention"]["self"][n], x).reshape(*ids.shape, HEADS, -1) for n in ("query", "key", "value"))
        mixed = linen.dot_product_attention(q, k, v, mask=(ids > 0)[:, None, None])
        x = add_and_norm(p["attention"]["output"], mixed.reshape(x.shape), x)
        x = add_and_norm(p["output"], jax.nn.gelu(dense(p["intermediate"]["dense"], x), approximate=False), x)
    logp = jax.nn.log_softmax(dense(params["classifier"], x))
    return -jnp.sum(logp * jax.nn.one_hot(tags, 5)) / jnp.sum(tags >= 0)


def make_args():
    rng, params = np.random.default_rng(43), {}
    for name, p in model.named_parameters():
        node, (*parents, leaf) = params, name.split(".")
        for parent in parents:
            node = node.setdefault(parent, {})
        node[leaf] = jnp.array(p.detach().numpy())
    valid = np.arange(9) < np.array([9, 5, 7, 8])[:, None]
    batch = rng.integers(1, 48, (4, 9)) * valid, np.where(valid, rng.integers(0, 5, (4, 9)), -100)
    return params, *(jnp.asarray(a, jnp.int32) for a in batch)
