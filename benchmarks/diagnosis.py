"""The time from a failing step to its report, beside the time to compile the plain step.

Each run has a process of its own, so that nothing is compiled yet. The clock starts when the failing step has returned.
"""

import logging
import statistics
import sys
import time

import jax
import jax.numpy as jnp
from common import apart, seconds, table
from workloads import transformer

import gradguard as gg

REPEATS = 3


def with_fault(fault, layers):
    healthy, (params, tokens) = transformer(layers)
    if fault == "overflow":
        params["blocks"][layers // 2]["up"] *= 1e30
        return healthy, (params, tokens)

    def in_gradient(params, tokens):
        embedding = params["embed"] * (jnp.arange(len(params["embed"])) > 0)[:, None]  # row 0 is padding
        return healthy(params, tokens) + 1e-4 * jnp.linalg.norm(embedding, axis=1).sum()

    def in_loss(params, tokens):
        return jnp.log(healthy(params, tokens) - 100)

    return {"gradient": in_gradient, "loss": in_loss}[fault], (params, tokens)


class LastLine(logging.Handler):
    """The location is the last line that is logged before the report."""

    def emit(self, record):
        self.time = time.perf_counter()


def measure(fault, layers):
    loss, args = with_fault(fault, layers)
    jax.block_until_ready(args)
    plain = seconds(lambda: jax.jit(jax.value_and_grad(loss)).lower(*args).compile())
    reports, last_line = [], LastLine()
    logging.getLogger("gradguard").addHandler(last_line)
    step = jax.jit(gg.checked_value_and_grad(loss, on_fault=reports.append))

    def time_to_report():
        jax.block_until_ready(step(*args))
        start = time.perf_counter()
        gg.wait()
        return last_line.time - start, time.perf_counter() - start

    (located, first), (_, again) = time_to_report(), time_to_report()
    for report in reports:
        (finding,) = report.findings
        assert finding.frames and bool(report.patch()) == (fault != "loss"), report
    return plain, located, first, again


if sys.argv[1:]:
    print(*measure(sys.argv[1], int(sys.argv[2])))
else:
    rows = []
    for fault, label in (
        ("gradient", "a norm at zero, with a proven fix"),
        ("loss", "a negative logarithm, which a clamp would mask"),
        ("overflow", "an overflow in the middle layer, with a proven fix"),
    ):
        for layers in (4, 40):
            runs = [[float(word) for word in apart(__file__, fault, layers)] for _ in range(REPEATS)]
            plain, located, first, again = (statistics.median(column) for column in zip(*runs))
            rows.append(
                [label, layers, plain, located, first, again, statistics.median(run[2] / run[0] for run in runs)]
            )
    columns = [
        "fault",
        "layers",
        "plain compile, s",
        "location, s",
        "report, s",
        "same fault again, s",
        "report / compile",
    ]
    table("From a failing step to its report", columns, rows)
