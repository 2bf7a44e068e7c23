"""What the search for a patch starts from, and what it is given to try."""

import ast
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

from ...._calls.subject import Subject
from ...._jax.custom_rules import custom_name
from ...._jaxpr.graph import Graph, Node
from ...._jaxpr.identify.libraries import library_frames
from ...._jaxpr.interpreter import Choose, no_rule
from ...._jaxpr.sites import CUSTOM
from ...._report.edits import Edit
from ...._report.evidence.place import Place
from ...._report.evidence.slopes import SlopeChange
from ...._report.evidence.wrong import WrongGradient, WrongRule, WrongValue
from ...._report.evidence.zero import ZeroGradient
from ..rewrites import Expression
from ..source.file import SourceFile, SourceFiles, first_line
from ..source.patterns import jax_name, receiver
from ..source.writing import EditWriter


@dataclass(frozen=True)
class SlopeFault:
    """A diagnosis, with the files that may be edited for it. In `graph`, a custom call is a single node."""

    found: WrongGradient | ZeroGradient
    subject: Subject
    graph: Graph
    sources: SourceFiles

    @property
    def culprit(self) -> object:
        return self.found.culprit if isinstance(self.found, WrongGradient) else None

    @cached_property
    def nodes(self) -> list[Node]:
        """The operations of the expression that is to blame or, for a custom rule, the calls of its function."""
        if isinstance(self.found, ZeroGradient):
            return self.nodes_at(self.found.place)
        if isinstance(self.culprit, WrongRule | WrongValue):
            calls = (node for node in self.graph.nodes if node.name in CUSTOM)
            return [node for node in calls if custom_name(node.site.eqn) == self.culprit.function]
        return self.nodes_at(self.found.culprit and self.found.culprit.place)

    @cached_property
    def moving(self) -> set[int]:
        """The slots that depend on the leaves whose gradient is at fault."""
        leaves = zip(self.subject.wrt, self.subject.leaves)
        return self.graph.downstream(self.graph.inputs[i] for i, name in leaves if name in self.found.leaves)

    def nodes_at(self, place: Place | None) -> list[Node]:
        if place is None:
            return []
        on_the_line = (node for node in self.graph.nodes if list(node.site.frames[:1]) == list(place.frames[:1]))
        return [node for node in on_the_line if library_frames(node.site)[:1] == list(place.library_frames[:1])]

    def expression(self, node: Node) -> Expression | None:
        """The very expression that made an operation. None if that is in a file which may not be edited."""
        if bool(library_frames(node.site)) != self.sources.in_packages:
            return None
        return next(iter(self.sources.calls_of(node.site)), None)

    def expressions(self, nodes: Sequence[Node]) -> Iterator[Expression]:
        return iter(dict.fromkeys(filter(None, map(self.expression, nodes))))


class Repair(NamedTuple):
    """An edit to try.

    Attributes:
        target: What the report says of it besides its kind, such as a function's name.
        tried_as: Edits with the same effect, for a change at the top level of a module, which a trial doesn't run.
        intended: Rules that turn the program into the one that it is meant to be, if that has another value.
        removes_a_stop: Whether all that it does is to let the gradient through a `stop_gradient`.
    """

    change: SlopeChange
    edits: Sequence[Edit]
    target: str = ""
    tried_as: Sequence[Edit] = ()
    intended: Choose = no_rule
    removes_a_stop: bool = False


class UnknownFactor(NamedTuple):
    """A repair with a number in it. The gradient is linear in that number, so one trial is enough to solve for it.

    Attributes:
        present: The number with which the program is as it is now.
        repair: Gives the repair for a number.
        is_allowed: Whether a number that fits may be written into the source.
    """

    present: Fraction
    repair: Callable[[Fraction], Repair]
    is_allowed: Callable[[Fraction], bool] = lambda number: True


Repairs = Iterator[Repair | UnknownFactor]


def as_code(number: Fraction) -> str:
    """`2`, `0.25` or `1 / 3`."""
    if number.denominator == 1 or 1000 % number.denominator:
        return str(number).replace("/", " / ")
    return repr(float(number))


def unwrapped(file: SourceFile, node: ast.AST, operand: ast.AST) -> list[Edit]:
    """The edits that replace an operation by its operand."""
    writer = EditWriter(file)
    writer.splice(node, [operand])
    return writer.edits


def deletion(file: SourceFile, statement: Any) -> Edit:
    """The edit that deletes a statement's lines, with the empty ones above it."""
    above = next(line for line in range(first_line(statement) - 1, 0, -1) if file.lines[line - 1].strip())
    start, end = ((line, len(file.lines[line - 1].rstrip("\n"))) for line in (above, statement.end_lineno))
    return file.edit(start, end, "")


def call_parts(file: SourceFile, node: ast.AST) -> tuple[str, list[ast.expr]]:
    """The name and the positional operands of a call of JAX's. `x.round(2)` has the same as `jnp.round(x, 2)`."""
    if not isinstance(node, ast.Call) or any(isinstance(argument, ast.Starred) for argument in node.args):
        return "", []
    if isinstance(node.func, ast.Attribute) and receiver(file, node):
        return node.func.attr, [node.func.value, *node.args]
    name = jax_name(file, node.func)
    return (name, list(node.args)) if name else ("", [])
