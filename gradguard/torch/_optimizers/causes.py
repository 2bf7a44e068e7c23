"""Searching for the settings with which PyTorch's optimizer makes Optax's updates.

Several settings usually differ at once, so a beam search changes one after another, to the constants that the Optax
program has. Learning rates aren't searched for: an update is proportional to its rate, which can thus be solved for.
Coming closer proves nothing. Settings count as a cause only if they give the updates to about ten digits.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._delivery.deadline import check_deadline
from ..._report.evidence.optimizers import ClipSetting, Setting, SettingDiffers
from .optax_side import OptaxConstants
from .rules import Settings, replayed_updates, settings_of
from .steps import SAME, SUBTRACTION, PairedSteps, PieceHistory

_EXACT = 1e-10
_BEAM, _MAX_CHANGES = 8, 7
_MAX_FAILURES = 3  # after so many searches in vain, further leaves are only tried with what is known
_MAX_KNOWN = 4  # explanations of other pieces that a search starts from
_LEAST_TO_SOLVE = 4  # entries. For fewer, some rate might fit by chance
_FAR_BETTER = 0.01  # the share of the rates' gap that a shift or a constant rate may leave unexplained
_RANGES = {  # of the constants that are tried for a setting, without the upper end
    Setting.B1: (0, 1),
    Setting.B2: (0.4, 1),
    Setting.MOMENTUM: (0, 1),
    Setting.EPS: (0, 0.11),
    Setting.EPS_ROOT: (0, 0.01),
    Setting.INITIAL_ACCUMULATOR: (0, 10),
    Setting.WEIGHT_DECAY: (0, 10),
}
_FLAGS = (
    Setting.EPS_IN_ROOT,
    Setting.CENTERED,
    Setting.BIAS_CORRECTION,
    Setting.NESTEROV,
    Setting.RATE_IN_MOMENTUM,
    Setting.DECOUPLED,
    Setting.UNCONJUGATED,
    Setting.COMPLEX_MODULUS,
    Setting.ONE_BIAS,
    Setting.OFFSET,
)
# A number with another meaning under a flag. The two are also changed together, since one alone may not come closer.
_GOES_WITH = {Setting.EPS: Setting.EPS_IN_ROOT, Setting.WEIGHT_DECAY: Setting.DECOUPLED}


class _Trial(NamedTuple):
    """Changed settings with a rate for each step. At a `distance` of at most 1, they give Optax's updates."""

    distance: float
    changes: Settings
    rates: np.ndarray


def find_causes(steps: PairedSteps, rule: str, constants: OptaxConstants) -> tuple[list[SettingDiffers], list[str]]:
    """The causes, and the leaves that none explains. Both are empty if only constants rounded to float32 differ."""
    with np.errstate(all="ignore"):
        frozen = [(each.name, cause) for each in steps.differing if (cause := _frozen(each))]
        moving = [each for each in steps.histories if not _frozen(each)]
        searches = [_PieceSearch(each, rule, constants, steps.clipping) for each in moving]
        differing = [search for search in searches if search.history.differs]
        _search_all(sorted(differing, key=lambda search: -search.history.sample.size))

        unexplained = {search.history.name for search in differing if search.found is None}
        by_leaf = [(search.history.name, cause) for search in differing for cause in search.causes()]
        if len({each.name for each in moving}) > 1:
            # Rates that only one leaf has are likelier to come from its norm, as in LARS, than from a schedule.
            schedules = [cause for cause in _joined(by_leaf) if cause.setting is Setting.SCHEDULE]
            unexplained |= {cause.leaves[0] for cause in schedules if len(cause.leaves) == 1}
        if unexplained:  # an unknown cause may look like a known one on a few entries
            unexplained |= {search.history.name for search in differing if not search.can_solve}
        causes = []
        for cause in _joined([(leaf, cause) for leaf, cause in by_leaf if leaf not in unexplained]):
            holds_for = [(search.history, search.allows(cause)) for search in searches]
            is_general = not unexplained and all(holds for _, holds in holds_for)
            causes += _by_extent(cause._replace(is_general=is_general), holds_for)
    for cause in _joined(frozen):
        causes += _by_extent(cause, [(each, _is_same_cause(cause, _frozen(each))) for each in steps.histories])
    return causes, list(dict.fromkeys(each.name for each in moving if each.name in unexplained))


def _by_extent(cause: SettingDiffers, holds_for: Sequence[tuple[PieceHistory, bool]]) -> list[SettingDiffers]:
    """A cause for the leaves that have it throughout, and for those that have it in part, as stacked layers may."""
    with_exceptions = {history.name for history, holds in holds_for if not holds}
    whole = [leaf for leaf in cause.leaves if leaf not in with_exceptions]
    partial = [leaf for leaf in cause.leaves if leaf in with_exceptions]
    parts = dict.fromkeys(history.tensor_name for history, holds in holds_for if holds and history.name in partial)
    both = cause._replace(leaves=whole), cause._replace(leaves=partial, parts=list(parts))
    return [each for each in both if each.leaves]


def _search_all(searches: Sequence["_PieceSearch"]) -> None:
    """Most pieces have the same causes, so what explains one is tried on the others before they get a search."""
    known: list[_Trial] = []
    failures = 0
    for search in searches:
        if not search.try_known(known) and failures < _MAX_FAILURES:
            if trial := search.search(known[-_MAX_KNOWN:]):
                known.append(trial)
            failures += trial is None
    for search in searches:
        if search.found is None:
            search.try_known(known)


def _frozen(history: PieceHistory) -> SettingDiffers | None:
    """The cause, if one side skips the weight altogether."""
    moves_in_torch = any(step.in_torch.any() for step in history.steps)
    if not moves_in_torch and all(step.group is None for step in history.steps):
        return SettingDiffers(Setting.FROZEN, True, False, "")
    if moves_in_torch and not any(step.in_optax.any() for step in history.steps):
        return SettingDiffers(Setting.FROZEN, False, True, "")
    return None


def _joined(by_leaf: Sequence[tuple[str, SettingDiffers]]) -> list[SettingDiffers]:
    """Each cause once, with all its leaves."""
    joined: list[tuple[SettingDiffers, dict[str, None]]] = []
    for leaf, cause in by_leaf:
        leaves = next((names for other, names in joined if _is_same_cause(cause, other)), None)
        if leaves is None:
            joined.append((cause, leaves := {}))
        leaves[leaf] = None
    joined.sort(key=lambda each: each[0].setting.value)
    return [cause._replace(leaves=list(leaves)) for cause, leaves in joined]


def _is_same_cause(cause: SettingDiffers, other: SettingDiffers | None) -> bool:
    return other is not None and all(map(_is_same, cause[:3], other[:3]))


def _is_same(first: Any, second: Any, tolerance: float = 1e-6) -> bool:
    """Whether two values of a setting are the same, as far as float32 tells."""
    if isinstance(first, ClipSetting):
        return first.by == second.by and _is_same(first.limit, second.limit, tolerance)
    if isinstance(first, str | Setting) or isinstance(second, str):
        return first == second
    return bool(np.allclose(first, second, rtol=tolerance, atol=0))


class _PieceSearch:
    """The trials for one piece. If no formula gives PyTorch's own updates, only its learning rates are changed.

    Attributes:
        found: The trial that explains the piece, once there is one.
        can_solve: Whether it has enough entries to solve for the rates.
    """

    def __init__(self, history: PieceHistory, rule: str, constants: OptaxConstants, clipping: ClipSetting) -> None:
        self.history, self._constants, self._clipping = history, constants, clipping
        self.found: _Trial | None = None
        groups = [step.group or {} for step in history.steps]
        # Adagrad has a schedule of its own.
        self._rates = np.array([x.get("lr", np.nan) / (1 + i * x.get("lr_decay", 0)) for i, x in enumerate(groups)])
        self._in_torch = np.array([step.in_torch for step in history.steps])
        self._in_optax = np.array([step.in_optax for step in history.steps])
        self._unresolved = SUBTRACTION * np.array([np.linalg.norm(step.weights) for step in history.steps]) + 1e-300
        self.can_solve = np.count_nonzero(self._in_optax.any(axis=0)) >= _LEAST_TO_SOLVE
        self._rule, self._settings = "", [{} for _ in groups]
        if rule and all(groups) and len({step.weights.shape for step in history.steps}) == 1:
            settings = [settings_of(rule, group) | self._layout_flags() for group in groups]
            if self._distance(replayed_updates(rule, history, settings, self._rates), self._in_torch) <= 1:
                self._rule, self._settings = rule, settings

    def _layout_flags(self) -> dict[Setting, bool]:
        """The flags that only some weights have."""
        first = self.history.steps[0]
        flags = [Setting.UNCONJUGATED, Setting.COMPLEX_MODULUS] if self.history.is_complex else []
        if len(first.weights) > 1:
            flags.append(Setting.ONE_BIAS)
        elif not self.history.piece.is_plain_copy:
            flags.append(Setting.OFFSET)
        return dict.fromkeys(flags, False)

    def _distance(self, updates: np.ndarray, wanted: np.ndarray) -> float:
        allowed = _EXACT * np.linalg.norm(wanted, axis=1) + self._unresolved
        distance = float(np.mean(np.linalg.norm(updates - wanted, axis=1) / allowed))
        return distance if np.isfinite(distance) else np.inf

    def _updates(self, changes: Settings, rates: np.ndarray) -> np.ndarray:
        check_deadline()
        if not self._rule:
            return self._in_torch * np.where(self._rates == 0, 0, rates / self._rates)[:, None]
        return replayed_updates(self._rule, self.history, [{**each, **changes} for each in self._settings], rates)

    def _with_rates(self, changes: Settings, rates: np.ndarray) -> _Trial:
        return _Trial(self._distance(self._updates(changes, rates), self._in_optax), changes, rates)

    def _with_factor(self, changes: Settings) -> _Trial:
        """The trial with the best multiple of PyTorch's rates."""
        updates = self._updates(changes, self._rates)
        factor = np.vdot(updates, self._in_optax) / np.vdot(updates, updates)
        return _Trial(self._distance(factor * updates, self._in_optax), changes, factor * self._rates)

    def _with_best_rates(self, changes: Settings, known: Sequence[_Trial]) -> _Trial:
        if not self.can_solve:
            trials = [self._with_rates(changes, x) for x in [self._rates, *(each.rates for each in known)]]
            return min(trials, key=lambda trial: trial.distance)
        if changes.get(Setting.RATE_IN_MOMENTUM):  # a rate then acts on later steps too
            return self._with_factor(changes)
        directions = self._updates(changes, np.ones_like(self._rates))
        sizes = (directions**2).sum(axis=1)
        rates = np.where(sizes == 0, self._rates, (directions * self._in_optax).sum(axis=1) / sizes)
        return _Trial(self._distance(rates[:, None] * directions, self._in_optax), changes, rates)

    def _moves(self) -> Iterator[Settings]:
        if not self._rule:
            return
        own = self._settings[0]
        yield from ({flag: not own[flag]} for flag in _FLAGS if flag in own)
        for setting, (low, high) in _RANGES.items():
            for value in dict.fromkeys([0.0, *self._constants.scalars]) if setting in own else ():
                if low <= value < high:
                    yield {setting: value}
                    if (flag := _GOES_WITH.get(setting)) in own:
                        yield {setting: value, flag: not own[flag]}
        if Setting.AMSGRAD in own:
            yield from ({Setting.AMSGRAD: value} for value in (False, "after"))
        yield from ({setting: 0} for setting in (Setting.DAMPENING, Setting.MAXIMIZE) if own.get(setting))
        yield {Setting.CLIPPING: ClipSetting("nothing")}
        for by, limits in (("norm", self._constants.limits), ("value", self._constants.scalars)):
            yield from ({Setting.CLIPPING: ClipSetting(by, limit)} for limit in limits if limit > 0)

    def _starts(self, known: Sequence[_Trial]) -> list[Settings]:
        """The changes that have explained other pieces, and none. Two biases are a sum in the port for certain."""
        given = {Setting.ONE_BIAS: True} if self._applies(Setting.ONE_BIAS) else {}
        applicable = [{key: x for key, x in each.changes.items() if self._applies(key)} for each in known]
        return [*(changes | given for changes in applicable), given]

    def try_known(self, known: Sequence[_Trial]) -> _Trial | None:
        """Try the changes and the rates of other pieces."""
        trials = (self._with_rates(changes, each.rates) for changes, each in zip(self._starts(known), known))
        return next((self._accept(trial) for trial in trials if trial.distance <= 1), None)

    def search(self, known: Sequence[_Trial]) -> _Trial | None:
        moves, seen = list(self._moves()), set()
        candidates = self._starts(known)
        for _ in range(_MAX_CHANGES + 1):
            fresh = {key: each for each in candidates if (key := frozenset(each.items())) not in seen}
            seen.update(fresh)
            trials = [self._with_best_rates(changes, known) for changes in fresh.values()]
            if fitting := [trial for trial in trials if trial.distance <= 1]:
                return self._accept(self._with_plainest_rates(min(fitting, key=lambda x: len(x.changes)), moves, known))
            # Changes without an effect give the same distance, and would crowd out the others.
            beam = {f"{trial.distance:.6g}": trial for trial in sorted(trials, key=lambda x: -len(x.changes))}
            best = sorted(beam.values(), key=lambda trial: trial.distance)[:_BEAM]
            candidates = [{**trial.changes, **move} for trial in best for move in moves]
        return None

    def _with_plainest_rates(self, trial: _Trial, moves: Sequence[Settings], known: Sequence[_Trial]) -> _Trial:
        """Prefer one further change to other rates: for plain SGD, clipping looks just like a schedule."""
        options = [trial.changes, *({**trial.changes, **move} for move in moves)]
        # Optax multiplies by the negative of a constant rate.
        constant_rates = [np.full_like(self._rates, -x) for x in self._constants.scalars if -1 < x < 0]
        for rates in [*constant_rates, self._rates, *(each.rates for each in known)]:
            for changes in options:
                if (other := self._with_rates(changes, rates)).distance <= 1:
                    return other
        return next((other for other in map(self._with_factor, options) if other.distance <= 1), trial)

    def _accept(self, trial: _Trial) -> _Trial | None:
        """Keep a trial that fits, without the changes that it doesn't need."""
        if self._with_rates({}, self._rates).distance <= 1:
            return None  # the sample agrees as it is, and so says nothing about the entries that differ
        for setting in list(trial.changes):
            fewer = self._with_rates({key: x for key, x in trial.changes.items() if key is not setting}, trial.rates)
            trial = fewer if fewer.distance <= 1 else trial
        self.found = trial
        return trial

    def _in_torch_of(self, setting: Setting) -> Any:
        """PyTorch's value of a setting, or one for each step if a scheduler changes it."""
        values = [self._clipping if setting is Setting.CLIPPING else each[setting] for each in self._settings]
        return values[0] if len(set(values)) == 1 else values

    def causes(self) -> list[SettingDiffers]:
        if self.found is None:
            return []
        own = self._settings[0]
        causes = [self._rate_cause(self.found.rates)]
        for setting, value in self.found.changes.items():
            theirs = self._in_torch_of(setting)
            is_moot = setting is Setting.DECOUPLED and not own[Setting.WEIGHT_DECAY]  # there is no decay to decouple
            if not is_moot and (setting is Setting.CLIPPING or not _is_same(theirs, value, SAME / 2)):
                causes.append((setting, theirs, value))
        rule = "AdamW" if self._rule == "Adam" and own[Setting.DECOUPLED] else self._rule
        return [SettingDiffers(*each, rule) for each in causes if each]

    def allows(self, cause: SettingDiffers) -> bool:
        """Whether this piece may have a cause too, which just shows too little here."""
        has_moved = self._in_torch.any() or self._in_optax.any()
        if not has_moved or any(_is_same_cause(cause, own) for own in self.causes()):
            return True
        if not self._applies(cause.setting) or not _is_same(self._in_torch_of(cause.setting), cause.in_torch):
            return False
        trial = self.found or self._with_rates({}, self._rates)
        changed = self._with_rates({**trial.changes, cause.setting: cause.in_optax}, trial.rates)
        return changed.distance <= (1 if self.found else SAME / _EXACT)

    def _applies(self, setting: Setting) -> bool:
        return setting in self._settings[0] or (setting is Setting.CLIPPING and bool(self._rule))

    def _rate_cause(self, own: np.ndarray) -> tuple[Setting, Any, Any] | None:
        theirs = self._rates
        if _is_same(own, theirs, SAME / 2):
            return None

        def fits(steps: slice, rates: np.ndarray) -> bool:
            # The first rates of a long schedule are all about the same, so being close isn't enough.
            left, gap = (np.abs(own[steps] - each).max() for each in (rates, theirs[steps]))
            return _is_same(own[steps], rates) and left < _FAR_BETTER * gap

        if len(theirs) > 2 and np.ptp(theirs[1:]) and fits(np.s_[:-1], theirs[1:]):
            return Setting.SCHEDULE_AHEAD, theirs.tolist(), own.tolist()
        if len(theirs) > 2 and np.ptp(theirs[:-1]) and fits(np.s_[1:], theirs[:-1]):
            return Setting.SCHEDULE_BEHIND, theirs.tolist(), own.tolist()
        if not np.ptp(theirs) and fits(np.s_[:], own[0]):
            return Setting.RATE, float(theirs[0]), float(own[0])
        return Setting.SCHEDULE, theirs.tolist(), own.tolist()
