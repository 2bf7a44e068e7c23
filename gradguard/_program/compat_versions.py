"""The part of `compat` that says when JAX is newer than any that gradguard has been tested with."""

import logging
import re
import warnings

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
