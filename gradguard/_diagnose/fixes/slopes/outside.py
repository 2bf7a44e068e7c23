"""A cure at the user's call, for a fault inside the code that it calls.

Planck15(Omega_k=params["k"])       Planck15(Omega_k=jnp.where((z := params["k"]) == 0, z + 0.0001, z))
"""

import ast
import dataclasses
import itertools
import re
from collections.abc import Sequence

import numpy as np

from ...._jaxpr.graph import Node
from ...._jaxpr.identify.libraries import library_frames
from ...._report.evidence.slopes import SlopeChange
from ...._report.evidence.wrong import Tie, WrongRule, WrongValue
from ...._source.files import USER, authorship
from ..output_errors import TOLERANCE
from ..source.file import SourceFile, SourceFiles
from ..source.templates import written
from ..source.writing import EditWriter
from .cuts import accidental_stops
from .repair import Repair, Repairs, SlopeFault
from .rules import removable

# Just beside a tie, the formula that a guard stands in for loses its digits. So the smallest offset may not do.
OFFSETS = (1e-6, 1e-4, 1e-3)


def bypasses(fault: SlopeFault) -> Repairs:
    """`gg.bypass` around the calls that lead to a package's wrong rule, or to its `stop_gradient`."""
    if fault.sources.in_packages:
        return
    if isinstance(culprit := fault.culprit, WrongRule | WrongValue):
        if isinstance(culprit, WrongValue) and authorship(culprit.rule.file) != USER:
            yield _bypassed(fault, fault.nodes, f'rule_value="{culprit.function}"')
        if removable(dataclasses.replace(fault, sources=SourceFiles(in_packages=True))):
            yield _bypassed(fault, fault.nodes, f'rule="{culprit.function}"')
    for stop in accidental_stops(fault):
        for frame in library_frames(stop.site)[:1]:
            yield _bypassed(fault, [stop], f'stop_gradient_in="{frame.function}"')._replace(removes_a_stop=True)


def _bypassed(fault: SlopeFault, nodes: Sequence[Node], option: str) -> Repair:
    calls = [call for node in nodes for call in fault.sources.calls_of(node.site)[:1]]
    if not calls:
        return Repair(SlopeChange.BYPASS, [])
    writer = EditWriter(calls[0][0])
    for file, call in dict.fromkeys(calls):
        if file is writer.file and isinstance(call, ast.Call):
            writer.rewrite(call.func, f"gg.bypass(f, {option})", {"f": call.func})
    return Repair(SlopeChange.BYPASS, writer.edits)


def off_the_tie(fault: SlopeFault) -> Repairs:
    """Move a parameter that is exactly 0 or 1 a little, before it is handed to code in another file."""
    tie, subject = fault.culprit, fault.subject
    if not isinstance(tie, Tie) or not fault.nodes or fault.sources.in_packages:
        return
    calls = fault.sources.calls_of(fault.nodes[0].site)
    if not calls or [*tie.place.library_frames, *tie.place.frames][0].file == calls[-1][0].name:
        return
    file, call = calls[-1]
    for leaf in fault.found.leaves:
        values = np.asarray(subject.traced.values[subject.wrt[subject.leaves.index(leaf)]])
        points = [point for point in (0, 1) if np.any(values == point)]
        uses = [node for node in ast.walk(file.function_around(call) or call) if _reads(file, node, leaf)]
        # The other entries tell the parameter's scale. An offset of 1e-6 is no small change to values of 1e-5.
        beside = np.abs(values[values != points[0]] - points[0]) if points else np.ones(0)
        offsets = [offset for offset in OFFSETS if not beside.size or offset <= TOLERANCE * np.median(beside)]
        for point, use, offset in itertools.product(points[:1], uses, offsets):
            edits = written(file, use, f"jnp.where(x == {point}, x + {offset}, x)", {"x": use})
            yield Repair(SlopeChange.OFF_THE_TIE, edits, f"{offset:.0e}")


def _reads(file: SourceFile, node: ast.AST, leaf: str) -> bool:
    """Whether an expression looks like a leaf: `p['k']`, `p.k` and `k` do for `params['k']`. The trial will tell."""
    if not isinstance(node, ast.Name | ast.Attribute | ast.Subscript) or not isinstance(node.ctx, ast.Load):
        return False
    is_whole = not isinstance(file.parents[node], ast.Attribute | ast.Subscript)
    return is_whole and re.findall(r"\w+", ast.unparse(node))[-1] == re.findall(r"\w+", leaf)[-1]
