"""How often a watch names the right origin, and keeps quiet in a healthy run: `python origins.py [SEEDS] [RUN ...]`."""

import logging
import sys

from common import table
from watch.runs import FAULTY, HEALTHY, train
from watch.slow_runs import DIVERGING, RISING, is_right

import gradguard as gg

RUNS = FAULTY | DIVERGING | HEALTHY | RISING


def origin_of(run):
    """That of the first error or, if there is none, of the first warning."""
    reports = []
    train(run, gg.watch(run.step, on_fault=reports.append), until=lambda: not all(report.ok for report in reports))
    gg.wait()
    decisive = [report for report in reports if not report.ok] or reports
    return decisive[0].findings[0].details["origin"] if decisive else None


def verdict(name, seed):
    run = RUNS[name](seed)
    origin = origin_of(run)
    matches = is_right if name in DIVERGING else lambda origin, expected: expected.items() <= origin.items()
    if origin == run.origin or (origin and run.origin and matches(origin, run.origin)):
        return "right"
    print(f"Expected {run.origin}, and got {origin and origin['text']}", file=sys.stderr)
    return "missed" if origin is None or (run.origin and origin["kind"] == "unknown") else "wrong"


logging.getLogger("gradguard").setLevel(logging.ERROR)
seeds, names = int(sys.argv[1]) if sys.argv[1:] else 10, sys.argv[2:] or list(RUNS)
rows = []
for name in names:
    print(name, file=sys.stderr)
    verdicts = [verdict(name, seed) for seed in range(seeds)]
    rows.append([name.replace("_", " "), *map(verdicts.count, ("right", "missed", "wrong"))])
table(
    f"Origins, on {seeds} seeds of each run. A healthy one is right if it is silent",
    ["run", "right", "missed", "wrong"],
    rows,
)
