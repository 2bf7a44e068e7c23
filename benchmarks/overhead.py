"""The cost of a healthy train step over plain JAX's, in time and in compiling, beside checkify and jax_debug_nans."""

import statistics
import warnings

from common import table
from steps import FORMS, PLAIN, STEPS, Loop, compile_seconds, step_ratio
from workloads import WORKLOADS, many_leaves

import gradguard as gg

COMPILED = ["`checked_value_and_grad`", "`@checked` on the loss", '`on_fault="status"`', "`guard`"]
PEER = "`checkify`, float checks"


def step_times():
    rows = [["plain JAX, ms"], *([name] for name in FORMS)]
    for workload in WORKLOADS.values():
        loss, args = workload()
        plain = Loop(PLAIN, loss, args)
        rows[0].append(statistics.median(plain.seconds() for _ in range(5)) / STEPS * 1e3)
        for row, form in zip(rows[1:], FORMS.values()):
            row.append(step_ratio(Loop(form, loss, args), plain, seconds=8))
    table(f"{STEPS} donated Adam steps, over plain JAX", ["", *WORKLOADS], rows)


def compile_times():
    workloads, rows = WORKLOADS | {"1,000 leaves": many_leaves}, [[name] for name in [*COMPILED, PEER]]
    for name, workload in workloads.items():
        loss, args = workload()
        ratios = {form: [] for form in (COMPILED[:2] if name not in WORKLOADS else [*COMPILED, PEER])}
        for _ in range(5 if name in WORKLOADS else 3):
            plain = compile_seconds(PLAIN, loss, args)
            for form, found in ratios.items():
                found.append(compile_seconds(FORMS[form], loss, args) / plain)
        for row in rows:
            row.append(statistics.median(ratios[row[0]]) if row[0] in ratios else "")
    table("Tracing, lowering and compiling that step, over plain JAX", ["", *workloads], rows)


warnings.simplefilter("ignore", gg.GradientWarning)  # the steps repeat one batch, which looks like drift
step_times()
compile_times()
