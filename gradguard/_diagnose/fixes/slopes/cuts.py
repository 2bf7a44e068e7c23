"""Taking out what cuts a gradient by accident.

    prox(jax.lax.stop_gradient(z))              prox(z)
    jnp.log1p(jnp.exp(jnp.minimum(x, 20)))      jax.nn.softplus(x)

A `stop_gradient` that leaves no gradient at all is mostly meant, as for a target network, and gets no patch. The
exception is one that makes an option such as `stop_target_gradients=False` useless.
"""

import ast
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...._jaxpr.graph import Graph, Node
from ...._jaxpr.identify.libraries import library_frames
from ...._jaxpr.interpreter import Choose, Rule
from ...._jaxpr.sites import Site
from ...._ops.forms import FORMS
from ...._report.edits import Edit, collide
from ...._report.evidence.slopes import SlopeChange
from ...._report.evidence.wrong import WrongGradient
from ...._report.evidence.zero import ZeroGradient
from ...._verify.stops import is_meant
from ..source.file import SourceFile, block_of
from ..source.patterns import PatternMatcher, WrittenOperation
from ..source.templates import written
from .repair import Repair, Repairs, SlopeFault, call_parts, deletion, unwrapped

# A clip is taken for a guard of the arithmetic, and not for a part of the model, if its bound is as far out as this.
LARGE_EXPONENT, TINY_MARGIN = 15, 1.01e-4
_BEFORE_THE_FUNCTION = ("min", "max", "neg", "sub")  # the other bound, and the minus of `log(1 - p)`


def without_stop_gradient(fault: SlopeFault) -> Repairs:
    for file, call in fault.expressions(accidental_stops(fault)):
        name, operands = call_parts(file, call)
        if name != "stop_gradient" or not operands:
            continue
        statement: Any = file.statement_of(call)
        is_all_it_does = file.lines[statement.lineno - 1].strip() == f"{file.text(operands[0])} = {file.text(call)}"
        if is_all_it_does and len(block_of(file.parents[statement], statement)) > 1:
            edits = [deletion(file, statement)]
        else:
            edits = unwrapped(file, call, operands[0])
        yield Repair(SlopeChange.NO_STOP_GRADIENT, edits, removes_a_stop=True)


def accidental_stops(fault: SlopeFault) -> list[Node]:
    """The `stop_gradient`s that make a slope wrong, or that overrule their own function's option to let it through."""
    graph = fault.graph
    if isinstance(fault.found, WrongGradient):
        live = graph.downstream((graph.inputs[i] for i in fault.subject.wrt), graph.smooth)
        return [node for node in fault.nodes if node.name == "stop_gradient" and not is_meant(graph, node, live)]
    stops = [node for node in graph.between(fault.moving) if node.name == "stop_gradient"]
    optional = [node for node in stops if _is_optional(graph, node)]
    after = graph.downstream(slot for node in optional for slot in node.outs)
    before = graph.upstream(slot for node in optional for slot in node.ins)
    # A caller may well turn the option off because it stops the gradient itself.
    functions = set(map(_function_of, optional))
    beside = [node for node in stops if node not in optional and _function_of(node) in functions]
    return [node for node in beside if node.ins[0] in after or node.outs[0] in before]


def _function_of(node: Node) -> tuple[str, str] | None:
    return next(((frame.file, frame.function) for frame in [*library_frames(node.site), *node.site.frames]), None)


def _is_optional(graph: Graph, stop: Node) -> bool:
    """Whether a `stop_gradient` is that of `where(flag, stop_gradient(x), x)`."""
    users = graph.consumers.get(stop.outs[0], ())
    return any(user.name == "select_n" and stop.ins[0] in user.ins for user in users)


def without_clip(fault: SlopeFault) -> Repairs:
    """A stable form of a formula whose `exp` or `log` has a clipped operand, also if a helper applies the two."""
    guards = [node for node in fault.nodes if _guarded_function(fault.graph, node)]
    if not isinstance(fault.found, ZeroGradient) or not guards or not fault.expression(guards[0]):
        return
    for guard in [guard for guard in guards if not fault.moving.isdisjoint(guard.ins)][:1]:
        calls = fault.sources.calls_of(guard.site)[:2]
        for (file, call), function in zip(calls, [None, _guarded_function(fault.graph, guard)]):
            edits, names = _stable_forms(file, call, function)
            # A helper has other callers, which keep their clip.
            clips = [node for node in fault.nodes if node.name in ("min", "max")]
            edited = [node for node in clips if (file, call) in fault.sources.calls_of(node.site)]
            if edits:
                yield Repair(SlopeChange.NO_CLIP, edits, names[0], intended=_unclipped(fault.graph, edited))


def _bound(graph: Graph, slot: int) -> float | None:
    value = graph.constants.get(graph.copied_from(slot, whole=True))
    return float(np.asarray(value).item()) if value is not None and np.size(value) == 1 else None


def _guarded_function(graph: Graph, node: Node) -> str | None:
    """For a clip that keeps `exp` or `log` from overflowing, which of the two."""
    bounds = [bound for slot in node.ins if node.name in ("min", "max") and (bound := _bound(graph, slot)) is not None]
    if len(bounds) != 1:
        return None
    users = {user.name for user in graph.search(node.outs, True, lambda each: each.name in _BEFORE_THE_FUNCTION)}
    if "exp" in users and abs(bounds[0]) >= LARGE_EXPONENT:
        return "exp"
    is_at_an_end = min(abs(bounds[0]), abs(1 - bounds[0])) <= TINY_MARGIN
    return "log" if is_at_an_end and not users.isdisjoint(("log", "log1p")) else None


def _unclipped(graph: Graph, clips: Sequence[Node]) -> Choose:
    """The rules with which some clips pass their operand on."""
    kept = {node.site.path: int(_bound(graph, node.ins[0]) is not None) for node in clips}

    def passing_on(interpreter: Any, site: Site, operands: list[Any]) -> list[Any]:
        return [operands[kept[site.path]]]

    def choose(site: Site) -> Rule | None:
        return passing_on if site.path in kept else None

    return choose


def _stable_forms(file: SourceFile, clip: ast.AST, function: str | None) -> tuple[list[Edit], list[str]]:
    """The edits that rewrite each formula around a clip, and the names of the new forms."""
    edits, names, done = list[Edit](), list[str](), set[ast.AST]()
    for node in ast.walk(file.function_around(clip) or clip):
        matcher = _IgnoringAClip(file, node, clip, function)
        for form in [] if node in done else FORMS:
            # A form with one function, such as `expm1`, overflows where the pattern does.
            if form.name.startswith("jax.nn.") and (fit := matcher.fit(form.pattern)) and matcher.has_met_it(fit):
                more = written(file, node, form.stable, fit.holes)
                if more and not collide([*edits, *more]):
                    edits, names = [*edits, *more], [*names, form.name]
                    done.update(fit.operations)
                    break
    return edits, names


class _IgnoringAClip(PatternMatcher):
    """Reads the call `clip` as its operand or, if it is a helper's, as the `function` of that operand."""

    def __init__(self, file: SourceFile, node: ast.AST, clip: Any, function: str | None) -> None:
        super().__init__(file, node)
        operands = getattr(clip, "args", []) if function else call_parts(file, clip)[1]
        self._operand = next((each for each in operands if not isinstance(each, ast.Constant)), clip)
        self._clip, self._function = clip, function

    def has_met_it(self, fit: Any) -> bool:
        return self._clip in fit.operations or self.resolved(self._operand) in [
            *fit.operations,
            *map(self.resolved, (hole for hole in fit.holes.values() if isinstance(hole, ast.AST))),
        ]

    def _resolved(self, node: ast.AST) -> ast.AST:
        node = super()._resolved(node)
        return super()._resolved(self._operand) if node is self._clip and not self._function else node

    def _as_operation(self, node: ast.AST) -> WrittenOperation | None:
        if node is self._clip and self._function:
            return WrittenOperation(self._function, [self._operand])
        return super()._as_operation(node)
