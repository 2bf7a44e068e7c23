"""A step's gradient as it would be in a narrower format, and the fewest lines that must stay wide."""

import dataclasses
import itertools
from typing import NamedTuple

import numpy as np

from ..._calls.subject import Subject
from ..._replay.replay import Replay
from ..._replay.switched import SwitchedRounding
from ..._report import Outcome, Table, number
from ..._report.enums import OutcomeStatus
from ..._report.evidence.precision import Inaccurate, Unlocated, WorstLeaf
from ..._report.messages.precision import NOTHING_TO_SIMULATE, simulation_note
from ..._verify.rounding import coarsest_rounding
from ..stages import Stages
from .arithmetic import Format, Simulated
from .blame import culprits_of
from .errors import GradientErrors
from .mechanism import how_digits_are_lost
from .search import GuiltyLines, Ranking, by_line, fewest_lines
from .tables import frame_of, line_chart, of_leaves

MAX_KEPT = 16  # lines; if it takes more, the model as a whole needs the wider format


class Simulation(NamedTuple):
    """The format to simulate, and whether only the operands of matrix products are rounded to it."""

    narrow: Format
    products_only: bool

    @property
    def name(self) -> str:
        return f"{self.narrow.name} products" if self.products_only else self.narrow.name


def simulate(replay: Replay, simulation: Simulation, stages: Stages) -> None:
    """Add the errors in a narrow format to the report. The step's own gradient must be finite: it is the reference."""
    subject, report, rounding = replay.subject, stages.report, simulation.narrow.rounding
    program = SwitchedRounding(replay, Simulated(*simulation))
    errors = GradientErrors(program, max(rounding, coarsest_rounding(replay.graph)))
    found = errors.with_only(program.sites)
    if not errors.are_healthy(found):
        errors.allow_for_conditioning(cast_of_weights=rounding)

    ranking, cure, evidence = Ranking(by_line(program.sites), errors.worst_with_only), None, None
    if not errors.are_healthy(found):
        is_spoiled = found > errors.allowed
        worst = int(np.argmax(np.where(is_spoiled, found, 0)))
        evidence = Inaccurate(
            leaves=list(itertools.compress(subject.leaves, is_spoiled)),
            worst=WorstLeaf(subject.leaves[worst], float(found[worst])),
            culprits=Unlocated.UNFINISHED,
            simulated=simulation.name,
        )
        update = stages.add(evidence)
        cure = fewest_lines(errors, ranking, MAX_KEPT)
        culprits = Unlocated.SPREAD
        if cure:
            culprits = culprits_of(errors, ranking, cure, how_digits_are_lost(program, cure.lines[0], ranking.measure))
        update(evidence := dataclasses.replace(evidence, culprits=culprits))

    status = OutcomeStatus.FAILED if evidence else OutcomeStatus.PASSED
    error = errors.worst(found)
    note = simulation_note(error, evidence, error > errors.tolerance) if program.sites else NOTHING_TO_SIMULATE
    report.checks.append(Outcome(simulation.name, status, note))
    report.tables += [_leaf_table(subject, errors, found, cure), _line_table(ranking, cure)]
    report.charts.append(line_chart(f"Error of the gradient in {simulation.name}, by line", ranking))


def _leaf_table(subject: Subject, errors: GradientErrors, found: np.ndarray, cure: GuiltyLines | None) -> Table:
    columns = {"error": found, "allowed": errors.allowed} | ({"error with the lines kept": cure.errors} if cure else {})
    rows = []
    for name, *figures in zip(subject.leaves, *(of_leaves(errors, column) for column in columns.values())):
        rows.append([name, *(None if figure is None else number(figure) for figure in figures)])
    return Table("Error by leaf", ["leaf", *columns], rows)


def _line_table(ranking: Ranking, cure: GuiltyLines | None) -> Table:
    kept, rows = cure.lines if cure else [], []
    for line in ranking.in_order():
        frame = frame_of(line)
        keep = "float32" if any(line is other for other in kept) else None
        rows.append([frame and frame.place, number(line.error), keep, frame and frame.source.strip()])
    if ranking.rest:
        rows.append(["all other lines", number(ranking.rest), None, None])
    return Table("Error by line", ["line", "error", "keep in", "source"], rows)
