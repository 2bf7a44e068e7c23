"""The check `matmul_precision`: float32 matrix products as they are, against the same at the highest precision."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import lax

from ..._jax.equations import bind, settings_of
from ..._jaxpr.devices import current_device, devices_of, product_rounding
from ..._jaxpr.interpreter import Choose, Interpreter
from ..._jaxpr.sites import PRODUCTS, Site, all_sites
from ..._report.evidence.itself import SelfCheck, WaysAgree, WaysDisagree
from ..._verify.rounding import tolerance
from .baseline import Baseline, Conclusions, NotCompared
from .search import guilty_lines

_HIGHEST = lax.Precision.HIGHEST


def default_against_highest(baseline: Baseline) -> Conclusions:
    baseline.require_repeatable()
    jitted = baseline.jitted
    products = [site for site in all_sites(jitted.jaxpr) if site.name in PRODUCTS]
    if not products:
        raise NotCompared("it has no matrix product")
    products = list(filter(_has_float32_operand, products))
    if not products:
        raise NotCompared("none of its matrix products has float32 operands")

    device = min(devices_of(baseline.results.arrays[0]) or [current_device()], key=lambda device: device.id)
    roundings = {site.path: product_rounding(site.eqn.params["precision"], device) for site in products}
    coarse = {path for path, rounding in roundings.items() if rounding > product_rounding(_HIGHEST, device)}
    if not coarse:
        raise NotCompared("this device already computes its products as at the highest precision")

    highest = jitted.changed(lambda site: _at_highest if site.path in coarse else None).run()
    verdict = baseline.judge(highest, baseline.results, least=tolerance(max(roundings.values()) / 2))
    if isinstance(verdict, WaysAgree):
        yield verdict
        return
    yield (found := WaysDisagree(SelfCheck.MATMUL_PRECISION, verdict, is_rounding=True))

    def removes(choose: Choose) -> bool:
        return baseline.agree_again(highest, jitted.changed(choose).run(), verdict)

    lines = guilty_lines(jitted.jaxpr, lambda site: site.path in coarse, _at_highest, removes)
    yield dataclasses.replace(found, lines=lines)


def _has_float32_operand(site: Site) -> bool:
    return any(getattr(var.aval, "dtype", None) in (jnp.float32, jnp.complex64) for var in site.eqn.invars)


def _at_highest(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
    with settings_of(site.eqn):
        return bind(site.eqn, args, precision=(_HIGHEST, _HIGHEST))
