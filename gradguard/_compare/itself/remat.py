"""The check `remat`: the gradient without `jax.checkpoint`, against that with it.

If the function has checkpoints, they are taken out. If it has none, one is put around all of it.
"""

import dataclasses
from typing import Any

import jax

from ..._jax.tracebacks import RECOMPUTED
from ..._jaxpr.interpreter import Interpreter
from ..._jaxpr.sites import REMAT, SEALED, Site, all_sites, bodies
from ..._report.evidence.itself import RecomputedDifferently, SelfCheck, WaysAgree, WaysDisagree
from .baseline import IMPURE, Baseline, Conclusions, NotCompared, forward_function
from .compiler import blame_either
from .impure import impure_lines
from .jitted import Jitted


def with_against_without(baseline: Baseline) -> Conclusions:
    if not baseline.wrt:
        raise NotCompared("remat changes only how a gradient is computed, and with argnums=None none is taken")
    plain, checkpointed = _both(baseline)
    if baseline.between_runs:
        recomputed = {
            site.line for site in all_sites(checkpointed.jaxpr) if site.name in IMPURE and RECOMPUTED in site.transforms
        }
        for place in impure_lines(baseline) if recomputed else ():
            if (place.frames[0].file, place.frames[0].line) in recomputed:
                yield RecomputedDifferently(place)
                return
    baseline.require_repeatable()

    runs = [
        (jitted, baseline.results if jitted is baseline.jitted else jitted.run()) for jitted in (plain, checkpointed)
    ]
    verdict = baseline.judge(runs[0][1], runs[1][1])
    if isinstance(verdict, WaysAgree):
        yield verdict
        return
    yield (found := WaysDisagree(SelfCheck.REMAT, verdict))
    is_rounding = baseline.is_same_formula(checkpointed if plain is baseline.jitted else plain)
    yield (found := dataclasses.replace(found, is_rounding=is_rounding))
    yield from blame_either(found, baseline, *runs)


def _both(baseline: Baseline) -> tuple[Jitted, Jitted]:
    """The program without checkpoints, and with them."""
    subject = baseline.subject
    sites = [site for site in all_sites(subject.traced.jaxpr) if site.name in REMAT]
    # One in a function with a custom derivative is not differentiated.
    if any(SEALED.isdisjoint(outer.name for outer in site.lineage) for site in sites):
        plain = forward_function(subject, lambda site: _inlined if site.name in REMAT else None)
        return baseline.jit(plain), baseline.jitted
    try:
        return baseline.jitted, baseline.jit(jax.checkpoint(forward_function(subject)))  # pyright: ignore[reportPrivateImportUsage]
    except Exception as error:
        raise NotCompared.because_of("it can't be put under jax.checkpoint", error) from error


def _inlined(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
    return interpreter.body(site, 0, [args[i] for i in bodies(site.eqn)[0].operands])
