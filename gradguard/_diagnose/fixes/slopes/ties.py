"""Giving a guard or a kink the right slope at the one point where it switches.

    jnp.maximum(x, 0)                       jnp.where(x < 0, 0, x)
    jnp.where(x == 0, 1, jnp.expm1(x) / x)  jnp.where(x == 0, 1 + 0.5 * x, jnp.expm1(x) / x)
    logsumexp(a, b=w)                       log_weighted_exp(w, a)

The coefficient of a series is solved for. If it depends on anything else, the tests at other inputs refute it.
"""

import ast
import functools
import inspect
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from ...._report.evidence.slopes import SlopeChange
from ...._report.evidence.wrong import Tie
from ..hidden_rounding import constant_operands
from ..python_inputs import combines_variables
from ..source.file import SourceFile
from ..source.patterns import PatternMatcher, is_pure
from ..source.templates import written
from .repair import Repair, Repairs, SlopeFault, UnknownFactor, as_code, call_parts

# For a function with a kink or a step: the same, with each choice of a side for the tie. A NaN in `x` stays one.
_SIDES = {
    ("maximum", 2): ["jnp.where(x < y, y, x)", "jnp.where(x <= y, y, x)"],
    ("minimum", 2): ["jnp.where(x > y, y, x)", "jnp.where(x >= y, y, x)"],
    ("clip", 3): ["jnp.where(x < y, y, jnp.where(x > u, u, x))", "jnp.where(x <= y, y, jnp.where(x >= u, u, x))"],
    ("relu", 1): ["jnp.where(x < 0, 0, x)"],
    ("absolute", 1): ["jnp.where(x > 0, x, -x)"],
    ("sign", 1): ["jnp.where(x == 0, 1, jnp.sign(x))"],
}
_SYNONYMS = {"abs": "absolute", "fabs": "absolute"}


def repairs(fault: SlopeFault) -> Repairs:
    partner = fault.nodes_at(fault.culprit.partner) if isinstance(fault.culprit, Tie) else []
    for file, node in fault.expressions([*fault.nodes, *partner]):
        yield from _weighted_logsumexp(file, node)
        if isinstance(fault.culprit, Tie):
            yield from [] if fault.culprit.is_floor else _one_side(file, node)
            series = _series_under_a_floor if fault.culprit.is_floor else _series_in_a_guard
            yield from (each for each in series(file, node) if not _has_a_setting(fault, file.function_around(node)))


def _has_a_setting(fault: SlopeFault, function: ast.AST | None) -> bool:
    """Whether a Python variable goes into the formula after a tie. No trial shows if a coefficient depends on that."""
    graph = fault.graph
    tie = next((node for node in fault.nodes if node.name in ("select_n", "max", "min")), fault.nodes[0])
    before = set(fault.expressions(list(graph.search(tie.ins[:1] if tie.name == "select_n" else tie.ins, False))))
    with_constants = [node for node in graph.between(fault.moving) if not node.link and constant_operands(graph, node)]
    after = set(fault.expressions(with_constants)) - before
    return any(function in list(file.around(node)) and combines_variables(file, node) for file, node in after)


def _weighted_logsumexp(file: SourceFile, call: Any) -> Iterator[Repair]:
    """JAX's `logsumexp` masks the terms whose weight is 0, and with them the slope for that weight."""
    if call_parts(file, call)[0] != "logsumexp" or not all(keyword.arg for keyword in call.keywords):
        return
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    given = inspect.signature(file.value_of(call.func)).bind(*call.args, **keywords).arguments
    if "b" in given and set(given) <= {"a", "b", "axis", "keepdims"}:
        options = "".join(f", {name}={name}" for name in ("axis", "keepdims") if name in given)
        yield Repair(SlopeChange.WEIGHTED_SUM, written(file, call, f"log_weighted_exp(b, a{options})", given))


def _one_side(file: SourceFile, call: Any) -> Iterator[Repair]:
    name, operands = call_parts(file, call)
    if len(operands) == 2 and isinstance(operands[0], ast.Constant):
        operands.reverse()
    for template in _SIDES.get((_SYNONYMS.get(name, name), len(operands)), []):
        if not call.keywords:
            yield Repair(SlopeChange.ONE_SIDE, written(file, call, template, dict(zip("xyu", operands))))


def _series_in_a_guard(file: SourceFile, call: Any) -> Iterator[UnknownFactor]:
    """A term of first order for the branch of a `where` that stands in for a formula."""
    name, operands = call_parts(file, call)
    if name not in ("where", "select") or len(operands) != 3:
        return
    matcher = PatternMatcher(file, call)
    test = matcher.resolved(operands[0])
    if not isinstance(test, ast.Compare) or len(test.ops) != 1:
        return
    x, point = test.left, test.comparators[0]
    inner, magnitude_of = call_parts(file, matcher.resolved(x))
    distance = file.text(x)
    if _SYNONYMS.get(inner, inner) == "absolute":
        x = magnitude_of[0]
        distance = file.text(x)
    elif isinstance(test.ops[0], ast.Eq | ast.NotEq) and getattr(point, "value", None) != 0:
        distance = f"{distance} - {_bracketed(file, point)}"
    distance = distance if distance.isidentifier() else f"({distance})"
    branch = operands[1] if isinstance(test.ops[0], ast.Eq | ast.Lt | ast.LtE) else operands[2]

    def repair(number: Fraction) -> Repair:
        term = distance if abs(number) == 1 else f"{as_code(abs(number))} * {distance}"
        sign, start, end = "-" if number < 0 else "+", file.start(branch), file.end(branch)
        is_zero = isinstance(branch, ast.Constant) and branch.value == 0
        text = f"{sign}{term}".removeprefix("+") if is_zero else f"{file.text(branch)} {sign} {term}"
        return Repair(SlopeChange.SERIES, [file.edit(start, end, text)])

    if is_pure(file, x) and is_pure(file, point):
        yield UnknownFactor(Fraction(0), repair)


def _bracketed(file: SourceFile, node: ast.AST) -> str:
    return f"({file.text(node)})" if isinstance(node, ast.BinOp | ast.UnaryOp | ast.IfExp) else file.text(node)


def _series_under_a_floor(file: SourceFile, call: Any) -> Iterator[UnknownFactor]:
    """Below its floor, `sqrt(maximum(x, 1e-36))` is constant. The function around it gets its term in `x` back."""
    (name, operands), function = call_parts(file, call), file.function_around(call)
    if name not in ("maximum", "clip") or len(operands) < 2 or not isinstance(function, ast.FunctionDef):
        return
    x, floor = operands[1::-1] if isinstance(operands[0], ast.Constant) else operands[:2]
    result = function.body[-1].value if isinstance(function.body[-1], ast.Return) else None
    if result is None or not is_pure(file, x) or not is_pure(file, floor):
        return

    def repair(template: str, number: Fraction) -> Repair:
        term = f"{'-' if number < 0 else '+'} {as_code(abs(number))} * jnp.where(x < floor, x, 0)"
        edits = written(file, result, template.format(term), {"y": result, "x": x, "floor": floor})
        return Repair(SlopeChange.SERIES, edits)

    for template in ("y * (1 {})", "y {}"):  # the first also holds for any amplitude
        yield UnknownFactor(Fraction(0), functools.partial(repair, template))
