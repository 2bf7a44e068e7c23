"""The formulas of `torch.optim`, with the variants that Optax has, to try other settings on recorded gradients.

PyTorch's own classes lack several of those variants, such as an epsilon under the root. A formula from here is only
relied on after it has given the updates that the user's optimizer really made.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..._report.evidence.optimizers import ClipSetting, Setting
from .steps import PieceHistory, SampledStep

Settings = Mapping[Setting, Any]
_State = dict[str, Any]
_Rule = Callable[[np.ndarray, np.ndarray, _State, Settings, int], np.ndarray]


def _average(state: _State, name: str, value: np.ndarray, decay: float, initial: float = 0.0) -> np.ndarray:
    state[name] = decay * state.get(name, initial) + (1 - decay) * value
    return state[name]


def _root(square: np.ndarray, settings: Settings) -> np.ndarray:
    eps = settings[Setting.EPS]
    return np.sqrt(square + eps) if settings[Setting.EPS_IN_ROOT] else np.sqrt(square) + eps


def _sgd(gradient: np.ndarray, square: np.ndarray, state: _State, settings: Settings, count: int) -> np.ndarray:
    return gradient


def _adam(gradient: np.ndarray, square: np.ndarray, state: _State, settings: Settings, count: int) -> np.ndarray:
    b1, b2 = settings[Setting.B1], settings[Setting.B2]
    first, second = _average(state, "first", gradient, b1), _average(state, "second", square, b2)
    if settings[Setting.NESTEROV]:
        first = b1 * first / (1 - b1 ** (count + 1)) + (1 - b1) * gradient / (1 - b1**count)
    else:
        first = first / (1 - b1**count)
    if settings[Setting.AMSGRAD] == "before":
        second = state["largest"] = np.maximum(state.get("largest", 0), second)
    second = second / (1 - b2**count)
    if settings[Setting.AMSGRAD] == "after":
        second = state["largest"] = np.maximum(state.get("largest", 0), second)
    return first / (np.sqrt(second + settings[Setting.EPS_ROOT]) + settings[Setting.EPS])


def _adamax(gradient: np.ndarray, square: np.ndarray, state: _State, settings: Settings, count: int) -> np.ndarray:
    b1, size = settings[Setting.B1], np.sqrt(square) + settings[Setting.EPS]
    state["largest"] = np.maximum(settings[Setting.B2] * state.get("largest", 0), size)
    return _average(state, "first", gradient, b1) / (1 - b1**count) / state["largest"]


def _rmsprop(gradient: np.ndarray, square: np.ndarray, state: _State, settings: Settings, count: int) -> np.ndarray:
    decay = settings[Setting.B2]
    correction = 1 - decay**count if settings[Setting.BIAS_CORRECTION] else 1
    second = _average(state, "second", square, decay, settings[Setting.INITIAL_ACCUMULATOR]) / correction
    if settings[Setting.CENTERED]:
        second = second - (_average(state, "first", gradient, decay) / correction) ** 2
    return gradient / _root(second, settings)


def _adagrad(gradient: np.ndarray, square: np.ndarray, state: _State, settings: Settings, count: int) -> np.ndarray:
    state["sum"] = state.get("sum", settings[Setting.INITIAL_ACCUMULATOR]) + square
    return np.where(state["sum"] > 0, gradient / _root(state["sum"], settings), 0)


def _adadelta(gradient: np.ndarray, square: np.ndarray, state: _State, settings: Settings, count: int) -> np.ndarray:
    decay, eps = settings[Setting.B2], settings[Setting.EPS]
    direction = gradient * np.sqrt((state.get("moves", 0) + eps) / (_average(state, "second", square, decay) + eps))
    _average(state, "moves", direction**2, decay)
    return direction


# By the name of the class: its formula, and the settings that Optax has for it and PyTorch doesn't.
_MOMENTUM = (Setting.NESTEROV, Setting.RATE_IN_MOMENTUM)
_ADAM = _adam, (Setting.NESTEROV, Setting.EPS_ROOT)
_RULES: dict[str, tuple[_Rule, Sequence[Setting]]] = {
    "SGD": (_sgd, _MOMENTUM),
    "AdamW": _ADAM,
    "Adam": _ADAM,
    "Adamax": (_adamax, ()),
    "RMSprop": (_rmsprop, (*_MOMENTUM, Setting.EPS_IN_ROOT, Setting.BIAS_CORRECTION, Setting.INITIAL_ACCUMULATOR)),
    "Adagrad": (_adagrad, (Setting.EPS_IN_ROOT,)),
    "Adadelta": (_adadelta, ()),
}
_GROUP_KEYS = {
    "alpha": Setting.B2,
    "rho": Setting.B2,
    "eps": Setting.EPS,
    "initial_accumulator_value": Setting.INITIAL_ACCUMULATOR,
    "centered": Setting.CENTERED,
    "momentum": Setting.MOMENTUM,
    "dampening": Setting.DAMPENING,
    "nesterov": Setting.NESTEROV,
    "weight_decay": Setting.WEIGHT_DECAY,
    "maximize": Setting.MAXIMIZE,
}


def rule_of(optimizer: torch.optim.Optimizer) -> str:
    """The name of the formula that an optimizer should have by its class, or "" if there is none here."""
    return next((name for name in _RULES if isinstance(optimizer, getattr(torch.optim, name))), "")


def settings_of(rule: str, group: Mapping[str, Any]) -> dict[Setting, Any]:
    """The settings of a parameter group, without its learning rate."""
    settings: dict[Setting, Any] = dict.fromkeys(_RULES[rule][1], 0)
    settings |= {setting: group[key] for key, setting in _GROUP_KEYS.items() if key in group}
    settings[Setting.DECOUPLED] = rule == "AdamW" or group.get("decoupled_weight_decay", False)
    if "betas" in group:
        settings[Setting.B1], settings[Setting.B2] = group["betas"]
    if "amsgrad" in group:
        settings[Setting.AMSGRAD] = group["amsgrad"] and "before"
    return settings


def replayed_updates(rule: str, history: PieceHistory, settings: Sequence[Settings], rates: np.ndarray) -> np.ndarray:
    """The updates of a sample, with a row for each step. Each step has its own `settings` and rate."""
    state: _State = {}
    updates = []
    for count, (step, now, rate) in enumerate(zip(history.steps, settings, rates), 1):
        weights, gradients = step.weights, _gradients(step, now)
        if now.get(Setting.ONE_BIAS) or now.get(Setting.OFFSET):
            weights, gradients = step.leaf_weight[None], gradients[:1]
        decay = now[Setting.WEIGHT_DECAY] * weights
        if not now[Setting.DECOUPLED]:
            gradients, decay = gradients + decay, 0.0
        squares = gradients**2
        if now.get(Setting.COMPLEX_MODULUS):
            squares = np.repeat(squares[:, ::2] + squares[:, 1::2], 2, axis=1)
        direction = _RULES[rule][0](gradients, squares, state, now, count)
        if now.get(Setting.RATE_IN_MOMENTUM):
            update = _with_momentum(rate * direction, state, now)
        else:
            update = rate * _with_momentum(direction, state, now)
        updates.append(-(update + rate * decay).sum(axis=0))
    return np.array(updates)


def _gradients(step: SampledStep, settings: Settings) -> np.ndarray:
    clipping: ClipSetting | None = settings.get(Setting.CLIPPING)
    gradients = step.clipped if clipping is None else np.broadcast_to(step.gradient, step.clipped.shape)
    if clipping and clipping.by == "norm" and step.norm > clipping.limit:
        gradients = gradients * (clipping.limit / step.norm)
    if clipping and clipping.by == "value":
        gradients = gradients.clip(-clipping.limit, clipping.limit)
    if settings.get(Setting.UNCONJUGATED):
        gradients = gradients * np.resize([1, -1], np.size(gradients, 1))
    return -gradients if settings.get(Setting.MAXIMIZE) else gradients


def _with_momentum(direction: np.ndarray, state: _State, settings: Settings) -> np.ndarray:
    momentum = settings.get(Setting.MOMENTUM)
    if not momentum:
        return direction
    if "trace" in state:
        state["trace"] = momentum * state["trace"] + (1 - settings.get(Setting.DAMPENING, 0)) * direction
    else:
        state["trace"] = direction  # PyTorch doesn't dampen the first step
    return direction + momentum * state["trace"] if settings[Setting.NESTEROV] else state["trace"]
