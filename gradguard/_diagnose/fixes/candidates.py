"""The changes that may cure a fault, from the one that a maintainer would like best to the broadest.

    jax.nn.softplus(x)                  a stable form of the formula
    expm(a, max_squarings=32)           an option of the call
    gg.safe_sqrt(x)                     the operation's remedy, a safe function to call instead
    jnp.where(x == 0, ...)              the remedy's value and slope, but only at the singular point
    upcast(x)                           a wider dtype for an operand of 16 bits
    gg.stabilize(gammainc)(a, x)        a repaired derivative, for the call and then for the functions around it
    gg.in_float64(lambda: a - b)()      64 bits, for the expression and then for the functions around it

Nothing here is known to help. Each is a guess that costs one replay, and `prove.py` offers only what that confirms.
"""

import ast
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import gradguard

from ... import _ops
from ..._jaxpr.sites import Site
from ..._ops import Remedy
from ..._ops.forms import GUARDS
from ..._report.edits import Edit
from ..._report.enums import Phase
from ..._report.evidence.nonfinite import MadeByOperation
from ..._report.evidence.proof import ChangeKind, CodeChange
from ..nonfinite.culprit import Culprit
from .casts import casts
from .rewrites import Candidate, stable_forms, wrapped_expression, wrapped_functions
from .source.file import UNKNOWN, SourceFile, SourceFiles
from .source.patterns import defaults_of, is_pure, jax_name, receiver
from .source.writing import EditWriter

STABILIZED_LOSS = Candidate(CodeChange(ChangeKind.WRAPPER, "gg.stabilize", "the loss"))


class Candidates:
    """The candidates for one failing operation.

    Args:
        first_use: The operation to start from, if an input is to blame.
        lost_epsilon: A sum whose constant is too small for float16. Only a cast before it brings that back.
        has_python_inputs: The operand depends on a Python number or branch. Only arrays are varied in the tests for
            regressions, so those couldn't show that a safe primitive hides a fault.
    """

    def __init__(
        self,
        sources: SourceFiles,
        culprit: Culprit,
        first_use: Site | None,
        lost_epsilon: Site | None,
        has_python_inputs: bool,
    ) -> None:
        self._has_python_inputs = has_python_inputs
        self._sources, self._culprit, self._lost_epsilon = sources, culprit, lost_epsilon
        site = culprit.site or first_use
        self._calls = sources.calls_of(site) if site else []
        self._root_calls = sources.calls_of(culprit.root_site) if culprit.root_site else []

    def in_order(
        self, spares_value: bool, remedy_hides_faults: Callable[[], bool], is_worth_widening: Callable[[], bool]
    ) -> Iterator[Candidate]:
        """Yield the candidates, best first. The two callbacks tell how those so far have done in their trials."""
        if self._lost_epsilon:
            yield from casts(self._sources, [self._culprit.root_site, self._lost_epsilon])
        remedies = list(self._remedy())
        if self._culprit.site:
            yield from stable_forms([*self._calls[:1], *self._root_calls[:1]])
            yield from self._options()
            # A safe logarithm of 0 is finite. That is no cure for a gradient, since it could move a loss that is right.
            moves_loss = spares_value and any(each.remedy is _ops.of_primitive("log").remedy for each in remedies)
            if remedies and (self._has_python_inputs or moves_loss):
                yield from self._guards()
            yield from filter(self._is_better_than_wrapping, remedies)
            if remedy_hides_faults():
                yield from self._guards()
            yield from casts(self._sources, [self._culprit.root_site, self._culprit.site])
        if spares_value:
            yield from self._stabilized()
        if self._calls and is_worth_widening():
            yield from self._widened()
        yield from remedies  # one that has no edit is still advice

    def _guards(self) -> Iterator[Candidate]:
        for guard in stable_forms(self._calls[:1], GUARDS):
            yield guard._replace(change=CodeChange(ChangeKind.GUARD, guard.change.name))

    def _is_better_than_wrapping(self, candidate: Candidate) -> bool:
        """Whether to try a remedy before the wrappers. A safe primitive that has no edit comes after them."""
        is_from_library = candidate.remedy is not None and not _ops.is_built_in(candidate.remedy)
        return bool(candidate.edits) or not self._calls or is_from_library

    def _options(self) -> Iterator[Candidate]:
        if not self._calls or not isinstance(call := self._calls[0][1], ast.Call) or self._culprit.site is None:
            return
        for keyword, value in _ops.called(self._culprit.site).options:
            writer = EditWriter(self._calls[0][0])
            writer.set_keyword(call, keyword, repr(value))
            yield Candidate(CodeChange(ChangeKind.OPTION, f"{keyword}={value!r}"), writer.edits, is_identity=True)

    def _remedy(self) -> Iterator[Candidate]:
        explanation = self._culprit.explanation
        if explanation is None or (remedy := explanation.remedy) is None:
            return
        is_operator = bool(self._calls) and isinstance(self._calls[0][1], ast.BinOp | ast.AugAssign)
        # If the operation is inside a function of JAX's, as `sqrt` is in `jnp.std`, the remedy can't replace the call.
        is_whole = is_operator or explanation.inside is None
        edits = _calling_instead(*self._calls[0], remedy, is_whole) if self._calls else []
        if edits or is_whole:
            yield Candidate(CodeChange(ChangeKind.FUNCTION, remedy.name), edits, remedy=remedy)

    def _stabilized(self) -> Iterator[Candidate]:
        if self._calls and self._culprit.site and isinstance(call := self._calls[0][1], ast.Call):
            explanation = self._culprit.explanation
            if explanation is None or explanation.remedy is None or explanation.inside:
                yield wrapped_expression(self._calls[0][0], call, "gg.stabilize")
        yield from wrapped_functions(self._calls, "gg.stabilize")
        yield STABILIZED_LOSS

    def _widened(self) -> Iterator[Candidate]:
        """Put `gg.in_float64` around the expression, and then around the functions that hold it.

        Its results are rounded again. So it has to enclose both the failing operation and the root cause.
        """
        origin, calls = self._culprit.evidence.origin, self._calls
        file, node = calls[0]
        roots = [root for _, root in self._root_calls]
        holds_root = not roots or any(root in set(ast.walk(node)) for root in roots)
        if holds_root and isinstance(node, ast.expr) and isinstance(origin, MadeByOperation):
            overflows = origin.overflowed and origin.phase == Phase.FORWARD
            # A result that is too large would overflow again as it is cast back, so the whole statement is widened.
            whole = getattr(file.statement_of(node), "value", None) if overflows else node
            if isinstance(whole, ast.expr) and file.definitions_around(whole) == file.definitions_around(node):
                yield wrapped_expression(file, whole, "gg.in_float64")
        if roots:
            with_root = {scope for own, root in self._root_calls for scope in own.definitions_around(root)[:1]}
            calls = [(own, call) for own, call in calls if with_root.intersection(own.definitions_around(call)[:1])]
        yield from wrapped_functions(calls, "gg.in_float64")


def _calling_instead(file: SourceFile, node: Any, remedy: Remedy, is_whole: bool) -> list[Edit]:
    """The edits that put a remedy in place of an operation. There are none if it is inside a library's function."""
    writer = EditWriter(file)
    if _ops.is_built_in(remedy):
        name = writer.name(remedy.name, node)
    elif (name := _reachable(writer, remedy.name, node)) is None:
        return []

    # The function may be handed to another, as in `jax.vmap(jnp.linalg.norm)(x)`.
    callee = node.func if isinstance(node, ast.Call) else node
    replaced = remedy.name.rpartition("safe_")[2]
    handed_on = [*ast.walk(callee), *node.args] if isinstance(node, ast.Call) else []
    named = [other for other in handed_on if jax_name(file, other) == replaced]

    if is_whole and isinstance(node, ast.BinOp):
        writer.splice(node, [f"{name}(", node.left, ", ", node.right, ")"])
    elif is_whole and isinstance(node, ast.AugAssign) and is_pure(file, node.target):  # it is written twice
        writer.splice(node, [node.target, f" = {name}({file.text(node.target)}, ", node.value, ")"])
    elif is_whole and isinstance(node, ast.Call) and (array := receiver(file, node)):
        arguments = [part for argument in [*node.args, *node.keywords] for part in (", ", argument)]
        writer.splice(node, [f"{name}(", array, *arguments, ")"])
    elif len(named) == 1 or (is_whole and (jax_name(file, callee) or _is_library_function(file, callee, remedy))):
        old = named[0] if len(named) == 1 else callee
        missing = _defaults_to_pass(file.value_of(old), remedy, node if old is callee else None)
        if missing is None:
            return []
        writer.splice(old, [name])
        for keyword, value in missing.items():
            assert isinstance(node, ast.Call)  # only a call has defaults
            writer.set_keyword(node, keyword, repr(value))
    else:
        return []
    return writer.edits


def _defaults_to_pass(old: Any, remedy: Remedy, call: Any) -> dict[str, Any] | None:
    """The keywords that a safe primitive needs to mean what a call of `old` did, or None if there is no such way.

    SciPy's softmax runs over all axes, and `gg.safe_softmax` over the last. For a vector, no replay could tell.
    """
    if not _ops.is_built_in(remedy):
        return {}  # the library that registered the remedy has to match the defaults itself
    theirs, ours = defaults_of(old), defaults_of(getattr(gradguard, remedy.name.removeprefix("gg.")))
    missing = {keyword: value for keyword, value in theirs.items() if ours.get(keyword, value) != value}
    if not isinstance(call, ast.Call):  # the function is handed to another, which calls it
        return None if missing else {}
    by_position = list(inspect.signature(old).parameters)[: len(call.args)]
    options = [keyword for keyword in by_position if keyword in theirs]
    is_unpacked = any(isinstance(each, ast.Starred) for each in call.args) or not all(k.arg for k in call.keywords)
    if options != list(ours)[: len(options)] or (missing and is_unpacked):
        return None
    given = {*options, *(keyword.arg for keyword in call.keywords)}
    return {keyword: value for keyword, value in missing.items() if keyword not in given}


def _is_library_function(file: SourceFile, callee: ast.AST, remedy: Remedy) -> bool:
    """A variable that holds the function at this step may hold another at the next, so only a global will do."""
    return not _ops.is_built_in(remedy) and file.value_of(callee) is not UNKNOWN


def _reachable(writer: EditWriter, name: str, at: ast.AST) -> str | None:
    """How to write the name of a library's remedy. It is None if that is no function which the file can reach."""
    first, *attributes = name.split(".")
    is_global = first in writer.file.namespace
    value = writer.file.namespace[first] if is_global else sys.modules.get(first)
    for attribute in attributes:
        value = getattr(value, attribute, None)
    if not callable(value):
        return None
    return name if is_global else writer.name(name, at)
