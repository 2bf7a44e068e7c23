"""Patches that give one argument of the candidate another value. One is offered only if the results agree with it."""

import ast
import copy
import inspect
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from .._delivery.deadline import OutOfTime
from .._diagnose.fixes.source.file import UNKNOWN, SourceFile, SourceFiles, bindings
from .._diagnose.fixes.source.running import EditedCode
from .._diagnose.fixes.source.writing import EditWriter
from .._jax.patches.cache_keys import float64_context
from .._jaxpr.sites import Site
from .._report.edits import Edit, collide, excerpt
from .._report.evidence.port import ArgumentPatch, Convention, Difference
from .program import Program

log = logging.getLogger("gradguard")

_MAX_CALLERS = 3
_MAX_RUNS = 6  # for one patch; those that the program refuses to trace don't count


class _Wish(NamedTuple):
    """An argument that mends a difference: its likely keywords, the texts to try, and its value now if that tells."""

    keywords: Sequence[str]
    texts: Sequence[str]
    old: Any = None


class _Proposed(NamedTuple):
    """The edits for the user, and those with the same effect on code that is run again."""

    edits: list[Edit]
    for_trial: list[Edit]


def _wish_for(difference: Difference) -> _Wish | None:
    convention, theirs, own = difference
    match convention:
        case Convention.GELU if own != "sigmoid":
            return _Wish(["approximate"], [repr(theirs == "tanh")])
        case Convention.EPSILON:
            return _Wish(["epsilon", "eps"], [repr(theirs).replace("e-0", "e-")], own)
        case Convention.VARIANCE:
            return _Wish(["ddof", "correction"], [repr(theirs)])
        case Convention.PADDING:
            none = ((0, 0),)  # `reduce_window` wants the padding of the batch's and the channels' axes too
            return _Wish(["padding"], list(map(repr, [theirs, none + theirs + none, none + none + theirs])), own[0])
        case Convention.BORDER:
            return _Wish(["mode"], [f'"{theirs}"'], own.upper())
        case Convention.PADDING_COUNTS:
            return _Wish(["count_include_pad"], [repr(theirs)])
        case Convention.ANTIALIASING:
            return _Wish(["antialias"], ["False"])
    return None


def with_setting(layer: Any, name: str, value: Any) -> Any:
    """A copy of a layer with another value of one of its options. Edited code calls this in a trial."""
    getattr(layer, name)
    layer = copy.copy(layer)
    object.__setattr__(layer, name, value)
    return layer


class ArgumentPatches:
    """Finds patches for one program. Each is tried together with those that were found before."""

    def __init__(self, program: Program) -> None:
        self._program, self._sources = program, SourceFiles()
        self._accepted = _Proposed([], [])

    def find(
        self, site: Site, differences: Sequence[Difference], agrees: Callable[[Program], bool]
    ) -> ArgumentPatch | None:
        """A patch for the call that an equation comes from, with which the edited program `agrees`."""
        wish = _wish_for(differences[0]) if len(differences) == 1 else None
        runs = 0
        for file, proposed in self._proposals(site, wish) if wish else ():
            both = _Proposed(*([*old, *new] for old, new in zip(self._accepted, proposed)))
            if not proposed.edits or any(map(collide, both)) or not (program := self._edited(both.for_trial)):
                continue
            if agrees(program):
                self._accepted = both
                edits = proposed.edits if os.path.isfile(file.name) else []
                return ArgumentPatch(edits, excerpt(file.lines, proposed.edits), proposed.edits != proposed.for_trial)
            if (runs := runs + 1) == _MAX_RUNS:
                break
        return None

    def _edited(self, edits: Sequence[Edit]) -> Program | None:
        try:
            with EditedCode(self._sources, edits) as edited, float64_context(True):
                subject = self._program.subject.traced_again(edited.adopt)
                program = self._program.for_subject(subject)
                _ = program.replay  # JAX runs a derivative rule only as it differentiates
        except OutOfTime:
            raise
        except Exception as error:  # the user's code may raise anything, such as for a keyword that it lacks
            log.debug("The program doesn't run with the edits %s", edits, exc_info=error)
            return None
        has_same_inputs = subject.traced.closed == self._program.subject.traced.closed
        return program if edited.switched and has_same_inputs else None

    def _proposals(self, site: Site, wish: _Wish) -> Iterator[tuple[SourceFile, _Proposed]]:
        calls = self._sources.calls_of(site)[:_MAX_CALLERS]
        for propose in (_other_literal, _other_keyword, _other_constant, _other_constructor):
            for file, node in calls:
                for text in wish.texts:
                    yield from ((file, proposed) for proposed in propose(file, node, wish, text))


def _with_keyword(file: SourceFile, call: ast.Call, keyword: str, text: str) -> list[Edit]:
    writer = EditWriter(file)
    writer.set_keyword(call, keyword, text)
    return writer.edits


def _is_old(node: ast.AST | None, wish: _Wish) -> bool:
    if not isinstance(node, ast.Constant) or wish.old is None:
        return False
    return (node.value.upper() if isinstance(node.value, str) else node.value) == wish.old


def _replaced(file: SourceFile, nodes: Sequence[ast.AST], text: str) -> list[Edit]:
    return [file.edit(file.start(node), file.end(node), text) for node in nodes]


def _other_literal(file: SourceFile, node: ast.AST, wish: _Wish, text: str) -> Iterator[_Proposed]:
    """The old value, where the expression spells it out."""
    for literal in (inner for inner in ast.walk(node) if _is_old(inner, wish)):
        yield _Proposed(edits := _replaced(file, [literal], text), edits)


def _keywords_of(file: SourceFile, call: ast.Call, wish: _Wish) -> Sequence[str]:
    """Those of the wish's keywords that a call may take. One that gets a variable is left to its user."""
    if any(each.arg in wish.keywords and not isinstance(each.value, ast.Constant) for each in call.keywords):
        return []
    function = file.value_of(call.func)
    if function is UNKNOWN:
        return wish.keywords
    try:
        parameters = inspect.signature(function.__init__ if inspect.isclass(function) else function).parameters
    except (TypeError, ValueError):
        return []
    return [keyword for keyword in wish.keywords if keyword in parameters]


def _other_keyword(file: SourceFile, node: ast.AST, wish: _Wish, text: str) -> Iterator[_Proposed]:
    """A keyword of the call or, as in `nn.Conv(8, (3, 3))(x)`, of the call that makes its function."""
    for call in (each for each in (getattr(node, "func", None), node) if isinstance(each, ast.Call)):
        for keyword in _keywords_of(file, call, wish):
            edits = _with_keyword(file, call, keyword, text)
            yield _Proposed(edits, edits)


def _other_constant(file: SourceFile, node: ast.AST, wish: _Wish, text: str) -> Iterator[_Proposed]:
    """The old value, where a name gets it: in an assignment, or as a default that no call overrides."""
    for name in dict.fromkeys(inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)):
        scope = next((each for each in [*file.definitions_around(node), file.tree] if bindings(each, name)), None)
        if scope is None or len(binders := bindings(scope, name)) > 1:
            continue
        literal = _default_of(file, scope, binders[0]) if isinstance(scope, ast.FunctionDef) else None
        statement = file.statement_of(binders[0])
        if isinstance(statement, ast.Assign):
            targets, values = (getattr(side, "elts", [side]) for side in (statement.targets[0], statement.value))
            literal = dict(zip(targets, values)).get(binders[0])
        if literal and _is_old(literal, wish):
            reads = [x for x in ast.walk(scope) if isinstance(x, ast.Name) and x.id == name and x is not binders[0]]
            if all(map(file.function_around, reads)):
                yield _Proposed(_replaced(file, [literal], text), _replaced(file, reads, text))


def _default_of(file: SourceFile, definition: ast.FunctionDef, parameter: ast.AST) -> ast.AST | None:
    positional = [*definition.args.posonlyargs, *definition.args.args]
    if not isinstance(parameter, ast.arg) or parameter not in positional:
        return None
    most = positional.index(parameter) - isinstance(file.parents[definition], ast.ClassDef)
    for node in file.parents:
        if getattr(node, "id", getattr(node, "attr", None)) == definition.name:
            call = file.parents[node]
            if not isinstance(call, ast.Call) or call.func is not node or len(call.args) > most:
                return None
            if any(each.arg in (None, parameter.arg) for each in call.keywords):
                return None
    return dict(zip(positional[::-1], definition.args.defaults[::-1])).get(parameter)


def _other_constructor(file: SourceFile, node: ast.AST, wish: _Wish, text: str) -> Iterator[_Proposed]:
    """For `self.norm(x)`: a keyword where the class says `self.norm = LayerNorm(...)`.

    That line ran before the comparison, if the layers are objects as in NNX and Equinox. So the trial sets the layer's
    attribute of that name instead.
    """
    owner = next((outer for outer in file.around(node) if isinstance(outer, ast.ClassDef)), None)
    for layer in ast.walk(node.func) if owner and isinstance(node, ast.Call) else ():
        uses = [
            x for x in ast.walk(owner or node) if isinstance(x, ast.Attribute) and ast.unparse(x) == ast.unparse(layer)
        ]
        statements = [file.parents[use] for use in uses if isinstance(use.ctx, ast.Store)]
        call = getattr(statements[0], "value", None) if len(statements) == 1 else None
        if not isinstance(call, ast.Call) or not inspect.isclass(file.value_of(call.func)):
            continue
        reads = [use for use in uses if isinstance(use.ctx, ast.Load)]
        if any(file.function_around(read) is file.function_around(call) for read in reads):
            continue  # another layer may be made from it there, which the trial wouldn't change
        for keyword in _keywords_of(file, call, wish):
            edits = _with_keyword(file, call, keyword, text)
            yield _Proposed(edits, edits)  # Linen runs `setup` in every call
            setter = f"__import__({__name__!r}, fromlist=['']).with_setting"
            yield _Proposed(edits, _replaced(file, reads, f"{setter}({ast.unparse(layer)}, {keyword!r}, {text})"))
