"""Ports a transformers GPT-2 from its state dict and so trains the output head as a copy where the original ties it to the embedding."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import transformers

DIFFERS = "gradient"
ARGNUMS = 0
HEADS, DEPTH = 2, 2

torch.manual_seed(25)
config = transformers.GPT2Config(vocab_size=37, n_positions=12, n_embd=16, n_layer=DEPTH, n_head=HEADS, bos_token_id=0, eos_token_id=0)
model = transformers.GPT2LMHeadModel(config).eval()


def reference(tokens):
    return model(tokens.long(), labels=tokens.long()).loss


def sequence_loss(params, tokens):
    get = lambda name: params["transformer." + name]
    dense = lambda name, x: x @ get(name + ".weight") + get(name + ".bias")
    norm = lambda name, x: jax.nn.standardize(x, epsilon=1e-5) * get(name + ".weight") + get(name + ".bias")
    x = get("wte.weight")[tokens] + get("wpe.weight")[: len(tokens)]
    for i in range(DEPTH):
        qkv = dense(f"h.{i}.attn.c_attn", norm(f"h.{i}.ln_1", x))
        q, k, v = qkv.reshape(len(x), 3, HEADS, -1).transpose(1, 2, 0, 3)
        probs = jax.nn.softmax(q @ k.mT / q.shape[-1] ** 0.5 - 1e10 * (1 - jnp.tri(len(x))))
        x += dense(f"h.{i}.attn.c_proj", (probs @ v).swapaxes(0, 1).reshape(x.shape))
        x += dense(f"h.{i}.mlp.c_proj", jax.nn.gelu(dense(f"h.{i}.mlp.c_fc", norm(f"h.{i}.ln_2", x))))
    x = norm("ln_f", x)
    logits = x @ params["lm_head.weight"].T  # culprit
    return optax.softmax_cross_entropy_with_integer_labels(logits[:-1], tokens[1:])


def candidate(params, tokens):
    return jax.vmap(sequence_loss, (None, 0))(params, tokens).mean()


def make_args():
    masks = (".attn.bias", ".attn.masked_bias")
    params = {name: jnp.array(t.numpy()) for name, t in model.state_dict().items() if not name.endswith(masks)}
    return params, jnp.asarray(np.random.default_rng(25).integers(0, 37, (4, 10)), jnp.int32)
