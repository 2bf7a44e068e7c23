"""`gg.audit_step` on the transformer: its time over that of compiling the step, and its peak memory over the step's.

python audit_step.py

Each figure comes from a process of its own, so that nothing has been compiled before.
"""

import sys
import time

import jax
import optax
from common import apart, peak_megabytes, table
from workloads import transformer

import gradguard as gg

MODELS = {
    "transformer": {},
    "the same with 4 microbatches summed and not averaged": {},
    "6 layers of width 512, 16 × 128 tokens": {"layers": 6, "width": 512, "batch": 16, "length": 128},
}
MICROBATCHES = 4


def train_step(name):
    is_faulty = "microbatches" in name
    loss, (params, tokens) = transformer(**MODELS[name])
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))

    def step(params, opt_state, tokens):
        if is_faulty:
            values, grads = jax.lax.map(lambda part: jax.value_and_grad(loss)(params, part), tokens)
            value, grads = values.mean(), jax.tree.map(lambda g: g.sum(0), grads)
        else:
            value, grads = jax.value_and_grad(loss)(params, tokens)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, value

    if is_faulty:
        tokens = jax.random.randint(jax.random.key(1), (MICROBATCHES, *tokens.shape), 0, 512)
    return jax.jit(step, donate_argnums=(0, 1)), (params, optimizer.init(params), tokens)


def one(name, what):
    step, (params, opt_state, tokens) = train_step(name)
    jax.block_until_ready(opt_state)
    start = time.perf_counter()
    if what == "audit":
        report = gg.audit_step(step)(params, opt_state, tokens)
        answer = ",".join(finding.details["check"] for finding in report.findings) or "none"
        elapsed = time.perf_counter() - start
    else:
        compiled = step.lower(params, opt_state, tokens).compile()
        elapsed = time.perf_counter() - start
        for _ in range(3):
            start = time.perf_counter()
            params, opt_state, _ = jax.block_until_ready(compiled(params, opt_state, tokens))
        answer = time.perf_counter() - start
    print(elapsed, peak_megabytes(), answer)


def main():
    rows = []
    for name in MODELS:
        (compiling, plain, step), (auditing, peak, answer) = (apart(__file__, name, what) for what in ("step", "audit"))
        seconds = [float(step), float(compiling), float(auditing), float(auditing) / float(compiling)]
        rows.append([name, answer, *seconds, round(float(plain)), round(float(peak)), float(peak) / float(plain)])
    columns = ["", "findings", "step, s", "compile, s", "audit, s", "ratio", "step, MB", "audit, MB", "ratio"]
    table("An audit of an AdamW step with clipping", columns, rows)


if __name__ == "__main__":
    one(*sys.argv[1:]) if sys.argv[1:] else main()
