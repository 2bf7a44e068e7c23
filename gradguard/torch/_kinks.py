"""Other slopes for the entries that lie exactly on a kink. No slope is true there, and the frameworks choose others.

Each function here has the signature of PyTorch's, after the call itself. It yields nothing if no entry is on the kink.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .._report.evidence.port import Convention, Difference
from ._calls import Alternative, TorchCall, alternatives_by, tensors_in

Alternatives = Iterator[Alternative]
Tensor = torch.Tensor


def kink_alternatives(call: TorchCall) -> list[Alternative]:
    """The likeliest comes first."""
    function = _BY_NAME.get(call.name.strip("_").removeprefix("linalg_"))
    is_differentiated = any(tensor.requires_grad for tensor in tensors_in(call.args))
    return alternatives_by(function, call, call) if function and is_differentiated else []


def _slopes(call: TorchCall, kink: Convention, is_on_kink: Tensor, own: float, others: Sequence[float]) -> Alternatives:
    x = call.args[0]

    def compute(slope: float) -> Tensor:
        operand = x.clone()
        y = call.function(operand, *call.args[1:], **call.kwargs)
        changed = torch.where(is_on_kink, y.detach() + slope * (x - x.detach()), y)
        return x.copy_(changed) if y is operand else changed  # the call may work in place

    for slope in others if is_on_kink.any() and not x.is_complex() else ():
        yield Alternative((Difference(kink, own, slope),), functools.partial(compute, slope))


def _abs(call: TorchCall, x: Tensor) -> Alternatives:
    return _slopes(call, Convention.ABS_AT_ZERO, x == 0, 0.0, [1.0])


def _l1_loss(call: TorchCall, x: Tensor, target: Tensor, reduction: str = "mean", **_: None) -> Alternatives:
    def compute() -> Tensor:
        errors = torch.where(x >= target, x - target, target - x)
        return errors if reduction == "none" else getattr(errors, reduction)()

    if (x == target).any():
        yield Alternative((Difference(Convention.ABS_AT_ZERO, 0.0, 1.0),), compute)


def _relu(call: TorchCall, x: Tensor, inplace: bool = False) -> Alternatives:
    return _slopes(call, Convention.RELU_AT_ZERO, x == 0, 0.0, [0.5, 1.0])


def _leaky_relu(call: TorchCall, x: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Alternatives:
    return _slopes(call, Convention.RELU_AT_ZERO, x == 0, negative_slope, [1.0, (1 + negative_slope) / 2])


def _at_bounds(x: Tensor, *bounds: Any) -> Tensor:
    return functools.reduce(torch.logical_or, (x == bound for bound in bounds if bound is not None))


def _clamp(call: TorchCall, x: Tensor, min: Any = None, max: Any = None) -> Alternatives:
    return _slopes(call, Convention.CLAMP_AT_BOUND, _at_bounds(x, min, max), 1.0, [0.5, 0.0])


def _hardtanh(
    call: TorchCall, x: Tensor, min_val: float = -1, max_val: float = 1, inplace: bool = False
) -> Alternatives:
    return _slopes(call, Convention.CLAMP_AT_BOUND, _at_bounds(x, min_val, max_val), 0.0, [0.5, 1.0])


def _relu6(call: TorchCall, x: Tensor, inplace: bool = False) -> Alternatives:
    return _hardtanh(call, x, 0, 6)


def _plain_norm(x: Tensor, p: Any, dim: Any, keepdim: bool, finish: Callable[[Tensor], Tensor]) -> Alternatives:
    """The root of a sum of squares, whose slope at zero is NaN in PyTorch too."""
    norm = lambda: (x * x.conj()).real.sum(dim, keepdim=keepdim).sqrt()
    if p in (None, 2, "fro") and not norm().all():
        yield Alternative((Difference(Convention.NORM_AT_ZERO, 0.0, math.nan),), lambda: finish(norm()))


def _norm(
    call: TorchCall, x: Tensor, p: Any = None, dim: Any = None, keepdim: bool = False, **options: Any
) -> Alternatives:
    return _plain_norm(x, options.get("ord", p), dim, keepdim, lambda norm: norm)


def _normalize(
    call: TorchCall, x: Tensor, p: float = 2, dim: int = 1, eps: float = 1e-12, out: None = None
) -> Alternatives:
    return _plain_norm(x, p, dim, True, lambda norm: x / norm.clamp_min(eps))


def _extreme(call: TorchCall, x: Tensor, dim: Any, keepdim: bool = False) -> Alternatives:
    if isinstance(dim, int):
        reduce = getattr(x, f"a{call.name}")  # `amax` shares the gradient among equal entries, as JAX does
        if ((x == reduce(dim, keepdim=True)).sum(dim) > 1).any():
            compute = lambda: type(result := call.run())((reduce(dim, keepdim=keepdim), result.indices))
            yield Alternative((Difference(Convention.TIED_MAXIMUM, "one", "all"),), compute)


def _embedding(
    call: TorchCall, ids: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any
) -> Alternatives:
    """This is no kink, but it also changes only the gradient."""
    if padding_idx is not None and (ids == padding_idx).any():
        difference = Difference(Convention.PADDING_INDEX, padding_idx, None)
        yield Alternative((difference,), lambda: call.function(ids, weight, **options))


_BY_NAME: dict[str, Callable[..., Alternatives]] = {
    "abs": _abs,
    "embedding": _embedding,
    "l1_loss": _l1_loss,
    "relu": _relu,
    "leaky_relu": _leaky_relu,
    "hardtanh": _hardtanh,
    "relu6": _relu6,
    "normalize": _normalize,
    **dict.fromkeys(["clamp", "clip", "clamp_min", "clamp_max"], _clamp),
    **dict.fromkeys(["norm", "vector_norm"], _norm),
    **dict.fromkeys(["max", "min"], _extreme),
}
