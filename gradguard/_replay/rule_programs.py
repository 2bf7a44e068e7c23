"""A function with a custom derivative, taken off the mesh that it was traced on.

JAX traces a rule only when it differentiates, and then expects the mesh and the types of the original call. So the rule
is traced to plain programs while that mesh is set, and a new custom function is made of those. It has the name and the
source lines of the original, so that a report can still point at them.
"""

import inspect
import re
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.arrays import is_inexact
from .._jax.custom_rules import custom_argument, custom_closed_over, custom_name, rule_definition
from .._jax.debug_info import definition_of
from .._jax.equations import bind
from .._jaxpr.flat import lower, substituted
from .._jaxpr.graph import Graph
from .._jaxpr.rewrite.one_device import EXCHANGES, on_one_device
from .._jaxpr.rewrite.side_effects import quiet_rule
from .._jaxpr.sites import CUSTOM, Body, Site, bodies


class RulePrograms:
    """The derivative rule of a custom call, as plain programs.

    Args:
        operands, results: Tracers for those of the site, on its mesh.
        moving: The positions of the operands that have tangents.
        forward: Whether the rule is wanted for forward mode.

    Attributes:
        exchanges_forward: Whether shards exchange values while the function's value is computed.
        exchanges_backward: Whether they exchange tangents or cotangents.
        exchanges: Whether they do either.
    """

    def __init__(
        self, site: Site, operands: Sequence[Any], results: Sequence[Any], moving: Sequence[int], forward: bool
    ) -> None:
        self._site, self._moving, self._forward = site, list(moving), forward
        self._floats = [i for i, var in enumerate(site.eqn.outvars) if is_inexact(var.aval)]
        count = len(operands)

        def linearized(args: Sequence[Any]) -> tuple[list[Any], Callable[..., Any]]:
            def call(*chosen: Any) -> tuple[list[Any], list[Any]]:
                outs = bind(site.eqn, substituted(args, moving, chosen))
                return [outs[i] for i in self._floats], outs

            chosen = [args[i] for i in moving]
            if forward:
                push = lambda tangents: jax.jvp(call, chosen, tangents, has_aux=True)
                return push(chosen)[2], lambda tangents: push(tangents)[1]
            _, pull, outs = jax.vjp(call, *chosen, has_aux=True)
            return outs, pull

        seeds = [operands[i] for i in moving] if forward else [results[i] for i in self._floats]
        self._value = lower(lambda *args: linearized(args)[0], operands)
        self._linear = lower(lambda *args: linearized(args[:count])[1](list(args[count:])), [*operands, *seeds])

        graph = Graph(self._linear[0])
        after_seeds = graph.search(graph.inputs[len(graph.inputs) - len(seeds) :], forward=True)
        self.exchanges_forward = any(node.name in EXCHANGES for node in Graph(self._value[0]).nodes)
        self.exchanges_backward = any(node.name in EXCHANGES for node in after_seeds)
        self.exchanges = self.exchanges_forward or self.exchanges_backward

    def custom_function(self, finish: Callable[[list[Any]], list[Any]]) -> Callable[..., list[Any]]:
        """A function of the site's operands that needs no mesh. Its results go through `finish`."""
        eqn = self._site.eqn
        body: Body = bodies(eqn)[0]

        def function(*args: Any) -> list[Any]:
            return finish(_run((body.jaxpr, body.consts), [args[i] for i in body.operands]))

        def fwd(*args: Any) -> tuple[list[Any], Any]:
            return finish(_run(self._value, args)), args

        def bwd(args: Sequence[Any], cotangents: Sequence[Any]) -> tuple[Any, ...]:
            found = _run(self._linear, [*args, *(cotangents[i] for i in self._floats)])
            return tuple(substituted([None] * len(args), self._moving, found))

        def jvp(args: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            outs, _ = fwd(*args)
            found = _run(self._linear, [*args, *(tangents[i] for i in self._moving)])
            return outs, substituted([np.zeros(jnp.shape(x), jax.dtypes.float0) for x in outs], self._floats, found)

        if self._site.name in CUSTOM:
            _credit(function, *definition_of(body.jaxpr)[:2], custom_name(eqn))
            vars(function)["__signature__"] = vars(fwd)["__signature__"] = _signature(self._site)
            _credit(jvp if self._forward else bwd, *rule_definition(eqn))
        if self._forward:
            with_jvp = jax.custom_jvp(function)
            with_jvp.defjvp(jvp)
            return with_jvp
        with_vjp = jax.custom_vjp(function)
        with_vjp.defvjp(fwd, bwd)
        return with_vjp


def _run(program: tuple[Any, list[Any]], args: Sequence[Any]) -> list[Any]:
    jaxpr, consts = program
    return [jnp.asarray(x) for x in on_one_device(jaxpr, quiet_rule)(*consts, *args)]


def _credit(fun: Callable[..., Any], file: str, line: int, name: str) -> None:
    """Make JAX take a function for one that is defined elsewhere. It looks through `__wrapped__` for the place."""
    original = types.FunctionType((lambda: None).__code__.replace(co_filename=file, co_firstlineno=line), {}, name)
    vars(fun).update(__wrapped__=original, __signature__=inspect.signature(fun))
    fun.__name__ = name


def _signature(site: Site) -> inspect.Signature:
    """One parameter for each operand, with the user's name for it as far as an identifier can spell that."""
    names: list[str] = []
    for i in range(len(site.eqn.invars)):
        name = custom_argument(site.eqn, i) if i >= custom_closed_over(site.eqn) else "closed over"
        name = re.sub(r"\W+", "_", name).rstrip("_")
        names.append(name if name.isidentifier() and name not in names else f"argument_{i}")
    return inspect.Signature([inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names])
