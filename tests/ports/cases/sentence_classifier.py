"""Ports a transformers BERT classifier to a scan over stacked layers with fused qkv; nothing went wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import transformers

DIFFERS = "none"
ARGNUMS = 0
WIDTH, HEADS, DEPTH = 24, 3, 3

torch.manual_seed(11)
config = transformers.BertConfig(
    vocab_size=50, hidden_size=WIDTH, num_hidden_layers=DEPTH, num_attention_heads=HEADS, intermediate_size=40,
    max_position_embeddings=16, num_labels=4, initializer_range=0.1,
)
model = transformers.BertForSequenceClassification(config).eval()


def reference(ids, mask, segments, labels):
    return model(ids.long(), attention_mask=mask, token_type_ids=segments.long(), labels=labels.long()).loss


def norm(x, p):
    return jax.nn.standardize(x, epsilon=1e-12) * p[0] + p[1]


def dense(x, p):
    return x @ p[0] + p[1]


def candidate(params, ids, mask, segments, labels):
    def block(x, p):
        q, k, v = (t.reshape(*ids.shape, HEADS, -1) for t in jnp.split(dense(x, p["qkv"]), 3, -1))
        mixed = jax.nn.dot_product_attention(q, k, v, mask=mask[:, None, None, :] > 0)
        x = norm(x + dense(mixed.reshape(x.shape), p["out"]), p["ln1"])
        hidden = jax.nn.gelu(dense(x, p["up"]), approximate=False)
        return norm(x + dense(hidden, p["down"]), p["ln2"]), None

    x = params["position"][: ids.shape[1]] + params["word"][ids] + params["segment"][segments]
    x, _ = jax.lax.scan(block, norm(x, params["ln"]), params["blocks"])
    logits = dense(jnp.tanh(dense(x[:, 0], params["pool"])), params["head"])
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def make_args():
    arr = lambda t: jnp.array(t.detach().numpy())
    pair = lambda m: (arr(m.weight).T, arr(m.bias))

    def convert(layer):
        own, out = layer.attention.self, layer.attention.output
        qkv = tuple(jnp.concatenate(t, -1) for t in zip(pair(own.query), pair(own.key), pair(own.value)))
        return {
            "qkv": qkv, "out": pair(out.dense), "ln1": pair(out.LayerNorm), "up": pair(layer.intermediate.dense),
            "down": pair(layer.output.dense), "ln2": pair(layer.output.LayerNorm),
        }

    e = model.bert.embeddings
    params = {
        "word": arr(e.word_embeddings.weight), "position": arr(e.position_embeddings.weight),
        "segment": arr(e.token_type_embeddings.weight), "ln": pair(e.LayerNorm),
        "blocks": jax.tree.map(lambda *t: jnp.stack(t), *map(convert, model.bert.encoder.layer)),
        "pool": pair(model.bert.pooler.dense), "head": pair(model.classifier),
    }
    rng = np.random.default_rng(11)
    mask = np.arange(10) < np.array([10, 6, 8, 7, 9])[:, None]
    batch = rng.integers(1, 50, (5, 10)) * mask, mask, (np.arange(10) >= 4) * mask, rng.integers(0, 4, 5)
    return params, *(jnp.asarray(a, jnp.int32) for a in batch)
