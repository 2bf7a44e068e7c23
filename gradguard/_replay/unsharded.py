"""A function that runs on a mesh, as a function on one device with the same value and the same derivative.

A replay differentiates first, and takes the mesh out afterwards. A verifier needs the function itself, with its custom
rules still in it. So here each `shard_map` becomes a `vmap` around new custom functions. A value that is the same on
all shards stays unbatched, since `vmap` then sums its cotangent just where `shard_map` does.

A function from *inside* a `shard_map` or `pmap` becomes one of all shards' arguments, which returns the sum of all
shards' results. That is what `jax.grad` differentiates there: each shard starts with a cotangent of 1, and collectives
pass those around. Under `check_vma`, an argument or a result that doesn't vary between shards counts only once.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.sharding import AbstractMesh, AxisType

from .._calls.call import TracedCall
from .._jax import pmap
from .._jax.arrays import is_inexact
from .._jax.custom_rules import is_implicit_solve
from .._jax.equations import jaxpr_and_consts
from .._jax.meshes import shard_map_axes, varying_axes_of_type
from .._jax.tracebacks import call_with_own_lines
from .._jax.tracing import set_current_trace, take_current_trace
from .._jaxpr.graph import Graph
from .._jaxpr.interpreter import Interpreter, Rule, has_user_rule
from .._jaxpr.rewrite import one_device
from .._jaxpr.rewrite.side_effects import quiet_rule
from .._jaxpr.sites import SEALED, Path, Site, all_sites, binders
from .rule_programs import RulePrograms

# Named scopes, by which the new program's equations say what they stand for.
ASSUMED_EQUAL = "gradguard_assumed_equal"  # a result that `out_specs` calls replicated, under `check_vma=False`
IMPLICIT_SOLVE = "gradguard_implicit_solve"
# Under `check_vma=False`, tensor-parallel code pairs rules that have a collective in only one direction. Such a rule is
# not its function's derivative. If the gradient is taken around the `shard_map`, it must be right all the same
# (ONE_SIDED). If it is taken inside, those rules change which function is differentiated, so it can't be verified.
ONE_SIDED = "gradguard_one_sided"
ONE_SIDED_INSIDE = "gradguard_one_sided_inside"

_Result = TypeVar("_Result")
Axes = tuple[Any, ...]
FlatFunction = Callable[..., list[Any]]


class Unsharded:
    """A program whose inputs at `wrt` are to be differentiated, in `forward` mode or in reverse.

    Args:
        axes: The manual mesh axes that it was traced inside, with their sizes.
        trace: Traces a function of the program's inputs as the program itself was traced: on its mesh, with its types.

    Attributes:
        is_tracked: Whether it was traced inside a `shard_map` with `check_vma`, and some value varies between shards.
        input_axes: For each input, the mesh axes along which it may differ. The new program has leading axes for them.
    """

    def __init__(
        self,
        jaxpr: core.Jaxpr,
        wrt: Sequence[int],
        forward: bool,
        axes: Mapping[Any, int],
        trace: Callable[[FlatFunction], object],
    ) -> None:
        self._jaxpr, self._wrt, self._forward, self._axes = jaxpr, wrt, forward, dict(axes)
        graph = Graph(jaxpr, SEALED)
        self.is_tracked = any(_varying(aval, axes) for aval in graph.avals)
        self.input_axes = [self._differs_along(var.aval) for var in binders(jaxpr)]

        moving = graph.downstream((graph.inputs[i] for i in wrt), graph.smooth)
        self._moving_operands: dict[Path, list[int]] = {}
        for node in graph.nodes:
            operands = [i for i, slot in enumerate(node.ins) if slot in moving and is_inexact(graph.avals[slot])]
            if node.name in SEALED and operands:
                self._moving_operands[node.site.path] = operands
        self._rules: dict[Path, RulePrograms] = {}
        if self._moving_operands:
            choose = lambda site: self._trace_rule if site.path in self._moving_operands else quiet_rule(site)
            trace(Interpreter(jaxpr, choose, sealed=True))

    def _differs_along(self, aval: Any) -> Axes:
        return _varying(aval, self._axes) if self.is_tracked else tuple(self._axes)

    def _trace_rule(self, interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
        results = interpreter.default(site, args)
        try:
            self._rules[site.path] = RulePrograms(site, args, results, self._moving_operands[site.path], self._forward)
        except RuntimeError:
            # Equinox marks values that must have no tangent with a rule that raises. JAX never calls it: it knows which
            # results of a solver have none, and the graph doesn't.
            if has_user_rule(site):
                raise
        return results

    @property
    def shards_are_independent(self) -> bool:
        """Whether each shard can be verified by itself, as if there were no others."""
        names = (site.name for site in all_sites(self._jaxpr))
        return not (self.is_tracked or self.axes_in_rules or any(name in one_device.COLLECTIVES for name in names))

    @property
    def axes_in_rules(self) -> dict[Any, int]:
        """The mesh axes that rules may name, with their sizes. Differentiate the new program `with_axis_names`."""
        if not any(rule.exchanges for rule in self._rules.values()):
            return {}
        maps = [site.eqn for site in all_sites(self._jaxpr) if site.name == "shard_map"]
        return self._axes | {axis: eqn.params["mesh"].shape[axis] for eqn in maps for axis in shard_map_axes(eqn)}

    def on(self, traced: TracedCall) -> tuple[TracedCall, list[int]]:
        """For a call whose values have their leading `input_axes`: the new call, and its positions for `wrt`."""
        closed = jax.make_jaxpr(lambda *values: call_with_own_lines(self._of_all_shards, *values))(*traced.values)
        jaxpr, consts = jaxpr_and_consts(closed)
        new = dataclasses.replace(
            traced,
            jaxpr=jaxpr.replace(constvars=[], invars=binders(jaxpr)),
            values=[*consts, *traced.values],
            names=[*[None] * len(consts), *traced.names],
            closed=len(consts) + traced.closed,
            again=None,
            call=None,
        )
        return new, [len(consts) + i for i in self._wrt]

    def _of_all_shards(self, *values: Any) -> list[Any]:
        outs = _over_shards(Interpreter(self._jaxpr, self._choose), self._axes, self.input_axes)(*values)
        totals = []
        for out, var in zip(outs, self._jaxpr.outvars):
            summed = self._differs_along(var.aval) if is_inexact(var.aval) else ()
            for axis in self._axes:
                out = jnp.sum(out, axis=0) if axis in summed else out[0]
            totals.append(out)
        return totals

    def _choose(self, site: Site) -> Rule:
        if site.path in self._rules:
            return self._custom_call
        maps: dict[str, Rule] = {"shard_map": self._shard_map, pmap.PRIMITIVE: _classic_pmap}
        return quiet_rule(site) or maps.get(site.name, one_device.unplaced)

    def _shard_map(self, interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
        params = site.eqn.params
        sizes = {axis: params["mesh"].shape[axis] for axis in shard_map_axes(site.eqn)}
        split_along = [_mentioned(spec, sizes) for spec in params["in_specs"]]
        blocks = []
        for x, spec, axes in zip(args, params["in_specs"], split_along):
            blocks.append(one_device.split(x, spec, {axis: sizes[axis] for axis in axes}))
        outs = _over_shards(lambda *xs: interpreter.body(site, 0, xs), sizes, split_along)(*blocks)

        joined = []
        for x, spec in zip(outs, params["out_specs"]):
            replicated = tuple(i for i, axis in enumerate(sizes) if axis not in _mentioned(spec, sizes))
            if replicated and is_inexact(x) and not params["check_vma"] and not self._forward:
                with jax.named_scope(ASSUMED_EQUAL):
                    x = _first_shard(x, replicated)
            joined.append(one_device.join(x, spec, sizes))
        return joined

    def _custom_call(self, interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
        rule, eqn = self._rules[site.path], site.eqn
        tracked = dict.fromkeys(self._axes, self.is_tracked)
        for outer in site.lineage:
            if outer.name == "shard_map":
                tracked |= dict.fromkeys(shard_map_axes(outer.eqn), outer.eqn.params["check_vma"])
        untracked = tuple(axis for axis in tracked if not tracked[axis])

        def per_shard(values: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
            """A rule with a collective must get each shard's own cotangent, and `vmap` would sum those beforehand."""
            if not rule.exchanges:
                return list(values)
            return [_batched(x, (*untracked, *_varying(var.aval, tracked))) for x, var in zip(values, variables)]

        fun = rule.custom_function(lambda outs: per_shard(outs, eqn.outvars))
        if is_implicit_solve(eqn):
            fun = jax.named_scope(IMPLICIT_SOLVE)(fun)
        elif untracked and rule.exchanges_forward != rule.exchanges_backward:
            fun = jax.named_scope(ONE_SIDED if self._axes.keys().isdisjoint(untracked) else ONE_SIDED_INSIDE)(fun)
        return fun(*per_shard(args, eqn.invars))


def with_axis_names(axes: Mapping[Any, int], task: Callable[[], _Result]) -> _Result:
    """Run a task that differentiates a `vmap` after it has been traced, when JAX has forgotten the name of its axis.

    Only `make_jaxpr` can declare names without mapping anything. The task runs inside it, but in the current trace.
    """
    if not axes:
        return task()
    results = []

    def run() -> None:
        with set_current_trace(trace):
            results.append(task())

    with take_current_trace() as trace:
        jax.make_jaxpr(run, axis_env=list(axes.items()))()
    return results[0]


def outer_mesh(mesh: AbstractMesh) -> AbstractMesh:
    """The mesh around the `shard_map` that has this one inside."""
    return mesh.update(axis_types=tuple(AxisType.Auto if kind == AxisType.Manual else kind for kind in mesh.axis_types))


def _varying(aval: Any, axes: Collection[Any]) -> Axes:
    """Those of the `axes` along which a type says that its value differs."""
    return tuple(axis for axis in axes if hasattr(aval, "sharding") and axis in varying_axes_of_type(aval))


def _mentioned(spec: Any, axes: Collection[Any]) -> Axes:
    """Those of the `axes` that a `PartitionSpec` splits an array along."""
    return tuple(axis for axis in axes if axis in jax.tree.leaves(list(spec)))


def _over_shards(fun: FlatFunction, sizes: Mapping[Any, int], input_axes: Sequence[Axes]) -> FlatFunction:
    """`vmap` a per-shard function over each mesh axis. An input has leading axes only for its `input_axes`."""
    mapped = lambda *values: fun(*values)
    for axis, size in reversed(list(sizes.items())):
        in_axes = tuple(0 if axis in own else None for own in input_axes)
        mapped = jax.vmap(mapped, in_axes, axis_name=axis, axis_size=size)
        mapped = jax.named_scope(f"{one_device.SHARD_SCOPE}{axis}")(mapped)
    return mapped


def _batched(x: Any, axes: Axes) -> Any:
    """The same value, batched along the `vmap`s with these axis names, so that each shard has a copy of its own."""
    for axis in axes if is_inexact(jax.typeof(x)) else ():
        x = jnp.broadcast_to(x, (lax.axis_size(axis), *jnp.shape(x)))[lax.axis_index(axis)]
    return x


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _first_shard(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """For a result that counts as replicated, JAX gives the first shard's value, and the mean of their slopes."""
    return x[tuple(slice(1) if i in axes else slice(None) for i in range(x.ndim))]


@_first_shard.defjvp
def _first_shard_jvp(axes: tuple[int, ...], primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _first_shard(primals[0], axes), jnp.mean(tangents[0], axes, keepdims=True)


def _classic_pmap(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
    """Its body has no mesh in its types, and so the custom calls in there can stay as they are."""
    choose = lambda site: one_device.unplaced if site.name == "ppermute" else quiet_rule(site)
    return one_device.classic_pmap(site, args, Interpreter(site.eqn.params["call_jaxpr"], choose, sealed=True))
