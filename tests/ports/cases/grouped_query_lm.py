"""Ports a transformers Llama to a rematerialised scan with permuted q and k rows and complex rotary phases; nothing went wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import transformers

DIFFERS = "none"
ARGNUMS = 0
WIDTH, HEADS, GROUPS, HEAD = 32, 4, 2, 8

torch.manual_seed(31)
config = transformers.LlamaConfig(
    vocab_size=43, hidden_size=WIDTH, intermediate_size=44, num_hidden_layers=2, num_attention_heads=HEADS,
    num_key_value_heads=GROUPS, max_position_embeddings=16, initializer_range=0.1, tie_word_embeddings=True,
)
model = transformers.LlamaForCausalLM(config).eval()


def reference(tokens):
    return model(tokens.long(), labels=tokens.long(), use_cache=False).loss


def rms(x, scale):
    return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6) * scale


def rotate(x):
    angle = jnp.outer(jnp.arange(x.shape[1]), 1e4 ** (-jnp.arange(0, HEAD, 2) / HEAD))
    z = jax.lax.complex(x[..., ::2], x[..., 1::2]) * jnp.exp(1j * angle)[:, None]
    return jnp.stack([z.real, z.imag], -1).reshape(x.shape)


@jax.checkpoint
def block(x, p):
    h = rms(x, p["norm1"])
    q, k, v = (jnp.einsum("btd,hed->bthe", h, p[name]) for name in "qkv")
    x += jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True).reshape(x.shape) @ p["o"]
    gate, up = jnp.split(rms(x, p["norm2"]) @ p["gate_up"], 2, -1)
    return x + (jax.nn.silu(gate) * up) @ p["down"], None


def candidate(params, tokens):
    x, _ = jax.lax.scan(block, params["embed"][tokens], params["blocks"])
    logits = rms(x, params["norm"]) @ params["embed"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:]).mean()


def make_args():
    arr = lambda m: jnp.array(m.weight.detach().numpy())
    interleave = lambda m: arr(m).reshape(-1, 2, HEAD // 2, WIDTH).swapaxes(1, 2).reshape(-1, HEAD, WIDTH)

    def convert(layer):
        a, m = layer.self_attn, layer.mlp
        return {
            "q": interleave(a.q_proj), "k": interleave(a.k_proj), "v": arr(a.v_proj).reshape(GROUPS, HEAD, WIDTH),
            "o": arr(a.o_proj).T, "gate_up": jnp.concatenate([arr(m.gate_proj), arr(m.up_proj)]).T, "down": arr(m.down_proj).T,
            "norm1": arr(layer.input_layernorm), "norm2": arr(layer.post_attention_layernorm),
        }

    blocks = jax.tree.map(lambda *t: jnp.stack(t), *map(convert, model.model.layers))
    params = {"embed": arr(model.model.embed_tokens), "blocks": blocks, "norm": arr(model.model.norm)}
    return params, jnp.asarray(np.random.default_rng(31).integers(0, 43, (3, 11)), jnp.int32)
