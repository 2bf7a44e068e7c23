"""From leaves that the verifier calls inaccurate to the lines that spoil them."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from ..._float64.jax_constants import written_factors
from ..._jaxpr.sites import PRODUCTS, Site
from ..._ops import Trait, is_inside
from ..._replay.replay import expression_of
from ..._replay.run import Run
from ..._replay.switched import SwitchedRounding
from ..._report.evidence.place import Place
from ..._report.evidence.precision import BackwardSolve, Culprits, GuiltyLine, Inaccurate, Unlocated, WorstLeaf
from ..._source.frames import written_as
from ..._verify.result import Accuracy
from ..._verify.rounding import coarsest_rounding
from ..places import place_of
from ..stages import Stage, Stages
from .arithmetic import OwnRounding
from .edit import proven_edit
from .errors import GradientErrors
from .mechanism import DigitLoss, how_digits_are_lost, source_of
from .search import GuiltyLines, Measure, Ranking, by_line, fewest_lines

MAX_LINES = 4  # if it takes more to cure the gradient, no line is to blame
NEAR_A_SOLVE = 16  # operations between a product and its factorisation, such as a transpose and a ridge
_FACTORISATIONS = frozenset({"cholesky", "eigh", "lu"})


def explain_inaccuracy(run: Run, accuracy: Accuracy, spoiled: Sequence[str], stages: Stages) -> None:
    """Add a finding for the `spoiled` leaves of a run, and fill it in as more becomes known."""
    subject = run.replay.subject
    shapes = [np.shape(subject.traced.values[i]) for i in subject.wrt]
    filled = [leaf for leaf, shape in enumerate(shapes) if 0 not in shape]  # `accuracy` has only these
    by_leaf = {leaf: Accuracy(*figures) for leaf, *figures in zip(filled, *map(np.asarray, accuracy))}
    guilty = [leaf for leaf in filled if subject.leaves[leaf] in spoiled]
    leaf = max(guilty, key=lambda leaf: by_leaf[leaf].error / by_leaf[leaf].allowed)
    worst = by_leaf[leaf]
    element = np.unravel_index(worst.index % np.prod(shapes[leaf], dtype=int), shapes[leaf])
    figures = float(worst.error), tuple(map(int, element)), worst.own, worst.exact
    evidence = Inaccurate(
        leaves=spoiled,
        worst=WorstLeaf(subject.leaves[leaf], *figures, is_of_entry=bool(worst.is_of_entry)),
        culprits=Unlocated.UNFINISHED,
        only_without_jit=not run.compiled,
    )
    update = stages.add(evidence)

    with stages.attempt(Stage.ROUNDING):
        errors = GradientErrors(SwitchedRounding(run.replay, OwnRounding()), coarsest_rounding(run.replay.graph))
        for i in guilty:
            if by_leaf[i].is_of_entry:
                errors.watch_entry(i, int(by_leaf[i].index), float(by_leaf[i].exact))
        # A leaf that is off for another reason, such as a kink, can't be cured here.
        errors.allowed[filled] = [
            np.inf if by_leaf[i].is_spoiled and i not in guilty else by_leaf[i].allowed for i in filled
        ]
        with_all = errors.with_only(errors.program.sites)
        if errors.are_healthy(with_all):
            return update(dataclasses.replace(evidence, culprits=Unlocated.COMPILER))
        if solve := _backward_solve(errors):
            return update(dataclasses.replace(evidence, culprits=solve))
        ranking = Ranking(by_line(errors.program.sites), worst_among(errors, with_all > errors.allowed))
        cure = fewest_lines(errors, ranking, MAX_LINES)
        if cure is None:
            return update(dataclasses.replace(evidence, culprits=Unlocated.SPREAD))
        found = how_digits_are_lost(errors.program, cure.lines[0], ranking.measure)
        update(evidence := dataclasses.replace(evidence, culprits=culprits_of(errors, ranking, cure, found)))
        with stages.attempt(Stage.PROVING):
            proof = proven_edit(run, errors, [line.sites for line in cure.lines], found)
            update(dataclasses.replace(evidence, proof=proof))


def worst_among(errors: GradientErrors, leaves: np.ndarray) -> Measure:
    """A function that gives the largest error that some operations make, in the leaves where `leaves` is true."""
    return lambda sites: float(np.max(errors.with_only(sites), where=leaves, initial=0))


def culprits_of(errors: GradientErrors, ranking: Ranking, cure: GuiltyLines, found: DigitLoss) -> Culprits:
    """The evidence for the guilty lines. `found` says how the first of them loses its digits."""
    culprit, graph = _where_digits_are_lost(found), errors.program.replay.graph
    forward = (node.site for node in graph.nodes if not node.site.transposed)
    constants = [(x, float(np.asarray(x, found.format.name))) for x in written_factors(found.rounds.eqn).values()]
    rounded = [slot for node in graph.nodes if node.site.path == found.rounds.path for slot in node.outs]
    later = itertools.islice(graph.search(rounded, forward=True), NEAR_A_SOLVE)
    return Culprits(
        place=_innermost_place(culprit),
        lines=[GuiltyLine(line.sites[0].frames[0], ranking.share_of(line)) for line in cure.lines],
        error_without=errors.worst(cure.errors),
        mechanism=found.mechanism,
        format=found.format.name,
        rounding=found.format.rounding,
        rounds=_innermost_place(found.rounds),
        constant=next(iter(constants), None),
        is_at_the_sum=culprit is found.cancels,
        factor=found.factor,
        in_derivative=not errors.program.replay.is_primal(culprit),
        is_in_a_rule=culprit.transposed and source_of(culprit) not in map(source_of, forward),
        is_in_jax=_is_inside_one_jax_function(found),
        feeds_a_solve=found.rounds.name in PRODUCTS and any(node.name in _FACTORISATIONS for node in later),
    )


def _innermost_place(site: Site) -> Place:
    """Inside a library, the operation is named as the library's line writes it, and not by the user's call."""
    place = place_of(site)
    if not place.library_frames:
        return place
    return dataclasses.replace(place, operation=written_as(place.library_frames[0]) or site.name)


def _is_inside_one_jax_function(found: DigitLoss) -> bool:
    """Whether a function like `jnp.sinc` loses the digits between steps of its own, which no edit can reach."""
    if found.cancels is None or found.cancels is found.rounds:
        return False
    return found.cancels.in_array_function and source_of(found.cancels) == source_of(found.rounds)


def _backward_solve(errors: GradientErrors) -> BackwardSolve | None:
    """An adjoint that magnifies the solver's own rounding, when the user's vector field is computed exactly."""
    sites = errors.program.sites
    loops = [node.site for node in errors.program.replay.graph.nodes if node.link and node.site.name == "while"]
    solves = {expression_of(loop): loop for loop in dict.fromkeys(loops) if is_inside(loop, Trait.SOLVES_BACKWARD)}
    for call, loop in solves.items():
        run = errors.program([site for site in sites if expression_of(site) == call])
        is_loss_accurate = np.isclose(run.loss, errors.exact.loss, rtol=errors.tolerance, atol=0)
        if is_loss_accurate and not errors.are_healthy(errors.of(run.gradients)):
            return BackwardSolve(place_of(loop, library_frames=()))
    return None


def _where_digits_are_lost(found: DigitLoss) -> Site:
    """One ordinary rounding is harmless until a subtraction leaves little else. That is then the line to rewrite."""
    cancels = found.cancels
    is_written_out = cancels is not None and bool(cancels.frames) and not cancels.transposed
    return cancels if cancels and is_written_out else found.rounds
