"""The check `jit`: the function's own Python code, run one operation at a time, against the compiled program."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from ..._jax.arrays import is_concrete
from ..._jaxpr.interpreter import Interpreter, Rule
from ..._jaxpr.sites import CALLS, CONTROL, Site, all_sites
from ..._replay.runner import Runner
from ..._report.evidence.itself import RunsDiffer, SelfCheck, WaysAgree, WaysDisagree
from .baseline import Baseline, Conclusions
from .compiler import blame_compiler
from .impure import changed_trace, impure_lines
from .jitted import Results
from .search import has_site

# Without `jit`, a loop runs in Python. This many operations take a few seconds there.
MAX_EAGER_OPERATIONS = 20_000
_MAPS = frozenset({"shard_map", "xla_pmap"})


def eager_against_jit(baseline: Baseline) -> Conclusions:
    if mismatch := baseline.between_runs:
        yield RunsDiffer(mismatch)
        yield RunsDiffer(mismatch, impure_lines(baseline))
        return
    if changed := changed_trace(baseline):
        baseline.has_impure_derivative = changed.in_derivative
        yield changed
        return

    in_python = _run_python(baseline)
    eager = in_python or _run_operations(baseline)
    verdict = baseline.judge(eager, baseline.results)
    if isinstance(verdict, WaysAgree):
        yield dataclasses.replace(verdict, loops_were_compiled=in_python is None)
        return
    yield (found := WaysDisagree(SelfCheck.JIT, verdict))
    # With a loop, the traced operations can't all be run one at a time, and so Python's share can't be told apart.
    if in_python and not has_site(baseline.jitted.jaxpr, CONTROL):
        traced = _run_operations(baseline)
        if baseline.agree_again(traced, baseline.results, verdict):
            yield dataclasses.replace(found, arises_in_python=True)
            return
    yield (found := dataclasses.replace(found, is_rounding=_is_rounding(baseline)))
    yield from blame_compiler(found, baseline.jitted, lambda results: baseline.agree_again(eager, results, verdict))


def _is_rounding(baseline: Baseline) -> bool:
    """Whether compiling the program makes no difference in 64 bits."""
    program = baseline.program
    jaxpr, _ = program.wide
    with program.in_64_bits():
        compiled = Runner(jaxpr, range(len(jaxpr.outvars)), compiled=True, original=program.opened)
    return baseline.equals_exact(program.run_wide(program.wide_inputs(), compiled))


def _run_python(baseline: Baseline) -> Results | None:
    """Call the function under `jax.disable_jit`, which also undoes the user's own `jit`. None if that fails."""
    call = baseline.subject.traced.call
    # Without `jit`, each operation in a `shard_map` is compiled for the whole mesh, and some collectives are refused.
    if call is None or has_site(baseline.jitted.jaxpr, _MAPS) or _operation_count(baseline) > MAX_EAGER_OPERATIONS:
        return None
    # The function gets copies, in case it donates an argument, deletes it, or writes to one that is NumPy's.
    call = call.replaced([x.copy() if isinstance(x, np.ndarray) else x for x in call.arrays])
    copies = [jax.device_put(x, may_alias=False) if is_concrete(x) else x for x in baseline.arguments]
    try:
        with jax.set_mesh(baseline.mesh), jax.disable_jit():
            results = Results(baseline.with_gradients(call.run_to_diagnose)(*copies))
    except Exception:  # for example, JAX refuses a scan of length 0 without `jit`
        return None
    shapes = [[summary.shape for summary in run.summaries] for run in (results, baseline.results)]
    return results if shapes[0] == shapes[1] else None


def _operation_count(baseline: Baseline) -> int:
    """About how many operations the program runs, with those in loops counted for each iteration."""

    def repeats(loop: Site) -> int:
        if loop.name == "while":
            return baseline.program.replay.iterations
        return loop.eqn.params["length"] if loop.name == "scan" else 1

    return sum(math.prod(map(repeats, site.lineage[1:])) for site in all_sites(baseline.jitted.jaxpr))


def _run_operations(baseline: Baseline) -> Results:
    """Run the traced program one operation at a time. Each loop, branch and `shard_map` is compiled as a whole."""

    def compiled(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
        return jax.jit(lambda *args: interpreter.default(site, args))(*args)

    def choose(site: Site) -> Rule | None:
        if any(outer.name in CONTROL | _MAPS for outer in site.lineage[1:]):
            return None
        if site.name in _MAPS:
            return compiled
        return Interpreter.enter if site.name in CALLS else None

    with jax.set_mesh(baseline.mesh):
        return Results(baseline.jitted.function(choose, inline=True)(*baseline.arguments))
