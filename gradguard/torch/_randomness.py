"""Dropout and other random numbers. The two frameworks never draw the same, so a comparison has to do without."""

import dataclasses

from .._compare.program import DRAW
from .._compare.summary import gap
from .._diagnose.places import place_of
from .._jaxpr.sites import all_sites
from .._report.evidence.compare import Counterpart
from .._report.evidence.port import DrawsRandomly
from ._jax_lines import place_of_counterpart
from ._model import RunMode
from ._operations import Draws
from ._side import PortAgreement


def without_randomness(agreement: PortAgreement) -> tuple[PortAgreement, DrawsRandomly | None]:
    """If either side's results depend on random numbers: the comparison with those held, and which side it is."""
    port, adjustments = agreement.port, agreement.adjustments
    program, model = port.candidate.program, port.model
    draw = next((site for site in all_sites(program.replay.jaxpr) if site.name == DRAW), None)
    held = program.with_draws_held() if draw else None
    in_jax = bool(draw) and (not held or any(map(gap, held.exact, program.exact)))
    in_torch = False
    if model.first_draw:
        runs = (model.run(port.inputs(adjustments), RunMode(draws=each), with_gradients=False) for each in Draws)
        in_torch = len({tuple(x.tobytes() for x in run.outputs.values()) for run in runs}) > 1
    if not in_jax and not in_torch:
        return agreement, None

    mode = RunMode(draws=Draws.HELD if in_jax else Draws.NO_DROPOUT, trains_dropout=not in_torch)
    agreement = (port.with_program(held) if held else port).compare(dataclasses.replace(adjustments, mode=mode))
    counterpart = model.first_draw if model.first_draw and in_torch else Counterpart()
    place = place_of(draw) if draw and in_jax else place_of_counterpart(agreement, counterpart)
    return agreement, DrawsRandomly(
        place=place,
        counterpart=counterpart,
        in_jax=in_jax,
        in_torch=in_torch,
        is_training=any(module.training for module in model.module.modules()),
    )
