"""A straight-through estimator for a quantiser: it still rounds, and its slope is taken as 1.

    levels = straight_through(jnp.round(scaled), scaled)

That is no true slope, so it is offered only where it is the usual thing to do. A step function that makes an index, a
condition or a count gets none.
"""

import ast
from collections.abc import Sequence

import jax.numpy as jnp

from ...._jax.arrays import is_floating
from ...._jaxpr.graph import Graph, Node
from ...._jaxpr.sites import MOVES, PRODUCTS, STEPS
from ...._ops.stable_functions import straight_through
from ...._report.edits import Edit
from ...._report.evidence.slopes import SlopeChange
from ...._report.evidence.zero import ZeroGradient
from ..rewrites import Expression
from ..source.templates import add_function
from ..source.writing import EditWriter
from .repair import Repair, Repairs, SlopeFault, call_parts

_CAST = "convert_element_type"
_CLIPS = {"min", "max", "clamp"}
_ONLY_ROUND = STEPS | {"around", "rint", "trunc", "astype", "asarray", "array", _CAST}
_BEFORE_THE_USE = MOVES | _CLIPS | {"add", "sub", "link"}  # such as a zero point, or a transpose


def straight_through_estimators(fault: SlopeFault) -> Repairs:
    """For the guilty quantiser, and then for all on the path, since a layer may round its weights and its results."""
    if not isinstance(fault.found, ZeroGradient):
        return
    for nodes in (fault.nodes, fault.graph.between(fault.moving)):
        yield Repair(SlopeChange.STRAIGHT_THROUGH, _edits_for(fault, nodes))


def _edits_for(fault: SlopeFault, nodes: Sequence[Node]) -> list[Edit]:
    graph, edits = fault.graph, list[Edit]()
    live = graph.upstream(graph.outputs, lambda node: node.name != "stop_gradient")
    for node in nodes:
        if not (node.name == _CAST or node.name in STEPS) or fault.moving.isdisjoint(node.ins):
            continue
        chain = _roundings_around(graph, node)
        if node.outs[0] in live and any(_rounds(graph, each) for each in chain) and _is_a_quantiser(graph, chain):
            more = _wrapped(fault.expression(chain[0]), fault.expression(chain[-1]))
            edits += [edit for edit in more if edit not in edits and edit.file == (edits or more)[0].file]
    return edits


def _wrapped(first: Expression | None, last: Expression | None) -> list[Edit]:
    """The edits that give the expression `last` the slope of the operand of `first`."""
    # In any other call, such as `jnp.floor_divide` or a product that promotes its operand, the slope is not 1.
    if not first or not last or not {call_parts(*first)[0], call_parts(*last)[0]} <= _ONLY_ROUND:
        return []
    (file, call), operands = last, call_parts(*first)[1]
    is_in_scope = first[0].function_around(first[1]) is file.function_around(call)
    if not operands or not is_in_scope:
        return []
    writer = EditWriter(file)
    # It goes above the file's first function, so that the patches for several quantisers share one copy.
    top = next((each for each in file.tree.body if isinstance(each, ast.FunctionDef | ast.ClassDef)), call)
    name = add_function(writer, straight_through, min(top, call, key=file.start))
    operand, variable = operands[0], file.text(operands[0])
    if not (isinstance(operand, ast.Name) and call in file.around(operand)):
        variable = file.new_name("unrounded", operand)
        (line, start), (last_line, end) = file.start(operand), file.end(operand)
        has_brackets = file.lines[line - 1][:start].endswith("(") and file.lines[last_line - 1][end:].startswith(")")
        writer.splice(operand, [f"{variable} := ", operand] if has_brackets else [f"({variable} := ", operand, ")"])
    writer.splice(call, [f"{name}(", call, f", {variable})"])
    return writer.edits


def _is_narrow(graph: Graph, slot: int) -> bool:
    aval = graph.avals[slot]
    return jnp.issubdtype(aval.dtype, jnp.integer) or (is_floating(aval) and jnp.finfo(aval.dtype).bits <= 8)


def _rounds(graph: Graph, node: Node) -> bool:
    return node.name in STEPS or (node.name == _CAST and _is_narrow(graph, node.outs[0]))


def _roundings_around(graph: Graph, node: Node) -> list[Node]:
    """The operations from a float to the next, such as the three of `round(x).astype(int8).astype(float32)`."""
    chain = [node]
    while (maker := graph.origin(chain[0].ins[0], ())) and (_rounds(graph, maker) or maker.name == _CAST):
        if not _rounds(graph, maker) and not _is_narrow(graph, maker.ins[0]):
            break
        chain.insert(0, maker)

    def leads_on(each: Node) -> bool:
        return _rounds(graph, each) or (each.name in _CLIPS and _is_narrow(graph, each.outs[0]))

    casts = (each for each in graph.search(chain[-1].outs, True, leads_on) if each.name == _CAST)
    cast_back = next((each for each in casts if _is_narrow(graph, each.ins[0]) and not leads_on(each)), None)
    return [*chain, cast_back] if cast_back else chain


def _is_a_quantiser(graph: Graph, chain: list[Node]) -> bool:
    """Whether some roundings give an array of numbers that stand in for their operand."""
    result = chain[-1].outs[0]
    if not is_floating(graph.avals[result]) or _is_narrow(graph, result) or graph.avals[result].size < 2:
        return False
    users = {user.name for user in graph.search([result], True, lambda node: node.name in _BEFORE_THE_USE)}
    names = {node.name for node in chain}
    if "sign" in names:  # as in a binary network, and not as in `sign(x) * y`
        users = {user.name for user in graph.search([result], True, lambda node: _scales(graph, node))}
        return not users.isdisjoint(PRODUCTS)
    has_8_bits = any(graph.avals[node.outs[0]].dtype.itemsize == 1 for node in chain)
    if "round" in names or has_8_bits:
        return True
    # A bare `floor(t / period)` counts. A quantiser adds a half or some noise first, or clips to its levels.
    maker = graph.origin(chain[0].ins[0], ())
    has_levels = (maker is not None and maker.name in {"add", *_CLIPS}) or not users.isdisjoint(_CLIPS)
    return has_levels and not users.isdisjoint({"mul", "div", *PRODUCTS})


def _scales(graph: Graph, node: Node) -> bool:
    """Whether a node moves its operand, or multiplies it by something smaller, such as one scale for each row."""
    if node.name == "mul":
        return any(graph.avals[slot].size < graph.avals[node.outs[0]].size for slot in node.ins)
    return node.name in MOVES or node.link
