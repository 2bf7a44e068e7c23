"""Ways to rewrite the user's source that help with any fault of rounding or range: stable forms and wrappers."""

import ast
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..._ops import Remedy
from ..._ops.forms import FORMS, LOGARITHMS, SERIES, Form
from ..._report.edits import Edit, collide
from ..._report.evidence.proof import ChangeKind, CodeChange
from .source.file import UNKNOWN, Definition, SourceFile
from .source.patterns import PatternFit, PatternMatcher, jax_name
from .source.templates import written
from .source.writing import EditWriter

# These make their parameters in the first call, which must not happen inside another trace.
_STATEFUL_MODULES = ("flax", "haiku")
MAX_WRAPPED = 2  # functions from each end of the call stack; those between add replays, and seldom a better place

Expression = tuple[SourceFile, Any]
Found = tuple[ast.AST, Form, PatternFit]


class Candidate(NamedTuple):
    """A change to try.

    Attributes:
        edits: There are none if it can't be written into the source.
        is_identity: In exact arithmetic it changes nothing, so the changed program in 64 bits can be the truth.
        remedy: The function that it calls instead. If the edits can't be run, that can be put into the jaxpr.
        cast_back: For a cast: the same, with a later result cast back to the dtype that it had.
    """

    change: CodeChange
    edits: Sequence[Edit] = ()
    is_identity: bool = False
    remedy: Remedy | None = None
    cast_back: Sequence["Candidate"] = ()


def stable_forms(expressions: Sequence[Expression], forms: Sequence[Form] = FORMS) -> Iterator[Candidate]:
    """The stable forms of the formulas that one of some expressions is a part of, the largest first."""
    found: list[tuple[int, Candidate]] = []
    for file, failing in expressions:
        fits = list(_fits_within(file, file.function_around(failing) or failing, forms))
        for node, form, fit in fits:
            if "gg." in form.stable and not file.imports_gradguard:
                continue
            if failing not in fit.operations or not (edits := _rewritten(file, node, form, fit)):
                continue
            change = CodeChange(ChangeKind.FORM, form.name)
            # A constant for the singular point has no slope or curvature. The series has both, and replaces it.
            where = _where_with_constant(file, node) if form.name == SERIES else None
            if where and (whole := _rewritten(file, where, form, fit)):
                found.append((len(fit.operations), Candidate(change, whole, is_identity=True)))
            for sibling in fits:  # `log(p)` beside `log(1 - p)` would be the next to fail
                if _are_siblings((node, form, fit), sibling):
                    more = [*edits, *_rewritten(file, *sibling)]
                    edits = edits if collide(more) else more
            found.append((len(fit.operations), Candidate(change, edits, form.is_identity)))
        yield from _direct_logarithm(file, failing)
    yield from (candidate for _, candidate in sorted(found, key=lambda pair: -pair[0]))


def _where_with_constant(file: SourceFile, node: ast.AST) -> ast.Call | None:
    """The `where` that chooses between a node and a number at 0, as in `where(x == 0, 1, sin(x) / x)`."""
    match call := file.parents[node]:
        case ast.Call(args=[ast.Compare(ops=[ast.Eq() | ast.NotEq()], comparators=[ast.Constant(0)]), first, second]):
            if jax_name(file, call.func) == "where" and isinstance(second if first is node else first, ast.Constant):
                return call
    return None


def _fits_within(file: SourceFile, scope: ast.AST, forms: Sequence[Form]) -> Iterator[Found]:
    for node in ast.walk(scope):
        matcher = PatternMatcher(file, node)
        for form in forms:
            if fit := matcher.fit(form.pattern):
                yield node, form, fit


def _are_siblings(first: Found, second: Found) -> bool:
    """Whether two expressions get the same stable function, for one value that they share."""
    (node, form, fit), (other_node, other_form, other_fit) = first, second
    are_apart = node not in other_fit.operations and other_node not in fit.operations
    return are_apart and form.name == other_form.name and not set(fit.operations).isdisjoint(other_fit.operations)


def _rewritten(file: SourceFile, node: ast.AST, form: Form, fit: PatternFit) -> list[Edit]:
    return written(file, node, form.stable, fit.holes)


def _direct_logarithm(file: SourceFile, node: ast.AST) -> Iterator[Candidate]:
    """`log(norm.pdf(x))` as `norm.logpdf(x)`."""
    matcher = PatternMatcher(file, node)
    fit = matcher.fit("log(x)")
    call = matcher.resolved(fit.holes["x"]) if fit else None
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Attribute):
        return
    name = LOGARITHMS.get(jax_name(file, call.func) or "")
    if name and hasattr(file.value_of(call.func.value), name):
        arguments = [*call.args, *call.keywords]
        holes = {"module": call.func.value, "x": arguments[0], "rest": arguments[1:]}
        if edits := written(file, node, f"module.{name}(x, *rest)", holes):
            yield Candidate(CodeChange(ChangeKind.FORM, name), edits, is_identity=True)


def wrapped_expression(file: SourceFile, node: ast.expr, wrapper: str) -> Candidate:
    """Put `gg.stabilize` or `gg.in_float64`, which `wrapper` names, around an expression."""
    writer = EditWriter(file)
    # Only the function is wrapped, unless its arguments are computed here and must be widened too.
    if (
        isinstance(node, ast.Call)
        and file.value_of(node.func) is not UNKNOWN
        and (wrapper == "gg.stabilize" or all(isinstance(each, ast.Name) for each in node.args))
    ):
        writer.rewrite(node.func, f"{wrapper}(f)", {"f": node.func})
        return Candidate(CodeChange(ChangeKind.WRAPPER, wrapper, "this call"), writer.edits)
    writer.rewrite(node, f"{wrapper}(lambda: x)()", {"x": node})
    return Candidate(CodeChange(ChangeKind.WRAPPER, wrapper, "this expression"), writer.edits)


def wrapped_functions(calls: Sequence[Expression], wrapper: str) -> Iterator[Candidate]:
    """Put a wrapper on one function of a call stack after another, innermost first."""
    functions: dict[Definition, SourceFile] = {}
    for file, node in calls:
        for definition in file.definitions_around(node)[:1]:
            if not _is_stateful_method(file, definition):
                functions[definition] = file
    outwards = list(functions)
    for definition in dict.fromkeys([*outwards[:MAX_WRAPPED], *outwards[-MAX_WRAPPED:]]):
        if isinstance(definition, ast.Lambda):
            yield wrapped_expression(functions[definition], definition.body, wrapper)
        else:
            writer = EditWriter(functions[definition])
            writer.decorate(definition, wrapper)
            yield Candidate(CodeChange(ChangeKind.WRAPPER, wrapper, definition.name), writer.edits)


def _is_stateful_method(file: SourceFile, definition: Definition) -> bool:
    owner = file.parents[definition]
    if not isinstance(owner, ast.ClassDef):
        return False
    bases = [file.value_of(base) for base in owner.bases]
    ancestors = [ancestor for base in bases if isinstance(base, type) for ancestor in base.__mro__]
    return UNKNOWN in bases or any(each.__module__.partition(".")[0] in _STATEFUL_MODULES for each in ancestors)
