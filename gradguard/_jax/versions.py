"""Which version of JAX this is, and a warning if gradguard has not been tested with it."""

import logging
import re
import warnings
from typing import Any

import jax
import jax.core
from jax.extend import core

from .._report import GradientWarning

# The last number counts too: JAX changes its internals in such releases, and Flax, for one, broke on 0.12.2.
NEWEST_TESTED = "0.12.2"


def release(version: str) -> tuple[int, ...]:
    """The three numbers of a version. A nightly build, such as 0.13.0.dev20270101, counts as what it will become."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:3])


def warn_if_untested(version: str) -> None:
    """Warn of a version of JAX that is too new. Where warnings are errors it is logged, since it may well work."""
    if release(version) <= release(NEWEST_TESTED):
        return
    message = (
        f"gradguard has been tested with jax up to {NEWEST_TESTED}, and this is jax {version}. "
        f"If something fails, upgrade gradguard or install 'jax<={NEWEST_TESTED}'."
    )
    try:
        warnings.warn_explicit(GradientWarning(message), GradientWarning, "gradguard", 0)
    except GradientWarning:
        logging.getLogger("gradguard").warning("%s", message)


# Here, so that it comes once, at gradguard's first use, and before anything else in this package can fail.
warn_if_untested(jax.__version__)

# On older versions a maximum that is fused into a sum on a CPU turns NaN into its other operand.
MAX_KEEPS_NAN = jax.__version_info__ >= (0, 12, 1)
# On older versions the CPU compiler takes barriers out before it fuses operations and places copies.
KEEPS_BARRIERS = jax.__version_info__ >= (0, 11, 2)


def from_core(name: str) -> Any:
    """A name of `jax.extend.core`, which older JAX has in `jax.core`."""
    return getattr(core if hasattr(core, name) else jax.core, name)
