"""Findings for wrong derivatives: each custom rule is tested on its own, at inputs that it really got."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._program import compat, source
from .._program.bounded import Rerun
from .._program.calls import Call, Traced
from .._program.deadline import check_deadline
from .._program.derivative import substituted
from .._program.graph import Graph, Node, is_inexact
from .._program.interpreter import Interpreter, has_user_rule
from .._program.local import quiet_rule
from .._program.sites import CUSTOM, LOOPS, SEALED, Site
from .._report import Finding, number, show
from .._verify import Code, Verification, deliberate_sites, verify_traced
from .flow import function_of
from .solvers import blame_solver, is_solver
from .words import at, finding_at, listed

FEW, MANY = 12, 4096  # calls in a loop that are tested at first, and if those are right
SAMPLE_BYTES = 64 << 20
PATTERN_SIZE = 2048


def _samples(traced: Traced, site: Site, most: int) -> Iterator[tuple[list[Any], list[int]]]:
    """The operands and loop iterations of up to `most` evenly spaced calls of a site."""
    depth = sum(outer.name in LOOPS for outer in site.lineage)
    avals: list[Any] = [var.aval for var in site.eqn.invars]
    room = SAMPLE_BYTES // max(sum(aval.size * aval.dtype.itemsize for aval in avals), 1)
    slots = min(most, max(room, FEW)) if depth else 1

    def keep(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
        """Every call writes to the next free row, and only a wanted one moves on from it."""
        count, row, wanted, kept = interpreter.state[site.path]
        now = [*args, jnp.asarray(interpreter.iterations, jnp.int32)]
        kept = [old.at[row].set(new) for old, new in zip(kept, now)]
        interpreter.state[site.path] = count + 1, row + (wanted[row] == count).astype(jnp.int32), wanted, kept
        return interpreter.default(site, args)

    @jax.jit
    def run(wanted: Any, *values: Any) -> Any:
        interpreter = Interpreter(traced.jaxpr, lambda other: keep if other.path == site.path else quiet_rule(other))
        kept = [jnp.zeros((slots + 1, *aval.shape), aval.dtype) for aval in avals]
        kept.append(jnp.zeros((slots + 1, depth), jnp.int32))
        interpreter.state[site.path] = jnp.int32(0), jnp.int32(0), jnp.append(wanted, -1), kept
        interpreter(*values)
        return interpreter.state[site.path]

    count, *_, kept = run(np.arange(slots, dtype=np.int32), *traced.values)
    if count > slots:
        *_, kept = run(np.linspace(0, count - 1, slots).round().astype(np.int32), *traced.values)
    return (([x[i] for x in kept[:-1]], kept[-1][i].tolist()) for i in range(min(int(count), slots)))


class RuleTest:
    """One custom call as a function of its own: a fixed random mixture of its outputs."""

    def __init__(self, site: Site, moving: list[int], example: Sequence[Any]) -> None:
        self.site, self.moving = site, moving
        random = np.random.default_rng(0)
        avals: list[Any] = [var.aval for var in site.eqn.outvars]
        self.weights = {
            i: jnp.asarray(random.uniform(0.5, 1.5, a.shape) * random.choice([-1, 1], a.shape), a.dtype)
            for i, a in enumerate(avals)
            if is_inexact(a)
        }
        self.traced = Call(self._mixed, example, {}).trace()
        self.indices = [self.traced.closed + i for i in moving]
        self.sample = jax.jit(lambda *args: self.verify(args, False))

    def _mixed(self, *args: Any) -> Any:
        outs = compat.bind(self.site.eqn, args)
        return sum(jnp.sum((weight * outs[i]).real) for i, weight in self.weights.items())

    def verify(self, args: Sequence[Any], exhaustive: bool) -> Verification:
        traced = self.traced.on([*self.traced.values[: self.traced.closed], *args])
        return verify_traced(traced, self.indices, exhaustive=exhaustive)

    def argument(self, position: int) -> str:
        return compat.custom_argument(self.site.eqn, position)

    def pattern(self, args: Sequence[Any], wrong: Sequence[int], result: Verification) -> tuple[str, str] | None:
        """The name of a common mistake that fits, and a sentence on it."""
        if sum(args[i].size for i in self.moving) <= PATTERN_SIZE:
            full = self.verify(args, True)
            rule, true = (
                {i: np.asarray(x) for i, x in zip(self.moving, side[0])} for side in (full.analytic, full.numeric)
            )
        else:  # the worst element and a sum over all must tell the same story
            leaf = result.leaves[f"args[{wrong[0]}]"]
            again = verify_traced(
                self.traced.on([*self.traced.values[: self.traced.closed], *args]),
                [self.traced.closed + wrong[0]],
                exhaustive=False,
                seed=1,
            )
            other = again.leaves[f"args[{wrong[0]}]"]
            if other.index == leaf.index:
                return None
            rule, true = (
                {wrong[0]: np.array([getattr(x, side) for x in (leaf, other)])} for side in ("analytic", "numeric")
            )
        close = lambda a, b: a.shape == b.shape and np.abs(a - b).max() <= 1e-4 * np.abs(b).max() and b.any()
        i = wrong[0]
        for j in set(wrong[1:]) & true.keys():
            if close(rule[i], true[j]) and close(rule[j], true[i]):
                return "swapped", f"The derivatives for {self.argument(i)} and {self.argument(j)} are swapped."
        if not rule[i].any():
            return "missing", "The rule gives 0 for it."
        factor = float(np.vdot(true[i], rule[i]).real / max(np.vdot(true[i], true[i]).real, 1e-300))
        if close(rule[i], factor * true[i]):
            if abs(factor + 1) < 1e-4:
                return "sign", "The sign is flipped."
            return "factor", f"It is {factor:.5g} times the true value throughout."
        if rule[i].ndim >= 2 and close(np.swapaxes(rule[i], -1, -2), true[i]):
            return "transpose", "It is the transpose of the true value."
        if any(self._applies_jacobian(args, j, rule[j]) for j in wrong if j in rule):
            return "transpose", "The rule applies the Jacobian where it should apply the Jacobian's transpose."
        return None

    def _applies_jacobian(self, args: Sequence[Any], i: int, given: np.ndarray) -> bool:
        (out, weight), *more = self.weights.items()
        if more or weight.shape != args[i].shape or given.shape != weight.shape:
            return False
        step = 1e-2 * (float(jnp.abs(args[i]).mean()) or 1.0)
        call = Rerun(lambda x: compat.bind(self.site.eqn, substituted(args, [i], [x]))[out], [args[i]])
        (above, above_finished), (below, below_finished) = (call(args[i] + h * weight) for h in (step, -step))
        if not (above_finished and below_finished):
            return False
        return bool(np.abs((above - below) / (2 * step) - given).max() <= 2e-3 * np.abs(given).max())


def _slopes(result: Verification, name: str) -> str:
    leaf, element = result.leaves[name], result.element(name) or ()
    return f"{show(leaf.analytic)}{at(element)} where finite differences give {show(leaf.numeric)}"


def _blame(
    traced: Traced, graph: Graph, node: Node, moving: set[int], tests: dict[Any, RuleTest], most: int
) -> Finding | None:
    site, eqn = node.site, node.site.eqn
    perturbed = [
        i
        for i, slot in enumerate(node.ins)
        if slot in moving and is_inexact(graph.avals[slot]) and graph.avals[slot].size
    ]
    perturbed = [i for i in perturbed if i >= compat.custom_closed_over(eqn)]
    key = (
        tuple(site.frames[:1]),
        compat.rule_definition(eqn),
        tuple(perturbed),
        tuple(str(graph.avals[s]) for s in node.ins),
    )
    for args, iterations in _samples(traced, site, most) if perturbed else ():
        check_deadline()
        test = tests[key] = tests.get(key) or RuleTest(site, perturbed, args)
        result = test.sample(*args)
        wrong = [i for i in perturbed if result.leaves[f"args[{i}]"].code == Code.WRONG]
        if not wrong:
            continue
        definition = source.definition(*compat.rule_definition(eqn))
        pattern, arguments = test.pattern(args, wrong, result), [test.argument(i) for i in wrong]
        cause = (
            f"The derivative rule of {compat.custom_name(eqn)} ({definition.function} at {definition.place}) "
            f"is wrong for {listed(arguments)}: it gives {_slopes(result, f'args[{wrong[0]}]')}. "
            + (pattern[1] if pattern else "")
        )
        details = {"rule": definition.to_dict(), "arguments": arguments, "pattern": pattern and pattern[0]}
        fix = f"Correct the rule at {definition.place}, and test it with gradguard.testing.assert_grads."
        return finding_at(site, "wrong", cause.strip(), fix, phase="backward", iterations=iterations, details=details)
    return None


def _suspects(traced: Traced, indices: Sequence[int], thorough: bool) -> list[Finding]:
    """Findings from the first round of tests that gives any. Unless `thorough`, there is only the first round."""
    graph = Graph(traced.jaxpr, SEALED)
    moving, used = graph.downstream((graph.inputs[i] for i in indices), graph.smooth), graph.upstream(graph.outputs[:1])
    meant = {site.path for site, _ in deliberate_sites(traced.jaxpr, indices)}
    live = [n for n in graph.nodes if not n.link and n.site.path not in meant]
    live = [node for node in live if not moving.isdisjoint(node.ins) and not used.isdisjoint(node.outs)]
    calls = [node for node in live if node.name in CUSTOM and not is_solver(node.site)]
    own = [node for node in calls if has_user_rule(node.site)]
    tests: dict[Any, RuleTest] = {}
    sampled = lambda most: lambda node: _blame(traced, graph, node, moving, tests, most)
    rounds = [
        (own, sampled(FEW)),
        ([node for node in own if any(outer.name in LOOPS for outer in node.site.lineage)], sampled(MANY)),
        ([node for node in live if is_solver(node.site)], lambda node: blame_solver(traced, indices, node, moving)),
        ([node for node in calls if not has_user_rule(node.site)], sampled(FEW)),
    ]
    found: dict[Any, Finding] = {}
    for nodes, test in rounds if thorough else rounds[:1]:
        for node in nodes:
            key = (node.site.line, function_of(node.site))
            if key not in found and (finding := test(node)):
                before = graph.upstream(node.ins, graph.smooth)
                finding.leaves = [str(traced.names[i]) for i in indices if graph.inputs[i] in before]
                finding.title = f"Wrong gradient for {listed(finding.leaves)}"
                found[key] = finding
        if found:
            break
    return list(found.values())


def wrong_findings(traced: Traced, indices: Sequence[int]) -> list[Finding]:
    """Verify a loss's gradient, which is finite, and blame any mismatch."""
    result = verify_traced(traced, indices, exhaustive=False, finite=True)
    wrong = [name for name, leaf in result.leaves.items() if leaf.code == Code.WRONG]
    if not wrong:
        if result.ok:
            return []
        # A kink or chaos elsewhere can hide a wrong rule from a test of the whole.
        if Code.STOPPED <= result.code <= Code.JUMP and (findings := _suspects(traced, indices, False)):
            return findings
        doubtful = [name for name, leaf in result.leaves.items() if leaf.code != Code.RIGHT]
        title = f"The gradient of {listed(doubtful)} is not confirmed: {result.verdict}"
        cause = result.reason[0].upper() + result.reason[1:] + "."
        return [
            Finding(
                "unverified",
                cause,
                severity="warning",
                title=title,
                leaves=doubtful,
                details={"verdict": result.verdict},
            )
        ]
    name = max(wrong, key=lambda name: result.leaves[name].error)
    leaf = result.leaves[name]
    slopes = f"For {name}, JAX gives {_slopes(result, name)}."
    unlocated = Finding(
        "wrong", f"Not located: each custom rule is right at the inputs that were tried. {slopes}", phase="backward"
    )
    findings = _suspects(traced, indices, True) or [unlocated]
    for finding in findings:
        finding.leaves = [name for name in wrong if name in finding.leaves] or wrong
        finding.title = f"Wrong gradient for {listed(finding.leaves)}"
        finding.details |= {
            "analytic": number(leaf.analytic),
            "numeric": number(leaf.numeric),
            "error": number(leaf.error),
        }
    return findings
