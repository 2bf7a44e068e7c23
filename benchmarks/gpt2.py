"""distilgpt2: the cost of a healthy step, and of explaining its float16 fault. Needs the `gpt2` extra."""

import statistics
import sys

import jax
import jax.numpy as jnp
from common import POOLED, apart, peak_megabytes, seconds, table
from distilgpt2 import batch, loss, pretrained
from workloads import paired_ratio

import gradguard as gg


def stepper(grad, scale=1):
    return jax.jit(lambda model, tokens: grad(loss)(model, tokens, scale))


def measure(what):
    if what == "time":
        return [
            paired_ratio(stepper(gg.checked_value_and_grad), stepper(jax.value_and_grad), (pretrained(), batch()), 20)
        ]
    half, reports = what in ("half", "fault"), []
    checked = lambda loss: gg.checked_value_and_grad(loss, on_fault=reports.append)
    step = stepper(checked if what in ("checked", "fault") else jax.value_and_grad, 2**15 if half else 1)
    jax.block_until_ready(step(pretrained(jnp.float16 if half else jnp.float32), batch()))
    elapsed = seconds(gg.wait)
    assert [bool(report.findings[0].frames) for report in reports] == [True] * (what == "fault")
    return elapsed, peak_megabytes()


if sys.argv[1:]:
    print(*measure(sys.argv[1]))
else:
    found = {what: [float(x) for x in apart(__file__, what)] for what in ("plain", "checked", "half", "fault")}
    times = [[float(apart(__file__, "time", **env)[0]) for _ in range(3)] for env in ({}, POOLED)]
    row = [
        *(f"{statistics.median(x):.2f} ({min(x):.2f} to {max(x):.2f})" for x in times),
        found["checked"][1] / found["plain"][1],
        found["fault"][0],
        found["fault"][1] / found["half"][1],
    ]
    table(
        "distilgpt2, batch of 2 × 64 tokens",
        ["healthy: time", "pooled", "healthy: peak memory", "fault: seconds to explain", "fault: peak memory"],
        [row],
    )
