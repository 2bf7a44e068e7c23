"""Evaluating a jaxpr with rules in place of chosen equations, at any depth.

This replaces every square root, also inside loops and jitted functions:

    def safe(interpreter, site, operands):
        return [safe_sqrt(*operands)]

    outputs = Interpreter(jaxpr, lambda site: safe if site.name == "sqrt" else None)(*values)

The interpreter builds the control flow again around the rules, so the result can be compiled and transformed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from .._jax.arrays import as_result
from .._jax.custom_rules import custom_name, rule_definition, rules_with_own_lines
from .._jax.debug_info import file_of
from .._jax.equations import (
    bind,
    checkpoint_options,
    is_hijax_checkpoint,
    literal_value,
    primitive_name,
    settings_of,
    with_params,
)
from .._jax.meshes import as_varying, shard_map_axes
from .._jax.tracebacks import traced_like
from .._source.files import is_builtin, is_framework
from .devices import current_platform
from .sites import CUSTOM, REMAT, SEALED, Body, Path, Site, all_sites, binders, bodies, loop_counts

Rule = Callable[["Interpreter", Site, list[Any]], Sequence[Any]]
Choose = Callable[[Site], Rule | None]


def no_rule(site: Site) -> None:
    """The `Choose` that leaves every equation as it is."""


class Interpreter:
    """Evaluates a jaxpr on arrays or tracers. A call or loop is entered only if it holds an equation with a rule.

    Args:
        jaxpr: The program. Its constants are passed as the first values.
        choose: Gives the rule for a site, or None to leave it as it is.
        sealed: Don't enter functions with custom derivatives, so that the result differentiates like the original.
        inline: Inline the calls that are entered. Otherwise each stays a `jit`, which keeps its caller's line.

    Attributes:
        sites: The sites that have a rule.
        state: Arrays that rules may read and replace, even inside control flow. An entry's key is the path of the site
            that uses it, or `()` for one that all share. Entries are set before the run, and keep their shapes and
            dtypes.
        iterations: While a rule runs, the index in each enclosing loop, outermost first.
        running: While a rule runs, each enclosing `while_loop`'s condition. Under `vmap`, it says which elements of the
            batch are still being updated.
    """

    def __init__(
        self, jaxpr: core.Jaxpr, choose: Choose = no_rule, *, sealed: bool = False, inline: bool = False
    ) -> None:
        self.jaxpr, self.inline = jaxpr, inline
        self.state: dict[Path, Any] = {}
        self.iterations: list[Any] = []
        self.running: list[Any] = []
        self.sites: list[Site] = []
        self._rules: dict[Path, Rule] = {}
        self._opened: set[Path] = set()
        for site in all_sites(jaxpr):
            around = site.lineage[1:]
            if sealed and any(outer.name in SEALED for outer in around):
                continue
            if sealed and is_hijax_checkpoint(site.eqn):  # `_call` keeps its line through differentiation
                self._opened.update(outer.path for outer in site.lineage)
            if rule := choose(site):
                self.sites.append(site)
                self._rules[site.path] = rule
                self._opened.update(outer.path for outer in around)

    def __call__(self, *values: Any) -> list[Any]:
        return self._run(self.jaxpr, values, None, 0)

    def default(self, site: Site, args: Sequence[Any]) -> list[Any]:
        """What an equation does without a rule of its own."""
        if site.path in self._opened:
            return self.enter(site, args)
        with settings_of(site.eqn):
            return bind(site.eqn, args)

    def enter(self, site: Site, args: Sequence[Any]) -> list[Any]:
        """Run an equation's sub-programs through this interpreter."""
        rebuild = {"scan": self._scan, "while": self._while, "cond": self._cond, "shard_map": self._shard_map}
        # Only the state of the sites inside, and the entry that all share, is carried through the control flow.
        mine = {key: value for key, value in self.state.items() if key[: len(site.path)] == site.path or not key}
        rest = self.state
        outs, mine = rebuild.get(site.name, self._call)(site, bodies(site.eqn), list(args), mine)
        self.state = rest
        self.state.update(mine)
        return list(outs)

    def body(self, site: Site, branch: int, args: Sequence[Any]) -> list[Any]:
        """Run one of a site's bodies once, on these inputs."""
        body = bodies(site.eqn)[branch]
        return self._run(body.jaxpr, [*body.consts, *args], site, branch)

    def literal(self, atom: core.Literal) -> Any:
        """The value that a literal stands for. A subclass may give another."""
        return literal_value(atom)

    def _run(self, jaxpr: core.Jaxpr, values: Sequence[Any], parent: Site | None, branch: int) -> list[Any]:
        env = dict(zip(binders(jaxpr), values, strict=True))
        # On concrete arrays, dropping each value after its last use frees its memory.
        last_use = {var: i for i, eqn in enumerate(jaxpr.eqns) for var in eqn.invars if isinstance(var, core.Var)}
        last_use.update((var, -1) for var in jaxpr.outvars if isinstance(var, core.Var))

        def read(atom: Any) -> Any:
            return self.literal(atom) if isinstance(atom, core.Literal) else env[atom]

        for i, site in enumerate(Site.each(jaxpr, parent, branch)):
            args, rule = [read(atom) for atom in site.eqn.invars], self._rules.get(site.path)
            with traced_like(site.eqn, site.traceback):
                outs = rule(self, site, args) if rule else self.default(site, args)
            env.update((var, out) for var, out in zip(site.eqn.outvars, outs, strict=True) if var in last_use)
            for var in site.eqn.invars:
                if isinstance(var, core.Var) and last_use[var] == i:
                    env.pop(var, None)
        return [read(atom) for atom in jaxpr.outvars]

    def _body_with_state(self, site: Site, branch: int, args: Sequence[Any], state: Any, index: Any = None) -> Any:
        """A body as a pure function that takes and returns the state, as JAX's control flow needs it."""
        self.state = dict(state)
        outer = self.iterations
        self.iterations = outer if index is None else [*outer, index]
        outs = self.body(site, branch, args)
        self.iterations = outer
        return outs, self.state

    def _call(self, site: Site, inner: list[Body], args: list[Any], state: Any) -> Any:
        def call(args: list[Any], state: Any) -> Any:
            return self._body_with_state(site, 0, args, state)

        params = site.eqn.params
        name = custom_name(site.eqn) if site.name in CUSTOM else str(params.get("name", site.name))
        call.__name__ = name.replace(" ", "_")  # with a space in its name, JAX can't tell a function's file
        operands = [args[i] for i in inner[0].operands]
        if self.inline:
            return call(operands, state)
        if site.name in REMAT:
            checkpointed = jax.checkpoint(call, **checkpoint_options(site.eqn))  # pyright: ignore[reportPrivateImportUsage]
            if is_hijax_checkpoint(site.eqn):
                # Differentiation dissolves it, and the line of its call is gone unless a `jit` around it keeps that.
                checkpointed = jax.jit(checkpointed)
            return checkpointed(operands, state)
        return jax.jit(call)(operands, state)

    def _scan(self, site: Site, inner: list[Body], args: list[Any], state: Any) -> Any:
        fixed, carried = loop_counts(site.eqn)
        length, reverse = site.eqn.params["length"], site.eqn.params["reverse"]

        def step(loop: Any, xs: list[Any]) -> Any:
            i, carry, state = loop
            outs, state = self._body_with_state(site, 0, [*args[:fixed], *carry, *xs], state, i)
            return (i - 1 if reverse else i + 1, outs[:carried], state), outs[carried:]

        start = (jnp.int32(length - 1 if reverse else 0), args[fixed : fixed + carried], state)
        options = {"length": length, "reverse": reverse, "unroll": site.eqn.params["unroll"]}
        (_, carry, state), ys = lax.scan(step, start, args[fixed + carried :], **options)
        return [*carry, *ys], state

    def _while(self, site: Site, inner: list[Body], args: list[Any], state: Any) -> Any:
        tested, first = site.eqn.params["cond_nconsts"], len(args) - len(site.eqn.outvars)

        def test(i: Any, carry: list[Any], state: Any) -> Any:
            (going,), state = self._body_with_state(site, 1, [*args[:tested], *carry], state, i)
            return i, going, carry, state

        def step(loop: Any) -> Any:
            i, going, carry, state = loop
            self.running.append(going)
            outs, state = self._body_with_state(site, 0, [*args[tested:first], *carry], state, i)
            self.running.pop()
            return test(i + 1, masked_update(going, outs, carry), state)

        _, _, carry, state = lax.while_loop(
            lambda loop: jnp.any(loop[1]), step, test(jnp.int32(0), args[first:], state)
        )
        return carry, state

    def _cond(self, site: Site, inner: list[Body], args: list[Any], state: Any) -> Any:
        branches = [lambda state, i=i: self._body_with_state(site, i, args[1:], state) for i in range(len(inner))]
        if named := site.eqn.params.get("branches_platforms"):  # this is a `lax.platform_dependent`
            platform = current_platform()
            return next(b for b, names in zip(branches, named) if names is None or platform in names)(state)
        return lax.switch(args[0], branches, state)

    def _shard_map(self, site: Site, inner: list[Body], args: list[Any], state: Any) -> Any:
        """Each shard works on its own copy of the state, and the copies merge to their largest values."""
        params = site.eqn.params
        axes = shard_map_axes(site.eqn)

        def shard(args: list[Any], state: Any) -> Any:
            if params["check_vma"]:
                state = jax.tree.map(lambda x: as_varying(x, axes), state)
            outs, state = self._body_with_state(site, 0, args, state)
            # Adding an int32 zero turns a boolean into a number, which `pmax` needs.
            merge = lambda x: lax.pmax(lax.stop_gradient(x) + jnp.zeros((), jnp.int32), axes).astype(x.dtype)
            return outs, jax.tree.map(merge, state)

        whole = jax.sharding.PartitionSpec()
        specs = {"in_specs": (list(params["in_specs"]), whole), "out_specs": (list(params["out_specs"]), whole)}
        mapped = jax.shard_map(shard, mesh=params["mesh"], axis_names=set(axes), check_vma=params["check_vma"], **specs)
        return mapped(args, state)


def masked_update(going: Any, new: Sequence[Any], old: Sequence[Any]) -> list[Any]:
    """The next carry of a vmapped `while_loop`: `new` where it is still `going`, and `old` where it has finished."""
    if not jnp.ndim(going):
        return list(new)
    batch_axes = tuple(range(going.ndim))
    return [lax.select(lax.broadcast_in_dim(going, jnp.shape(a), batch_axes), a, b) for a, b in zip(new, old)]


def evaluate(jaxpr: core.Jaxpr, values: Sequence[Any], choose: Choose = no_rule) -> list[Any]:
    """Evaluate a jaxpr in the place of the user's function, so that it can be differentiated as that would be.

    Derivative rules are made to keep their own source lines. JAX traces a rule only once, so that can't be done later.
    """
    located = with_params(jaxpr, lambda eqn: rules_with_own_lines(eqn) if may_run_user_code(eqn) else {})
    return list(map(as_result, Interpreter(located, choose)(*values)))


def may_run_user_code(eqn: core.JaxprEqn) -> bool:
    """Whether an equation has a derivative rule that is the user's, or a library's that may call theirs."""
    return primitive_name(eqn) in CUSTOM and not is_builtin(rule_definition(eqn)[0])


def has_user_rule(site: Site) -> bool:
    """Whether a site is a custom call whose function or rule is written outside JAX and the well-known libraries."""
    if site.name not in CUSTOM:
        return False
    files = rule_definition(site.eqn)[0], file_of(bodies(site.eqn)[0].jaxpr)
    return any(file and not is_framework(file) for file in files)
