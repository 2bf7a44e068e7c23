"""Dropout and other random numbers. The two frameworks never draw the same, so a comparison has to do without."""

import math

from .._compare.program import DRAW
from .._compare.summary import gap
from .._diagnose.places import place_of
from .._jaxpr.sites import Site, all_sites
from .._report.evidence.compare import Counterpart
from .._report.evidence.port import DrawsRandomly
from ._jax_lines import place_of_counterpart
from ._model import RunMode
from ._operations import Draws
from ._side import Adjustments, Port, PortAgreement

_SEEDS = 6  # a draw among few outcomes, such as whether to skip a layer, may give the same twice


def without_randomness(agreement: PortAgreement) -> tuple[PortAgreement, DrawsRandomly | None]:
    """If either side's results depend on random numbers: the comparison with those held, and which side it is."""
    port = agreement.port
    program, model = port.candidate.program, port.model
    draws = [site for site in all_sites(program.subject.traced.jaxpr) if site.name == DRAW]
    held = program.with_draws_held() if draws else None
    in_jax = bool(draws) and (not held or any(map(gap, held.exact, program.exact)))
    in_torch = bool(model.first_draw) and _depends_on_seed(port, Draws.AS_THEY_ARE)
    if not in_jax and not in_torch:
        return agreement, None

    mode = RunMode(draws=Draws.HELD if in_jax else Draws.NO_DROPOUT, trains_dropout=not in_torch)
    agreement = (port.with_program(held) if held else port).compare(Adjustments(mode=mode))
    counterpart = model.first_draw if model.first_draw and in_torch else Counterpart()
    return agreement, DrawsRandomly(
        place=place_of(draws[0]) if in_jax else place_of_counterpart(agreement, counterpart),
        counterpart=counterpart,
        in_jax=in_jax,
        in_torch=in_torch,
        is_training=any(module.training for module in model.module.modules()),
        counts=(sum(map(_count_of, draws)), model.drawn),
        # If only JAX draws, PyTorch may have no dropout to switch on.
        is_held=in_torch and (not in_jax or bool(held)) and not _depends_on_seed(port, mode.draws),
    )


def _depends_on_seed(port: Port, draws: Draws) -> bool:
    """Whether PyTorch's outputs do. With its draws held, they still may: on random integers, for one."""
    modes = [RunMode(draws=draws, seed=seed) for seed in range(_SEEDS)]
    runs = (port.model.run(port.inputs(Adjustments()), mode, with_gradients=False) for mode in modes)
    first = next(runs).outputs
    return any(output.tobytes() != first[name].tobytes() for run in runs for name, output in run.outputs.items())


def _count_of(draw: Site) -> int:
    lengths = [outer.eqn.params["length"] for outer in draw.lineage if outer.name == "scan"]
    return math.prod([*lengths, *getattr(draw.eqn.outvars[0].aval, "shape", ())])
