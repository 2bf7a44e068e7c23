"""Computes a PPO loss's advantages by a reverse scan; the running sum is carried across the end of an episode."""

import jax
import jax.numpy as jnp
import numpy as np

DIFFERS = "value"
ARGNUMS = 0
GAMMA, LAMBDA, CLIP = 0.99, 0.9, 0.2


def reference(params, states, actions, old_logp, rewards, done):
    h = jnp.tanh(states @ params["trunk"])
    values, logp = h @ params["value"], jax.nn.log_softmax(h[:-1] @ params["policy"])
    fixed, last, rows = jax.lax.stop_gradient(values), 0.0, []
    for t in reversed(range(len(rewards))):
        alive = 1 - done[t]
        delta = rewards[t] + GAMMA * fixed[t + 1] * alive - fixed[t]
        last = delta + GAMMA * LAMBDA * alive * last
        rows.append(last)
    advantages = jnp.stack(rows[::-1])
    scaled = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    ratio = jnp.exp(jnp.take_along_axis(logp, actions[..., None], -1)[..., 0] - old_logp)
    policy = -jnp.minimum(ratio * scaled, jnp.clip(ratio, 1 - CLIP, 1 + CLIP) * scaled).mean()
    return policy + 0.5 * jnp.mean((values[:-1] - advantages - fixed[:-1]) ** 2)


def advantages_of(values, rewards, done):
    deltas = rewards - values[:-1] + jnp.where(done > 0, 0, GAMMA * values[1:])

    def back(running, step):
        delta, ended = step
        running = delta + (GAMMA * LAMBDA) * running  # culprit
        return running, running

    return jax.lax.scan(back, jnp.zeros((), values.dtype), (deltas, done), reverse=True)[1]


def candidate(params, states, actions, old_logp, rewards, done):
    heads = jnp.column_stack([params["value"], params["policy"]])
    out = jnp.einsum("teh,ho->eto", jnp.tanh(states @ params["trunk"]), heads)
    values, logits = out[..., 0], out[:, :-1, 1:]
    advantages = jax.vmap(advantages_of, (0, 1, 1))(jax.lax.stop_gradient(values), rewards, done)
    returns = jax.lax.stop_gradient(values[:, :-1]) + advantages
    centred = advantages - advantages.mean()
    scaled = centred / (jnp.sqrt(jnp.mean(centred**2)) + 1e-8)
    chosen = jnp.sum(logits * jax.nn.one_hot(actions.T, logits.shape[-1]), -1)
    ratio = jnp.exp(chosen - jax.nn.logsumexp(logits, -1) - old_logp.T)
    bounded = jnp.where(scaled > 0, jnp.minimum(ratio, 1 + CLIP), jnp.maximum(ratio, 1 - CLIP))
    return jnp.mean(jnp.square(returns - values[:, :-1]) / 2 - bounded * scaled)


def make_args():
    rng = np.random.default_rng(49)
    init = lambda *shape: jnp.asarray(rng.normal(size=shape) / shape[0] ** 0.5, jnp.float32)
    normal = lambda *shape: jnp.asarray(rng.normal(size=shape), jnp.float32)
    params = {"trunk": init(6, 20), "value": init(20), "policy": init(20, 3)}
    actions, done = jnp.asarray(rng.integers(0, 3, (12, 5)), jnp.int32), rng.random((12, 5)) < 0.08
    return params, normal(13, 5, 6), actions, 0.2 * normal(12, 5) - 1.1, normal(12, 5), jnp.asarray(done, jnp.float32)
