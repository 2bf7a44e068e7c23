"""Leaving a program's side effects out of a replay, so that it doesn't print, log or report a second time."""

from typing import Any

from ..interpreter import Interpreter, Rule
from ..sites import HOOK_PRIMITIVES, Site

PASS_THROUGH = "gradguard_"  # primitives with this prefix only observe: their first operands are their results
TRIPWIRE = PASS_THROUGH + "tripwire"
USES_A_REF = "the step uses a mutable array, whose earlier contents are gone"


class NotReplayable(Exception):
    """The step can't be run again, for the reason given."""


def quiet_rule(site: Site) -> Rule | None:
    """The rule that leaves out a print, a logging callback or one of gradguard's own checks. None for other sites."""
    if site.name in HOOK_PRIMITIVES and not site.eqn.params["hooks"].observes:
        return None
    if site.name in ("debug_callback", "debug_print", "inspect_sharding") or site.name.startswith(PASS_THROUGH):
        return _identity
    if site.name == "io_callback":  # one that only logs can be left out
        return _refuse if site.eqn.outvars else _identity
    return None


def _identity(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
    return args[: len(site.eqn.outvars)]


def _refuse(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
    raise NotReplayable("the step calls io_callback, and a replay would repeat its side effects")
