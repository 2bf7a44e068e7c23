"""distilgpt2 in bfloat16: `explain(verify=True)`, healthy and with a planted fault. Needs the `gpt2` extra."""

import sys
import time

import jax
import jax.numpy as jnp
from common import apart, peak_megabytes, table
from distilgpt2 import batch, loss, pretrained

import gradguard as gg


def planted(model, tokens):
    """The same loss, from the chance of a miss. Near 1, bfloat16 keeps too little of that."""
    chances = jax.nn.softmax(model(tokens[:, :-1]).astype(jnp.float32))
    hit = jnp.take_along_axis(chances, tokens[:, 1:, None], axis=-1)
    miss = (1 - hit).astype(jnp.bfloat16)  # the planted fault
    return -jnp.mean(jnp.log(1 - miss + 1e-4).astype(jnp.float32))


def measure(what):
    model, tokens = pretrained(jnp.bfloat16), batch()
    start = time.perf_counter()
    if what == "step":
        jax.block_until_ready(jax.jit(jax.value_and_grad(loss))(model, tokens))
        return time.perf_counter() - start, peak_megabytes()
    report = gg.explain(loss if what == "healthy" else planted, verify=True)(model, tokens)
    elapsed = time.perf_counter() - start
    print(report)
    if what == "healthy":
        assert not report.findings
    else:
        assert report.findings[0].kind == "inaccurate" and "the planted fault" in report.findings[0].frames[0].source
    return elapsed, peak_megabytes()


if __name__ == "__main__" and sys.argv[1:]:
    print(*measure(sys.argv[1]))
elif __name__ == "__main__":
    found = {what: [float(x) for x in apart(__file__, what)] for what in ("step", "healthy", "fault")}
    table(
        "distilgpt2 in bfloat16, batch of 2 × 64 tokens",
        ["loss", "seconds", "peak memory, as a multiple of a step's"],
        [[what, round(found[what][0]), found[what][1] / found["step"][1]] for what in ("healthy", "fault")],
    )
