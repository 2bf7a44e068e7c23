"""How else a layer may be computed, by the conventions that JAX and its libraries have.

Each function here has the signature of PyTorch's, and yields the alternatives to one call. The likeliest come first.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from .._report.evidence.port import Convention, Difference
from ._calls import Alternative, TorchCall, alternatives_by

Pads = tuple[tuple[int, int], ...]  # before and after, along each spatial axis
Alternatives = Iterator[Alternative]
Tensor = torch.Tensor

LARGEST_EPSILON = 0.01


def layer_alternatives(epsilons: Sequence[float], call: TorchCall) -> list[Alternative]:
    """The alternatives to a call, given the small constants that the JAX program has."""
    if call.function in _WITH_EPSILON:
        return alternatives_by(_WITH_EPSILON[call.function], call, epsilons)
    if call.name in _BY_NAME:
        return alternatives_by(_BY_NAME[call.name], call, call.function)
    return []


def _one(convention: Convention, in_torch: Any, in_jax: Any, compute: Callable[..., Any], *args: Any) -> Alternative:
    return Alternative((Difference(convention, in_torch, in_jax),), functools.partial(compute, *args))


def _gelu(function: Any, x: Tensor, approximate: str = "none") -> Alternatives:
    forms = {
        "exact": lambda: F.gelu(x),
        "tanh": lambda: F.gelu(x, approximate="tanh"),
        "sigmoid": lambda: x * torch.sigmoid(1.702 * x),
    }
    own = "tanh" if approximate == "tanh" else "exact"
    return (_one(Convention.GELU, own, form, compute) for form, compute in forms.items() if form != own)


# Normalisations


def _normalisations(
    epsilons: Sequence[float],
    eps: float,
    statistics: Callable[[int], tuple[Tensor, Tensor]],
    finish: Callable[[Tensor], Tensor],
    has_variance: bool = True,
) -> Alternatives:
    """For `finish(centred / sqrt(variance + eps))`. `statistics` gives those two, from what is taken off the count."""
    for is_outside, correction, other in itertools.product(
        (False, True), range(1 + has_variance), [eps, *epsilons, 0.0]
    ):
        differences = [Difference(Convention.EPSILON, eps, other)] * (other != eps)
        differences += [Difference(Convention.VARIANCE, 0, 1)] * correction
        differences += [Difference(Convention.EPSILON_OUTSIDE, False, True)] * is_outside
        if differences and (other or not is_outside):
            compute = functools.partial(_normalised, statistics, finish, other, correction, is_outside)
            yield Alternative(tuple(differences), compute)


def _moments(x: Tensor, axes: Sequence[int], correction: int) -> tuple[Tensor, Tensor]:
    return x - x.mean(tuple(axes), keepdim=True), x.var(tuple(axes), correction=correction, keepdim=True)


def _affine(weight: Tensor | None, bias: Tensor | None, trailing: int, y: Tensor) -> Tensor:
    y = y if weight is None else y * weight[(..., *[None] * trailing)]
    return y if bias is None else y + bias[(..., *[None] * trailing)]


def _layer_norm(
    epsilons: Any, x: Tensor, normalized_shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Alternatives:
    statistics = functools.partial(_moments, x, range(-len(normalized_shape), 0))
    return _normalisations(epsilons, eps, statistics, functools.partial(_affine, weight, bias, 0))


def _rms_norm(
    epsilons: Any, x: Tensor, normalized_shape: Sequence[int], weight: Any = None, eps: float = 0.0
) -> Alternatives:
    statistics = lambda _: (x, x.square().mean(tuple(range(-len(normalized_shape), 0)), keepdim=True))
    return _normalisations(epsilons, eps, statistics, functools.partial(_affine, weight, None, 0), has_variance=False)


def _group_norm(
    epsilons: Any, x: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Alternatives:
    statistics = lambda correction: _moments(x.reshape(len(x), num_groups, -1), [2], correction)
    return _normalisations(epsilons, eps, statistics, lambda y: _affine(weight, bias, x.ndim - 2, y.reshape(x.shape)))


def _instance_norm(
    epsilons: Any, x: Tensor, weight: Any = None, bias: Any = None, eps: float = 1e-5, **options: Any
) -> Alternatives:
    return _group_norm(epsilons, x, x.shape[1], weight, bias, eps) if options.get("use_input_stats") else iter(())


def _batch_norm(
    epsilons: Any,
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Alternatives:
    finish = functools.partial(_affine, weight, bias, x.ndim - 2)
    modes = {True: functools.partial(_moments, x, [0, *range(2, x.ndim)])}
    if running_mean is not None and running_var is not None:
        # PyTorch's own call may come first, and update these.
        mean, variance = (each.clone()[(..., *[None] * (x.ndim - 2))] for each in (running_mean, running_var))
        modes[False] = lambda _: (x - mean, variance)  # pyright: ignore[reportArgumentType]
    yield from _normalisations(epsilons, eps, modes[training], finish, has_variance=training)
    if statistics := modes.get(not training):
        mode = Difference(Convention.BATCH_STATISTICS, training, not training)
        for other in [eps, *epsilons]:
            differences = (mode, *[Difference(Convention.EPSILON, eps, other)] * (other != eps))
            yield Alternative(differences, functools.partial(_normalised, statistics, finish, other))


def _normalised(
    statistics: Callable[[int], Any],
    finish: Callable[[Tensor], Tensor],
    eps: float,
    correction: int = 0,
    is_outside: bool = False,
) -> Tensor:
    centred, variance = statistics(correction)
    return finish(centred / (variance.sqrt() + eps if is_outside else (variance + eps).sqrt()))


def _added_epsilon(epsilons: Sequence[float], x: Tensor, eps: Any) -> Alternatives:
    """For a normalisation that is written out."""
    if isinstance(eps, float) and 0 < eps <= LARGEST_EPSILON:
        yield from (_one(Convention.EPSILON, eps, other, torch.add, x, other) for other in epsilons if other != eps)


def _variance(
    function: Any, x: Tensor, dim: Any = None, unbiased: bool = True, keepdim: bool = False, **kw: Any
) -> Alternatives:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    own = kw.get("correction", int(unbiased))
    compute = lambda: function(x, kw.get("axis", dim), correction=int(not own), keepdim=kw.get("keepdims", keepdim))
    yield _one(Convention.VARIANCE, own, int(not own), compute)


# Convolutions and pooling


def _each_axis(setting: Any, rank: int) -> tuple[int, ...]:
    return (setting,) * rank if isinstance(setting, int) else tuple(setting) * (rank // len(setting))


def _spans(window: Sequence[int], dilation: Any) -> list[int]:
    """How many entries a window reaches over, along each axis."""
    return [(n - 1) * gap + 1 for n, gap in zip(window, _each_axis(dilation, len(window)))]


def _other_paddings(x: Tensor, spans: Sequence[int], strides: Sequence[int]) -> dict[str, Pads]:
    """What JAX's names for a padding come to, for windows that span so many entries."""
    lengths = x.shape[-len(spans) :]
    totals = [
        max((math.ceil(n / stride) - 1) * stride + span - n, 0) for n, span, stride in zip(lengths, spans, strides)
    ]
    return {"SAME": tuple((total // 2, total - total // 2) for total in totals), "VALID": ((0, 0),) * len(spans)}


def _padded(x: Tensor, pads: Pads, value: float = 0.0) -> Tensor:
    return F.pad(x, [n for pair in reversed(pads) for n in pair], value=value)


def _flipped(weight: Tensor, flips: bool) -> Tensor:
    return weight.flip(list(range(2, weight.ndim))) if flips else weight


def _with_paddings(
    own: Pads, paddings: dict[str, Pads], option: Convention, is_set: bool, compute: Callable[[Pads, bool], Tensor]
) -> Alternatives:
    """Each padding, with and without a further `option` that `is_set` in PyTorch or not."""
    others = {name: pads for name, pads in paddings.items() if pads != own}
    for value, (name, pads) in itertools.product((is_set, not is_set), [(None, own), *others.items()]):
        differences = [Difference(Convention.PADDING, own, (name, pads))] * (pads != own)
        differences += [Difference(option, is_set, value)] * (value != is_set)
        if differences:
            yield Alternative(tuple(differences), functools.partial(compute, pads, value))


def _convolution(
    function: Any,
    x: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Alternatives:
    rank = weight.ndim - 2
    spans = _spans(weight.shape[2:], dilation)
    paddings = _other_paddings(x, spans, _each_axis(stride, rank))
    own = paddings[padding.upper()] if isinstance(padding, str) else tuple((n, n) for n in _each_axis(padding, rank))
    compute = lambda pads, flips: function(_padded(x, pads), _flipped(weight, flips), bias, stride, 0, dilation, groups)
    return _with_paddings(own, paddings, Convention.KERNEL_FLIP, False, compute)


def _transposed_convolution(
    function: Any,
    x: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Alternatives:
    """Its padding is given as JAX counts it: around the input, once that has been spread out by the stride."""
    rank = weight.ndim - 2
    spans = _spans(weight.shape[2:], dilation)
    settings = list(zip(spans, *(_each_axis(each, rank) for each in (stride, padding, output_padding))))
    own = tuple((span - 1 - pad, span - 1 - pad + extra) for span, _, pad, extra in settings)
    totals = [span + step - 2 for span, step, _, _ in settings]
    firsts = [span - 1 if step > span - 1 else math.ceil(n / 2) for n, (span, step, _, _) in zip(totals, settings)]
    paddings = {
        "SAME": tuple((first, total - first) for first, total in zip(firsts, totals)),
        "VALID": tuple((span - 1, max(span, step) - 1) for span, step, _, _ in settings),
    }

    def compute(pads: Pads, flips: bool) -> Tensor:
        full = function(x, _flipped(weight, flips), None, stride, 0, 0, groups, dilation)
        crops = tuple((before - span + 1, after - span + 1) for (before, after), span in zip(pads, spans))
        return _affine(None, bias, rank, _padded(full, crops))

    return _with_paddings(own, paddings, Convention.KERNEL_FLIP, False, compute)


def _max_pool(
    function: Any,
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    *_: Any,
    **__: Any,
) -> Alternatives:
    rank = int(function.__name__[-2])
    spans = _spans(_each_axis(kernel_size, rank), dilation)
    own = tuple((n, n) for n in _each_axis(padding, rank))
    compute = lambda pads: function(_padded(x, pads, -math.inf), kernel_size, stride, 0, dilation)
    for name, pads in _other_paddings(x, spans, _each_axis(stride or kernel_size, rank)).items():
        yield _one(Convention.PADDING, own, (name, pads), compute, pads)


def _average_pool(
    function: Any,
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: None = None,
) -> Alternatives:
    rank = int(function.__name__[-2])
    own = tuple((n, n) for n in _each_axis(padding, rank))
    paddings = _other_paddings(x, _each_axis(kernel_size, rank), _each_axis(stride or kernel_size, rank))

    def compute(pads: Pads, counts_padding: bool) -> Tensor:
        mean = lambda y: function(_padded(y, pads), kernel_size, stride)
        return mean(x) if counts_padding else mean(x) / mean(torch.ones_like(x))

    return _with_paddings(own, paddings, Convention.PADDING_COUNTS, count_include_pad, compute)


def _resize(function: Any, x: Tensor, *args: Any, mode: str = "nearest", **options: Any) -> Alternatives:
    resized = lambda **changes: functools.partial(function, x, *args, **{"mode": mode, **options, **changes})
    if mode == "nearest":
        yield _one(
            Convention.RESIZING,
            "the first pixel of each cell",
            "the centre of each cell",
            resized(mode="nearest-exact"),
        )
    elif options.get("align_corners"):
        yield _one(Convention.RESIZING, "aligned corners", "aligned pixel centres", resized(align_corners=False))
    if mode in ("bilinear", "bicubic") and not options.get("antialias") and not options.get("align_corners"):
        # With that option PyTorch also takes the cubic kernel that JAX has.
        difference = (
            (Convention.CUBIC_KERNEL, -0.75, -0.5) if mode == "bicubic" else (Convention.ANTIALIASING, False, True)
        )
        yield _one(*difference, resized(antialias=True))


# Recurrent layers


def _gates(gates: str, weights: Sequence[Tensor | None], run: Callable[[list[Any]], Any]) -> Alternatives:
    """`run` takes weights and biases, each of which has a block of rows for each of the gates."""

    def changed(change: Callable[[Tensor, list[Tensor]], Sequence[Tensor]]) -> Any:
        return run([x if x is None else torch.cat(list(change(x, list(x.chunk(len(gates)))))) for x in weights])

    if gates == "ifgo" and any(x is not None and x.ndim == 1 for x in weights):  # each of two biases gets a half
        raised = lambda x, blocks: [blocks[0], blocks[1] + (x.ndim == 1) / 2, *blocks[2:]]
        yield _one(Convention.FORGET_BIAS, 0, 1, changed, raised)
    if gates == "rzn":
        yield _one(Convention.UPDATE_GATE, "old", "new", changed, lambda x, blocks: [blocks[0], -blocks[1], blocks[2]])
    for order in map("".join, itertools.permutations(gates)):
        if order != gates:
            reordered = lambda x, blocks, order=order: [blocks[order.index(gate)] for gate in gates]
            yield _one(Convention.GATE_ORDER, gates, order, changed, reordered)


def _recurrent(function: Any, *args: Any) -> Alternatives:
    gates = "ifgo" if function.__name__.startswith("lstm") else "rzn"
    if function.__name__.endswith("cell"):
        return _gates(gates, args[2:], lambda weights: function(*args[:2], *weights))
    at = 2 if isinstance(args[3], bool) else 3  # a packed sequence is two arguments
    return _gates(gates, args[at], lambda weights: function(*args[:at], weights, *args[at + 1 :]))


_WITH_EPSILON: dict[Any, Callable[..., Alternatives]] = {
    F.layer_norm: _layer_norm,
    F.rms_norm: _rms_norm,
    F.group_norm: _group_norm,
    F.instance_norm: _instance_norm,
    F.batch_norm: _batch_norm,
    **dict.fromkeys([torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__], _added_epsilon),
}
_BY_NAME: dict[str, Callable[..., Alternatives]] = {
    "gelu": _gelu,
    "interpolate": _resize,
    **dict.fromkeys(["var", "std"], _variance),
    **dict.fromkeys(["lstm", "gru", "lstm_cell", "gru_cell"], _recurrent),
    **{f"conv{rank}d": _convolution for rank in (1, 2, 3)},
    **{f"conv_transpose{rank}d": _transposed_convolution for rank in (1, 2, 3)},
    **{f"max_pool{rank}d": _max_pool for rank in (1, 2, 3)},
    **{f"avg_pool{rank}d": _average_pool for rank in (1, 2, 3)},
}
