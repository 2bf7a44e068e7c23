"""Takes its window, Fourier matrix and positions from NumPy tables instead of jnp and an FFT; nothing went wrong."""

import jax
import jax.numpy as jnp
import numpy as np

DIFFERS = "none"
ARGNUMS = 0
FRAME, HOP, FRAMES, WIDTH = 32, 16, 9, 12


def reference(params, audio, labels):
    window = 0.5 - 0.5 * jnp.cos(2 * jnp.pi * jnp.arange(FRAME) / FRAME)
    frames = jnp.stack([audio[:, i * HOP : i * HOP + FRAME] for i in range(FRAMES)], 1)
    spectrum = jnp.fft.rfft(frames * window)
    x = jnp.log(spectrum.real**2 + spectrum.imag**2 + 0.1) @ params["stem"]
    angles = jnp.arange(FRAMES)[:, None] / 1000 ** (jnp.arange(0, WIDTH, 2) / WIDTH)
    x = x + jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)
    for p in params["layers"]:
        x = x + jax.nn.gelu(x @ p["up"]) @ p["down"]
    return -jnp.take_along_axis(jax.nn.log_softmax(x.mean(1) @ params["head"]), labels[:, None], 1).mean()


PHASES = 2 * np.pi * np.outer(np.arange(FRAME), np.arange(FRAME // 2 + 1)) / FRAME
BASIS = (np.hanning(FRAME + 1)[:-1, None] * np.stack([np.cos(PHASES), np.sin(PHASES)])).astype(np.float32)
ANGLES = np.outer(np.arange(FRAMES), np.exp(-np.log(1000) * np.arange(WIDTH // 2) * 2 / WIDTH))
POSITIONS = np.hstack([np.sin(ANGLES), np.cos(ANGLES)]).astype(np.float32)
INDEX = HOP * np.arange(FRAMES)[:, None] + np.arange(FRAME)


def candidate(params, audio, labels):
    power = jnp.square(jnp.einsum("btn,snk->sbtk", audio[:, INDEX], BASIS)).sum(0)
    x = POSITIONS + jnp.dot(jnp.log(0.1 + power), params["stem"])
    for p in params["layers"]:
        x += jnp.einsum("btf,fd->btd", jax.nn.gelu(jnp.einsum("btd,df->btf", x, p["up"])), p["down"])
    logits = jnp.einsum("btd,dc->bc", x, params["head"]) / FRAMES
    return jnp.mean(jax.nn.logsumexp(logits, 1) - logits[jnp.arange(len(labels)), labels])


def make_args():
    rng = np.random.default_rng(53)
    init = lambda *shape: jnp.asarray(rng.normal(size=shape) / shape[0] ** 0.5, jnp.float32)
    normal = lambda *shape: jnp.asarray(rng.normal(size=shape), jnp.float32)
    layers = [{"up": init(WIDTH, 28), "down": init(28, WIDTH)} for _ in range(2)]
    params = {"stem": 0.5 * init(17, WIDTH), "layers": layers, "head": init(WIDTH, 5)}
    return params, normal(6, 160), jnp.asarray(rng.integers(0, 5, 6), jnp.int32)
