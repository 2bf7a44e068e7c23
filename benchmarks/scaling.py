"""How the diagnosis grows with the length of a loop and the depth of a model, each run in a process of its own."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from common import apart, peak_megabytes, seconds, table
from workloads import transformer

import gradguard as gg


def long_scan(steps):
    def loss(x):
        def step(state, t):
            return state + 1e-6 * jnp.sqrt(0.9 * steps - 0.5 - t) * jnp.sin(state + x), None

        return jax.lax.scan(step, jnp.zeros(8192), jnp.arange(float(steps)))[0].sum()

    def run():
        assert gg.explain(loss)(jnp.ones(8192)).findings[0].iterations == [steps * 9 // 10]

    return run


def unrolled(layers):
    def loss(weights, x):
        for i, weight in enumerate(weights):
            x = x + 0.01 * jnp.tanh(x @ weight)
            if i == layers // 2:
                x = x / (1 + jnp.linalg.norm(x, axis=1, keepdims=True))
        return jnp.mean(x**2)

    weights = list(np.random.default_rng(0).normal(size=(layers, 32, 32)).astype(np.float32))
    padded = jnp.ones((8, 32)).at[-1].set(0)

    def run():
        (finding,) = gg.explain(loss)(weights, padded).findings
        assert finding.operation == "jnp.linalg.norm" and "proof" in finding.details

    return run


def deep_model(layers):
    loss, args = transformer(layers, width=32, vocabulary=64, batch=2, length=16)
    return lambda: gg.gradient_flow(loss)(*args).to_html()


if sys.argv[1:]:
    make = {"scan": long_scan, "unrolled": unrolled, "layers": deep_model}[sys.argv[1]]
    print(seconds(make(int(sys.argv[2]))), peak_megabytes())
else:
    rows = []
    for kind, label, sizes in (
        ("scan", "`explain`, fault at 90% of a scan", (10_000, 100_000)),
        ("unrolled", "`explain`, with a proven fix, unrolled layers", (100, 1_000)),
        ("layers", "`gradient_flow` and its page, transformer layers", (24, 240)),
    ):
        (t0, m0), (t1, m1) = (map(float, apart(__file__, kind, size)) for size in sizes)
        rows.append(
            [label, "{:,} → {:,}".format(*sizes), f"{t0:.1f} → {t1:.1f}", t1 / t0, f"{m0:.0f} → {m1:.0f}", m1 / m0]
        )
    table("Ten times the size", ["", "size", "seconds", "ratio", "peak MB", "ratio"], rows)
