"""gradguard, checkify and jax_debug_nans on the labelled programs. Each program gets a process of its own."""

import re
import statistics
import sys
import time
import traceback

import jax
from common import apart, table
from jax.experimental import checkify
from support import cases, load

import gradguard as gg


def gradguard(case, args):
    reports = []
    jax.block_until_ready(jax.jit(gg.checked_value_and_grad(case.loss, on_fault=reports.append))(*args))
    start = time.perf_counter()
    gg.wait()
    if not reports:
        return None, 0
    finding = reports[0].findings[0]
    return [*(frame.line for frame in finding.frames), finding.input], time.perf_counter() - start


def with_checkify(case, args):
    start = time.perf_counter()
    error, _ = jax.jit(checkify.checkify(jax.value_and_grad(case.loss), checkify.float_checks))(*args)
    if (exception := error.get_exception()) is None:
        return None, 0
    frames = exception.traceback_info.frames if getattr(exception, "traceback_info", None) else []
    return [frame.line_num for frame in frames if frame.file_name == case.__file__], time.perf_counter() - start


def debug_nans(case, args):
    start = time.perf_counter()
    try:
        with jax.debug_nans(True), jax.debug_infs(True):
            jax.block_until_ready(jax.jit(jax.value_and_grad(case.loss))(*args))
    except FloatingPointError as error:
        text = "".join(traceback.format_exception(error)).split("The above exception")[0]
        return [int(n) for n in re.findall(re.escape(case.__file__) + r'", line (\d+)', text)][
            ::-1
        ], time.perf_counter() - start
    return None, 0


TOOLS = {"gradguard": gradguard, "checkify": with_checkify, "jax_debug_nans": debug_nans}


def judge(tool, name):
    case = load(name)
    try:
        lines, elapsed = TOOLS[tool](case, case.make_args())
    except Exception:
        return "crashed", 0
    if case.FAULT == "none" or lines is None:
        return "silent" if lines is None else "alarm", 0
    with open(case.__file__) as file:
        marked = [n for n, text in enumerate(file, 1) if text.endswith("# culprit\n")]
    right = marked[0] in lines[: 3 if "custom" in name else 1] if marked else case.CULPRIT_INPUT in str(lines[-1:])
    return "right" if right else "elsewhere", elapsed


if sys.argv[1:]:
    print(*(word for tool in TOOLS for word in judge(tool, sys.argv[1])))
else:
    faulty, healthy = ([apart(__file__, name) for name in cases(fault)] for fault in ("nonfinite", "none"))
    rows = []
    for i, tool in enumerate(TOOLS):
        count = lambda results, verdict, i=i: sum(result[2 * i] == verdict for result in results)
        times = [float(result[2 * i + 1]) for result in faulty if result[2 * i] in ("right", "elsewhere")]
        verdicts = [count(faulty, verdict) for verdict in ("right", "elsewhere", "silent")]
        rows.append(
            [
                tool,
                *verdicts,
                count(healthy, "alarm"),
                count(faulty + healthy, "crashed"),
                statistics.median(times),
                max(times),
            ]
        )
    columns = ["", "right line or input", "elsewhere", "missed", "false alarms", "crashed", "median s", "longest s"]
    table(f"{len(faulty)} faulty and {len(healthy)} healthy programs", columns, rows)
