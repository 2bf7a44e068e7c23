"""Where a function with a custom derivative is written, and whether the reader can edit it."""

from collections.abc import Sequence
from typing import NamedTuple

from ..._jax.custom_rules import custom_name, forward_definition, rule_definition
from ..._jax.debug_info import definition_of
from ..._jax.library_files import is_plumbing
from ..._jaxpr.identify.functions import stack
from ..._jaxpr.sites import Site, bodies
from ..._report import Frame
from ..._source import frames
from ..._source.files import USER, authorship, is_builtin, package_of


class RuleSource(NamedTuple):
    """The source of a custom call.

    Attributes:
        rule: The definition of the rule or, if JAX knows only a wrapper around the rule, that of the function.
        definitions: Those of the rule and the function, without wrappers.
        is_installed: Whether they are in a library that the user's code calls.
        is_wrapped: Whether a library such as Equinox wraps the function, and so has renamed its arguments.
        forward: The definition of a `custom_vjp`'s fwd rule, if it is known.
    """

    function: str
    rule: Frame
    definitions: Sequence[Frame]
    is_installed: bool
    is_wrapped: bool
    forward: Frame | None


def source_of(site: Site) -> RuleSource:
    body, name = bodies(site.eqn)[0].jaxpr, custom_name(site.eqn)
    rule, function = frames.definition(*rule_definition(site.eqn)), frames.definition(*definition_of(body))
    is_wrapped = is_plumbing(function.file)
    if is_wrapped:  # the function is the outermost one on the stack of its own equations
        stacks = ([called for called in stack(inner) if _is_authored(called.file)] for inner in Site.each(body))
        if calls := next(filter(None, stacks), None):
            function, name = frames.definition(*calls[-1]), calls[-1].name
    forward = frames.definition(*forward_definition(site.eqn))
    definitions = [frame for frame in (rule, forward, function) if _is_authored(frame.file)]
    is_users_call = bool(site.frames) and authorship(site.frames[0].file) == USER
    is_installed = is_users_call and all(package_of(frame.file) for frame in definitions)
    rule = definitions[0] if definitions else rule
    return RuleSource(name, rule, definitions, is_installed, is_wrapped, forward if forward in definitions else None)


def _is_authored(file: str) -> bool:
    return bool(file) and not is_builtin(file) and not is_plumbing(file)
