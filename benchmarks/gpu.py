"""On a machine with a GPU: run the core tests, check the answers of fixes, safe primitives and verifiers, time every
form, and print the table for the manual. All of it has JAX's default precision, which on a recent GPU is TF32.

It takes under 10 minutes. Each part has a process of its own and a time limit, and a cell that wasn't reached is left
as a dash. Without a GPU it does the same on the CPU, and says so. The status is 1 if anything failed or was cut short.
"""

import importlib.util
import json
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CORE_TESTS = [
    "tests/device/test_hoisting.py",
    "tests/delivery/test_delivery.py",
    "tests/device/test_detect.py",
    "tests/training/test_guard.py",
    "tests/check/test_check.py",
    "tests/checked/test_checked.py",
    "tests/watch/test_watch.py",
]
TEST_SECONDS, ANSWER_SECONDS, TIMING_SECONDS = 170, 140, 280
LARGE = "large transformer"  # 85 million parameters, which would take a CPU too long
# Several processes share the device.
SHARED = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path[1:]])}


def run(arguments, seconds):
    """What a Python process prints, and whether it succeeded in time."""
    options = {"cwd": ROOT, "env": os.environ | SHARED, "stdout": subprocess.PIPE, "timeout": seconds}
    try:
        done = subprocess.run([sys.executable, *arguments], check=False, **options)
    except subprocess.TimeoutExpired as late:
        print(f"Stopped after {seconds:.0f} s: {' '.join(arguments)}", file=sys.stderr)
        return (late.stdout or b"").decode(), False
    return done.stdout.decode(), done.returncode == 0


def run_tests():
    if missing := [name for name in ("pytest", "hypothesis") if not importlib.util.find_spec(name)]:
        print(f"The core tests were not run: install {' and '.join(missing)}, or the `test` extra.")
        return False
    cores = min(os.cpu_count(), 8)
    workers = ["-n", str(cores)] if cores > 2 and importlib.util.find_spec("xdist") else []
    options = ["-q", "--tb=short", "-m", "not slow", *workers]
    printed, passed = run(["-m", "pytest", *options, *CORE_TESTS], TEST_SECONDS)
    print(f"Core tests: {printed.splitlines()[-1]}" if passed else printed, flush=True)
    return passed


def time_forms():
    """Print one line for each cell, as soon as it is known."""
    import jax
    from steps import FORMS, PLAIN, STEPS, WATCHED, Loop, step_ratio
    from workloads import WORKLOADS, transformer

    import gradguard as gg

    warnings.simplefilter("ignore", gg.GradientWarning)  # the steps repeat one batch, which looks like drift
    workloads, forms = dict(WORKLOADS), FORMS | {"`watch`": WATCHED}
    if jax.default_backend() != "cpu":
        workloads[LARGE] = lambda: transformer(layers=12, width=768, heads=12, vocabulary=1024, length=256)
    say = lambda *line: print(json.dumps(line), flush=True)
    say(f"jax {jax.__version__}, {jax.devices()[0].device_kind}", list(forms), list(workloads))
    for name, workload in workloads.items():
        loss, args = workload()
        with ThreadPoolExecutor(os.cpu_count()) as pool:  # XLA compiles on several cores only for several threads
            plain, *loops = pool.map(
                lambda form, loss=loss, args=args: Loop(form, loss, args), [PLAIN, *forms.values()]
            )
        say("plain JAX, ms", name, min(plain.seconds() for _ in range(3)) / STEPS * 1e3)
        for form, loop in zip(forms, loops):
            say(form, name, step_ratio(loop, plain, seconds=1.5))


def main():
    passed = run_tests()
    answers, are_right = run([str(ROOT / "benchmarks" / "answers.py")], ANSWER_SECONDS)
    print(answers, end="", flush=True)
    printed, timed = run([__file__, "time"], TIMING_SECONDS)
    if not printed:
        sys.exit("Nothing could be timed.")
    (machine, forms, workloads), *lines = map(json.loads, printed.splitlines())
    cells = {(form, workload): f"{value:.2f}" for form, workload, value in lines}
    if LARGE not in workloads:
        machine += ". There is no GPU here."
    print(f"\nA donated Adam step over plain JAX's\n{machine}\n")
    rows = [[form, *(cells.get((form, name), "–") for name in workloads)] for form in ["plain JAX, ms", *forms]]
    for row in [["", *workloads], ["---"] * (len(workloads) + 1), *rows]:
        print("| " + " | ".join(row) + " |")
    sys.exit(not (passed and are_right and timed))


if sys.argv[1:] == ["time"]:
    time_forms()
else:
    main()
