"""Warnings for safe primitives that were given input from well outside their domain."""

from typing import Any

import jax
import jax.numpy as jnp

from .._program import compat, source
from .._program.calls import Traced
from .._program.interpreter import Interpreter
from .._program.local import quiet_rule
from .._program.sites import CUSTOM, LOOPS, Site
from .._report import Finding, number, show
from .._safe.elementwise import OUTSIDE
from .words import at, finding_at


def _is_safe_primitive(site: Site) -> bool:
    if site.name not in CUSTOM or compat.custom_name(site.eqn) not in OUTSIDE:
        return False
    own = source.authorship(compat.rule_definition(site.eqn)[0]) == source.FRAMEWORK
    return own and not any(outer.name == "shard_map" for outer in site.lineage)


def clamped_findings(traced: Traced) -> list[Finding]:
    def watch(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
        outside, operand = jnp.broadcast_arrays(*OUTSIDE[compat.custom_name(site.eqn)][1](*map(jnp.asarray, args)))
        count, *earliest = interpreter.state[site.path]
        if outside.size:
            index = jnp.argmax(outside)
            now = (
                index.astype(jnp.int32),
                operand.ravel()[index].astype(float),
                jnp.asarray(interpreter.iterations, jnp.int32),
            )
            earliest = [jnp.where(count > 0, old, new) for old, new in zip(earliest, now)]
            interpreter.state[site.path] = (count + jnp.sum(outside, dtype=jnp.int32), *earliest)
        return interpreter.default(site, args)

    interpreter = Interpreter(traced.jaxpr, lambda site: watch if _is_safe_primitive(site) else quiet_rule(site))
    sites = list(filter(_is_safe_primitive, interpreter.sites))
    if not sites:
        return []

    def run(*values: Any) -> Any:
        for site in sites:
            iterations = jnp.zeros(sum(outer.name in LOOPS for outer in site.lineage), jnp.int32)
            interpreter.state[site.path] = (jnp.int32(0), jnp.int32(0), jnp.zeros((), float), iterations)
        interpreter(*values)
        return interpreter.state

    state, findings = jax.device_get(jax.jit(run)(*traced.values)), {}
    for site in sites:
        count, index, value, iterations = state[site.path]
        if count:
            name, aval = compat.custom_name(site.eqn), site.eqn.outvars[0].aval
            element = [int(i) for i in jnp.unravel_index(index, aval.shape)]  # pyright: ignore[reportAttributeAccessIssue]
            cause = (
                f"{name} got {show(value)}{at(element)}, and clamped it. It needs {OUTSIDE[name][0]}; "
                f"{count} {'entry was' if count == 1 else 'entries were'} further outside than rounding explains."
            )
            fields = {"severity": "warning", "phase": "forward", "iterations": [int(i) for i in iterations]}
            fields |= {
                "title": f"{name} clamped its input",
                "details": {"element": element, "operands": [number(value)]},
            }
            fix = "Find why the input leaves the domain: the result is finite, but it gets no gradient there."
            findings.setdefault((site.line, name), finding_at(site, "clamped", cause, fix, **fields))
    return list(findings.values())
