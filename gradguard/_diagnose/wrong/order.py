"""Which derivative of an operation a gradient needs. If the loss holds a force or a Laplacian, it is not the first."""

import dataclasses
from typing import TypeVar

from ..._jaxpr.sites import SEALED, Site
from ..._report.evidence.wrong import WrongOperation

Culprit = TypeVar("Culprit", bound=WrongOperation)


def with_order(culprit: Culprit, site: Site) -> Culprit:
    """The culprit, with the number of derivatives that the loss takes around its site."""
    # Those inside a custom call are a solver's own, such as the Jacobian of Newton's method.
    site = next((outer for outer in reversed(site.lineage) if outer.name in SEALED), site)
    return dataclasses.replace(culprit, inner_derivatives=site.derivative_order)
