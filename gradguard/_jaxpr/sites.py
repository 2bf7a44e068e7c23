"""Equations in their place in a program, and the sub-programs that they hold."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from jax.extend import core

from .._jax.custom_rules import is_hijax_custom_call
from .._jax.debug_info import definition_of, file_of
from .._jax.equations import called_jaxpr, jaxpr_and_consts, primitive_name, scan_counts
from .._jax.source_files import is_jax, is_random
from .._jax.tracebacks import derivative_levels, is_backward_pass, is_differentiated, scopes_of
from .._report import Frame
from .._source import cached_lines, frames
from .._source.files import is_array_function

# The index of each equation around a site, each followed by that of the body that is entered, and then the site's own.
# (3, 1, 0) is the first equation in the second branch of the fourth.
Path = tuple[int, ...]

HOOK_PRIMITIVES = ("gradguard_enter", "gradguard_leave")  # at the start and the end of a function with `Hooks`
LOOPS = frozenset({"scan", "while"})
CONTROL = LOOPS | {"cond"}
CUSTOM = frozenset({"custom_jvp_call", "custom_vjp_call"})
SEALED = CUSTOM | {"custom_linear_solve"}  # their derivative is not that of their body, so inlining them changes it
REMAT = frozenset({"remat2", "remat", "checkpoint"})
ON_DEMAND_CALL = "compiled_on_demand"  # the primitive of `_repair/on_demand.py`
CALLS = CUSTOM | REMAT | {"jit", "pjit", "closed_call", "core_call", "call", "eval_jaxpr", "shard_map", ON_DEMAND_CALL}

ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp
    complex conj convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor
    ge gt igamma igammac imag integer_pow is_finite le lgamma log log1p log2 logistic lt max min mul
    name ne neg nextafter not or polygamma pow real reduce_precision regularized_incomplete_beta rem
    round rsqrt select_n sign sin sinh sqrt square stop_gradient sub tan tanh zeta""".split()
)
# These copy their operand's entries to other places, and compute nothing.
MOVES = frozenset(
    """broadcast_in_dim concatenate convert_element_type copy dynamic_slice dynamic_update_slice gather
    name pad reshape rev slice split squeeze stack stop_gradient tile transpose unstack""".split()
)
PRODUCTS = frozenset({"dot_general", "conv_general_dilated"})
STEPS = frozenset({"ceil", "floor", "round", "sign"})  # step functions, whose derivative is zero


class Body(NamedTuple):
    """A sub-program. `operands[i]` is the operand of the enclosing equation that feeds its input `i`."""

    jaxpr: core.Jaxpr
    consts: list[Any]
    operands: Sequence[int]


def binders(jaxpr: core.Jaxpr) -> list[Any]:
    """All inputs of a jaxpr: its constants, then its arguments."""
    return [*jaxpr.constvars, *jaxpr.invars]


def bodies(eqn: core.JaxprEqn) -> list[Body]:
    """The sub-programs that an equation runs: a cond's branches; a while's body, then its test; else one or none."""
    name, params, count = primitive_name(eqn), eqn.params, len(eqn.invars)
    if name == "cond":
        return [Body(*jaxpr_and_consts(branch), range(1, count)) for branch in params["branches"]]
    if name == "while":
        tested, start = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        return [
            Body(*jaxpr_and_consts(params["body_jaxpr"]), range(tested, count)),
            Body(*jaxpr_and_consts(params["cond_jaxpr"]), [*range(tested), *range(start, count)]),
        ]
    if name == "custom_linear_solve":
        lengths = params["const_lengths"]
        start = lengths.matvec + lengths.vecmat
        operands = [*range(start, start + lengths.solve), *range(sum(lengths), count)]
        return [Body(*jaxpr_and_consts(params["jaxprs"].solve), operands)]
    if name == "scan" or name in CALLS:
        closed, operands = called_jaxpr(eqn)
        return [Body(*jaxpr_and_consts(closed), operands)]
    return []


def loop_counts(eqn: core.JaxprEqn) -> tuple[int, int]:
    """How many of the inputs of a loop's body are constants, and how many then are carried."""
    return scan_counts(eqn) if eqn.primitive.name == "scan" else (eqn.params["body_nconsts"], len(eqn.outvars))


@dataclass(frozen=True, eq=False)
class Site:
    """An equation at one place in a program. A jaxpr that is called twice has two sites for each equation.

    Attributes:
        parent: The call, loop or `cond` that holds it, or None at the top level.
    """

    eqn: core.JaxprEqn
    parent: "Site | None"
    path: Path

    @staticmethod
    def each(jaxpr: core.Jaxpr, parent: "Site | None" = None, branch: int = 0) -> Iterator["Site"]:
        """The sites of a jaxpr's own equations. For a nested jaxpr, it is body number `branch` of `parent`."""
        prefix = (*parent.path, branch) if parent else ()
        return (Site(eqn, parent, (*prefix, i)) for i, eqn in enumerate(jaxpr.eqns))

    @cached_property
    def name(self) -> str:
        return primitive_name(self.eqn)

    @property
    def lineage(self) -> list["Site"]:
        """This site and those that enclose it, innermost first."""
        return [self, *self.parent.lineage] if self.parent else [self]

    @property
    def holder(self) -> core.Jaxpr | None:
        """The sub-program that this equation is in."""
        return bodies(self.parent.eqn)[self.path[-2]].jaxpr if self.parent else None

    @property
    def in_array_function(self) -> bool:
        """Whether this is inside one of JAX's own functions, or a safe primitive."""
        return any(is_array_function(file_of(holder)) for site in self.lineage if (holder := site.holder))

    @property
    def in_sampler(self) -> bool:
        """Whether this is inside a function of `jax.random`."""
        return any(is_random(site.jax_function[0]) for site in self.lineage if site.jax_function)

    @cached_property
    def traceback(self) -> Any:
        """Where the equation was traced, or None if JAX's cache gave it the line of another program."""
        foreign = self.has_a_rules_line or (self.parent and self.parent._in_foreign_builtin)
        return None if foreign else self.eqn.source_info.traceback

    @cached_property
    def _in_foreign_builtin(self) -> bool:
        """Whether this is, or is inside, a function of JAX's that was cached with another program's lines."""
        if self.parent and self.parent._in_foreign_builtin:
            return True
        is_cached = self.name == "jit" or is_hijax_custom_call(self.eqn)
        return is_cached and cached_lines.is_foreign_builtin(bodies(self.eqn)[0].jaxpr)

    @cached_property
    def _traced_in_a_rule(self) -> list[bool]:
        return [cached_lines.was_traced_in_a_rule(body.jaxpr) for body in bodies(self.eqn)]

    @property
    def has_a_rules_line(self) -> bool:
        """Whether the body that holds this equation was first traced inside a derivative rule."""
        return self.parent is not None and self.parent._traced_in_a_rule[self.path[-2]]

    @cached_property
    def frames(self) -> list[Frame]:
        """The user's call stack at this equation, innermost first."""
        return frames.user_frames(site.traceback for site in self.lineage)

    @cached_property
    def jax_function(self) -> tuple[str, str] | None:
        """The file and name of the function, if this is a call of one that JAX itself has jitted."""
        if self.name != "jit":
            return None
        file, _, name = definition_of(bodies(self.eqn)[0].jaxpr)
        return (file, name) if is_jax(file) else None

    @property
    def line(self) -> tuple[str, int] | None:
        return (self.frames[0].file, self.frames[0].line) if self.frames else None

    @property
    def written_as(self) -> str | None:
        """The operator or the function as the user's line spells it, if its source can be read."""
        return frames.written_as(self.frames[0]) if self.frames else None

    @property
    def operation(self) -> str:
        """What to call the operation in a report. Use `name` to decide anything."""
        return self.written_as or self.name

    @cached_property
    def transforms(self) -> list[str]:
        """The transformations and named scopes around the equation, outermost first: `["jvp(", "my_scope"]`."""
        return (self.parent.transforms if self.parent else []) + scopes_of(self.eqn)

    @property
    def differentiated(self) -> bool:
        """Whether this was traced under `jax.grad`, `jax.jvp` or their like."""
        return is_differentiated(self.transforms)

    @property
    def derivative_order(self) -> int:
        """How many derivatives this was traced under."""
        return len(derivative_levels(self.transforms))

    @property
    def transposed(self) -> bool:
        """Whether this runs in a backward pass, and not as a forward value that is computed again there."""
        return is_backward_pass(self.transforms)


def all_sites(jaxpr: core.Jaxpr, parent: Site | None = None, branch: int = 0) -> Iterator[Site]:
    """Every site of a program, each before those inside it."""
    for site in Site.each(jaxpr, parent, branch):
        yield site
        for i, body in enumerate(bodies(site.eqn)):
            yield from all_sites(body.jaxpr, site, i)
