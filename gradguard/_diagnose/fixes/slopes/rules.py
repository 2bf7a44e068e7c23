"""Corrections of a custom derivative rule, one small mistake at a time, and its removal if none of those helps.

Nothing here knows what the rule should be. Each correction is a guess, and those that fit the diagnosis come first.
"""

import ast
import builtins
import functools
import itertools
import types
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import jax.numpy as jnp

from ...._jax.debug_info import definition_of
from ...._jaxpr.graph import Graph
from ...._jaxpr.sites import ELEMENTWISE, MOVES, STEPS, Site, bodies
from ...._report.edits import Edit
from ...._report.evidence.slopes import SlopeChange
from ...._report.evidence.wrong import Mistake, WrongRule, WrongValue
from ..source.file import Definition, SourceFile, bindings, first_line
from ..source.patterns import PatternMatcher
from ..source.writing import EditWriter
from .repair import Repair, Repairs, SlopeFault, UnknownFactor, as_code, call_parts, deletion, unwrapped

# A function that is made of these alone has no formula to get wrong. Its rule is a choice, such as to reverse, clip or
# scale a gradient, or to let it through a relu.
_NO_ARITHMETIC = MOVES | STEPS | {"max", "min", "clamp", "select_n", "eq", "ne", "lt", "le", "gt", "ge", "link"}
_MATRIX_FUNCTIONS = {"dot", "matmul", "solve", "solve_triangular", "inv", "lstsq"}
_CONJUGATES = {"conj", "conjugate"}
# A rule that has one of these, or an epsilon, protects against something that JAX's own derivative would meet.
_GUARDS = {"where", "select", "cond", "clip", "maximum", "minimum", "nan_to_num", "finfo", "stop_gradient"}
_EPSILON = 1e-3


class _CustomFunction(NamedTuple):
    """The source of a custom function.

    Attributes:
        name: The variable that holds it.
        registration: The call of `defjvp` or `defvjp`, or the definition that has it as a decorator.
        rules: As they are registered: for a `custom_vjp`, the forward rule and then the backward one.
    """

    site: Site
    file: SourceFile
    name: str
    definition: ast.FunctionDef
    method: str
    registration: ast.AST
    rules: Sequence[Definition]

    @property
    def slope_rules(self) -> Sequence[Definition]:
        return self.rules[1:] if self.method == "defvjp" else self.rules

    def nodes(self) -> list[Any]:
        """All that the rules for the slope are made of, the last first, since that is nearest to the result."""
        nodes = [node for rule in self.slope_rules for node in ast.walk(rule) if isinstance(node, ast.expr)]
        return sorted(nodes, key=self.file.end, reverse=True)


def corrections(fault: SlopeFault) -> Repairs:
    if not (custom := _custom_function(fault)):
        return
    if isinstance(fault.culprit, WrongValue):
        yield from _calling_the_function(custom)
        return
    assert isinstance(fault.culprit, WrongRule)
    mistake = fault.culprit.pattern and fault.culprit.pattern.mistake
    if mistake is Mistake.SWAPPED:
        yield from _swaps(custom)
    elif mistake in (Mistake.TRANSPOSED_RESULT, Mistake.JACOBIAN_NOT_TRANSPOSED):
        yield from _transposes(custom)
    if any(jnp.iscomplexobj(var.aval) for var in [*custom.site.eqn.invars, *custom.site.eqn.outvars]):
        yield from _conjugates(custom)
    if mistake is not Mistake.SIGN:
        yield from _numbers(custom)
    if mistake in (Mistake.SIGN, Mistake.FACTOR):
        yield from _factors(custom, _results(custom))
    else:
        yield from _transposes(custom)
    yield from _factors(custom, _terms(custom))


def removal(fault: SlopeFault) -> Repairs:
    """Delete the decorator and the rules, so that JAX differentiates the function itself."""
    if not (custom := removable(fault)):
        return
    file, definition = custom.file, custom.definition
    statement = file.statement_of(custom.registration)
    decorators = definition.decorator_list
    if len(decorators) != 1 or not any(f"custom_{mode}" in file.text(decorators[0]) for mode in ("jvp", "vjp")):
        return
    names = [node for node in file.parents if isinstance(node, ast.Name) and statement not in file.around(node)]
    unused = [rule for rule in custom.rules if all(name.id != getattr(rule, "name", name.id) for name in names)]
    edits = [file.edit((decorators[0].lineno, 0), (definition.lineno, 0), "")]
    edits += [deletion(file, each) for each in dict.fromkeys([*unused, statement])]

    # A trial doesn't run a module's decorators again. It calls the function that the decorator was given instead.
    uses = [(file, name) for name in names if name.id == custom.name and file.function_around(name)]
    calls = fault.expressions(fault.nodes)
    uses += [(own, call.func) for own, call in calls if isinstance(call, ast.Call)]
    # A function that is passed on is unwrapped where it is named, and arrives at its call with nothing left to unwrap.
    tried_as = [
        own.edit(own.start(use), own.end(use), f'(lambda f: getattr(f, "__wrapped__", f))({own.text(use)})')
        for own, use in dict.fromkeys(uses)
    ]
    if tried_as and not any(isinstance(own.parents[use], ast.Attribute) for own, use in uses):
        yield Repair(SlopeChange.NO_RULE, edits, custom.name, tried_as)


def removable(fault: SlopeFault) -> _CustomFunction | None:
    """The function whose rule is to blame, unless that rule also guards against a singular point."""
    if not (custom := _custom_function(fault)):
        return None

    def is_guard(node: Any) -> bool:
        if isinstance(node, ast.Constant):
            return isinstance(node.value, float) and 0 < node.value <= _EPSILON
        return call_parts(custom.file, node)[0] in _GUARDS

    return None if any(map(is_guard, custom.nodes())) else custom


def _custom_function(fault: SlopeFault) -> _CustomFunction | None:
    """The function whose rule is to blame, if that rule is meant to be its slope and may be edited."""
    if not isinstance(fault.culprit, WrongRule | WrongValue):
        return None
    for site in (node.site for node in fault.nodes):
        body = bodies(site.eqn)[0].jaxpr
        path, line, _ = definition_of(body)
        if not (file := fault.sources.file(path)):
            continue
        if isinstance(fault.culprit, WrongRule) and {node.name for node in Graph(body).nodes} <= _NO_ARITHMETIC:
            return None
        definitions = (node for node in file.parents if isinstance(node, ast.FunctionDef))
        definition = next((node for node in definitions if first_line(node) <= line <= node.lineno), None)
        return definition and _with_its_rules(site, file, definition)
    return None


def _with_its_rules(site: Site, file: SourceFile, definition: ast.FunctionDef) -> _CustomFunction | None:
    scope = file.parents[definition]
    names = {definition.name}
    for node in ast.walk(scope):
        match node:
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Call(args=[ast.Name(id=definition.name), *_])):
                names.add(name)  # as in `f = jax.custom_jvp(_f)`
    for node in ast.walk(scope):
        match node:
            case ast.Attribute(ast.Name(id=name), "defjvp" | "defjvps" | "defvjp" as method) if name in names:
                registration = file.parents[node]
                given = registration.args if isinstance(registration, ast.Call) else [registration]
                found = [bindings(scope, each.id)[-1:] if isinstance(each, ast.Name) else [each] for each in given]
                rules = [rule for rule in itertools.chain(*found) if isinstance(rule, Definition)]
                if rules and (method != "defvjp" or len(rules) == 2):
                    return _CustomFunction(site, file, name, definition, method, registration, rules)
    return None


def _returned(file: SourceFile, rule: Definition) -> list[ast.expr]:
    """The elements of the tuple that a rule returns at its end, or its only result."""
    last = rule if isinstance(rule, ast.Lambda) else rule.body[-1]
    result = last.body if isinstance(last, ast.Lambda) else last.value if isinstance(last, ast.Return) else None
    return list(getattr(result, "elts", [result])) if result else []


def _results(custom: _CustomFunction) -> list[ast.expr]:
    """The tangents or cotangents that the rules return."""
    skipped = int(custom.method == "defjvp")  # its first result is the value
    results = [result for rule in custom.slope_rules for result in _returned(custom.file, rule)[skipped:]]
    return [result for result in results if not isinstance(result, ast.Constant)]


def _rewritten(custom: _CustomFunction, node: ast.AST, template: str) -> list[Edit]:
    writer = EditWriter(custom.file)
    writer.rewrite(node, template, {"x": node})
    return writer.edits


def _calling_the_function(custom: _CustomFunction) -> Iterator[Repair]:
    """The value that a rule returns, from the function itself. Where it is assigned, the slope may use it too."""
    file, rule = custom.file, custom.rules[0]
    names = [argument.arg for argument in rule.args.args]
    arguments = ", ".join(names) if custom.method == "defvjp" else ", ".join([*names[:-2], f"*{names[-2]}"])
    for result in _returned(file, rule)[:1]:
        for value in dict.fromkeys([PatternMatcher(file, result).resolved(result), result]):
            if isinstance(value, ast.Call) and len(value.args) == len(custom.definition.args.args):
                edit = file.edit(file.start(value.func), file.end(value.func), custom.name)
                yield Repair(SlopeChange.VALUE, [edit], custom.name)
            edit = file.edit(file.start(value), file.end(value), f"{custom.name}({arguments})")
            yield Repair(SlopeChange.VALUE, [edit], custom.name)


def _swaps(custom: _CustomFunction) -> Iterator[Repair]:
    """Exchange two elements of a tuple: of the cotangents that are returned, or of the tangents that are unpacked."""
    file = custom.file
    for node in custom.nodes():
        for pair in itertools.combinations(node.elts if isinstance(node, ast.Tuple) else (), 2):
            edits = [file.edit(file.start(old), file.end(old), file.text(new)) for old, new in (pair, pair[::-1])]
            yield Repair(SlopeChange.SWAP, edits)


def _operands_of_products(custom: _CustomFunction, operators: Any) -> Iterator[ast.expr]:
    for node in custom.nodes():
        name, operands = call_parts(custom.file, node)
        if isinstance(node, ast.BinOp) and isinstance(node.op, operators):
            yield from (node.left, node.right)
        elif name in _MATRIX_FUNCTIONS:
            yield from operands


def _transposes(custom: _CustomFunction) -> Iterator[Repair]:
    operands = list(_operands_of_products(custom, ast.MatMult))
    for node in [*operands, *_results(custom)] if operands else []:
        if isinstance(node, ast.Attribute) and node.attr in ("T", "mT"):
            yield Repair(SlopeChange.TRANSPOSE, unwrapped(custom.file, node, node.value))
        else:  # unlike `.T`, this is right for a stack of matrices too
            yield Repair(SlopeChange.TRANSPOSE, _rewritten(custom, node, "x.mT"))


def _conjugates(custom: _CustomFunction) -> Iterator[Repair]:
    calls = {node: call_parts(custom.file, node) for node in custom.nodes()}
    removals = [unwrapped(custom.file, node, args[0]) for node, (name, args) in calls.items() if name in _CONJUGATES]
    for edits in [*removals, list(itertools.chain(*removals))]:
        yield Repair(SlopeChange.CONJUGATE, edits)
    operands = [node for node in _operands_of_products(custom, ast.Mult | ast.MatMult) if isinstance(node, ast.Name)]
    for node in [*operands, *_results(custom)]:
        yield Repair(SlopeChange.CONJUGATE, _rewritten(custom, node, "jnp.conj(x)"))


def _numbers(custom: _CustomFunction) -> Iterator[UnknownFactor]:
    """Each number that a rule multiplies or divides by."""
    file = custom.file

    def repair(node: Any, power: int, number: Fraction) -> Repair:
        text = as_code(number**power)
        text = f"({text})" if "/" in text else text + ".0" * (isinstance(node.value, float) and "." not in text)
        return Repair(SlopeChange.FACTOR, [file.edit(file.start(node), file.end(node), text)])

    for node in custom.nodes():
        if isinstance(node, ast.Constant) and type(node.value) in (int, float) and node.value:
            parent: Any = file.parents[node]
            parent = file.parents[parent] if isinstance(parent, ast.UnaryOp) else parent
            if isinstance(parent, ast.BinOp) and isinstance(parent.op, ast.Mult | ast.Div):
                power = -1 if isinstance(parent.op, ast.Div) and parent.right is node else 1
                present = Fraction(str(node.value)) ** power
                is_allowed = functools.partial(_is_a_constant, custom, present)
                yield UnknownFactor(present, functools.partial(repair, node, power), is_allowed)


def _terms(custom: _CustomFunction) -> list[ast.expr]:
    sums = [node for node in custom.nodes() if _is_a_sum(node)]
    return [term for node in sums for term in (node.right, node.left) if not isinstance(term, ast.Constant)]


def _is_a_sum(node: ast.AST) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub)


def _factors(custom: _CustomFunction, terms: Sequence[ast.expr]) -> Iterator[UnknownFactor]:
    """A sign or a factor that one of some terms may lack."""

    def repair(term: ast.expr, number: Fraction) -> Repair:
        if number == -1:
            return Repair(SlopeChange.SIGN, _negated(custom, term))
        return Repair(SlopeChange.FACTOR, _prefixed(custom, term, f"{as_code(number)} * "))

    def is_allowed(number: Fraction) -> bool:
        return number == -1 or _is_a_constant(custom, Fraction(1), abs(number))

    return (UnknownFactor(Fraction(1), functools.partial(repair, term), is_allowed) for term in terms)


def _negated(custom: _CustomFunction, term: ast.expr) -> list[Edit]:
    file, parent = custom.file, custom.file.parents[term]
    if isinstance(parent, ast.BinOp) and _is_a_sum(parent) and parent.right is term:
        old, new = ("+", "-") if isinstance(parent.op, ast.Add) else ("-", "+")
        start, end = file.end(parent.left), file.start(term)
        return [file.edit(start, end, file.between(start, end).replace(old, new, 1))]
    first = term
    while isinstance(first, ast.BinOp) and isinstance(first.op, ast.Mult | ast.Div | ast.MatMult):
        first = first.left
    if isinstance(first, ast.UnaryOp) and isinstance(first.op, ast.USub):
        return unwrapped(file, first, first.operand)
    return _prefixed(custom, term, "-")


def _prefixed(custom: _CustomFunction, term: ast.expr, prefix: str) -> list[Edit]:
    """A sign or a factor before a term. A product needs no brackets for that."""
    if isinstance(term, ast.BinOp) and isinstance(term.op, ast.Mult | ast.Div | ast.MatMult):
        return [custom.file.edit(custom.file.start(term), custom.file.start(term), prefix)]
    return _rewritten(custom, term, f"{prefix}x")


def _is_a_constant(custom: _CustomFunction, present: Fraction, number: Fraction) -> bool:
    """Whether a number can be written out. No trial could show that it stands for a size, or for a Python variable."""
    eqn, file = custom.site.eqn, custom.file
    avals: list[Any] = [var.aval for var in [*eqn.invars, *eqn.outvars]]
    sizes = {size for aval in avals for size in (aval.size, *aval.shape) if size > 1}
    names = {node.name for node in Graph(bodies(eqn)[0].jaxpr).nodes}
    if not names <= ELEMENTWISE | MOVES and any(n in sizes for r in (number, number / present) for n in (r, 1 / r)):
        return False

    def is_a_setting(node: ast.AST) -> bool:
        if not isinstance(node, ast.Name) or bindings(custom.definition, node.id) or hasattr(builtins, node.id):
            return False
        value = file.value_of(node)
        return not (callable(value) or isinstance(value, types.ModuleType))

    has_static_arguments = custom.method != "defjvps" and len(custom.rules[-1].args.args) > 2
    body = [node for statement in custom.definition.body for node in ast.walk(statement)]
    return number > 0 and not has_static_arguments and not any(map(is_a_setting, body))
