"""Changing the operations that PyTorch's functions consist of, in the backward pass too. This lies below autograd."""

import contextlib
import enum
import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .._delivery.deadline import check_deadline
from ._calls import tensors_in

_HELD = 0.25  # the uniform number that `Program.with_draws_held` gives a JAX program
_HELD_NORMAL = statistics.NormalDist().inv_cdf(_HELD)
DROPOUTS = ("bernoulli", "native_dropout")
DRAWS = (*DROPOUTS, "rand", "uniform", "normal", "exponential", "multinomial", "poisson", "rrelu", "_standard_gamma")


class Draws(enum.Enum):
    """What a run does with its random numbers."""

    AS_THEY_ARE = enum.auto()
    HELD = enum.auto()  # all are the same number
    NO_DROPOUT = enum.auto()  # dropout passes everything on unchanged, and the others are held


def name_of(operation: Any) -> str:
    """Such as "add", for all of its overloads."""
    return operation.overloadpacket.__name__


def written_by(operation: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors that an operation changes in place."""
    parameters = operation._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args)) | kwargs
    written = [given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write]
    if "batch_norm" in name_of(operation):  # its schema doesn't admit it
        written += [given.get("running_mean"), given.get("running_var")]
    return tensors_in(written)


def storage_of(tensor: torch.Tensor) -> int:
    """A number that a tensor shares with its views."""
    return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else id(tensor)


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """A tensor's entries, with floats in at least 32 bits. It may share the tensor's memory."""
    tensor = tensor.detach() if tensor.layout is torch.strided else tensor.detach().to_dense()
    if tensor.dtype.is_floating_point and tensor.dtype.itemsize < 4:
        tensor = tensor.float()
    return tensor.resolve_conj().resolve_neg().cpu().numpy()


class OperationObserver(TorchDispatchMode):
    """Lets a function run each operation. It gets the operation, its arguments and its keywords."""

    def __init__(self, run: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        super().__init__()
        self._run = run

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._run(func, args, kwargs or {})


class WideOperations(TorchDispatchMode):
    """Computes everything in 64 bits, whatever dtype a cast or a new tensor asks for.

    Args:
        widen: Gives a tensor in 64 bits that is narrower still, as one from NumPy is.
    """

    def __init__(self, widen: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self._widen = widen

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view and name_of(func) != "lift_fresh":
            return func(*args, **kwargs)
        if name_of(func) == "hardsigmoid_backward":  # its kernel has a float32 1/6 for every dtype
            return torch.where(args[1].abs() < 3, args[0] / 6, 0)
        written = written_by(func, args, kwargs)

        def wide(value: Any) -> Any:
            if isinstance(value, torch.dtype):
                return wide_dtype(value)
            if isinstance(value, list | tuple):
                return list(map(wide, value))
            is_narrow = isinstance(value, torch.Tensor) and value.dtype != wide_dtype(value.dtype)
            return self._widen(value) if is_narrow and not any(value is each for each in written) else value

        return func(*map(wide, args), **{name: wide(value) for name, value in kwargs.items()})


class GuardedOperations(TorchDispatchMode):
    """Stops a run at the deadline, holds its random numbers if asked to, and undoes its writes to outside tensors.

    Args:
        own: The tensors that the run may change. So it may change those that it makes.

    Attributes:
        outside: The other tensors that it has used, by their `id`.
    """

    def __init__(self, own: list[torch.Tensor], draws: Draws) -> None:
        super().__init__()
        self._storages, self._draws = set(map(storage_of, own)), draws
        self._undo: dict[int, Callable[[], object]] = {}
        self.outside: dict[int, torch.Tensor] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        check_deadline()
        kwargs, name = kwargs or {}, name_of(func)
        if name != "lift_fresh":  # that takes over a tensor which was just made from Python's numbers
            self._note_outside(func, args, kwargs)
        result = func(*args, **kwargs)
        if name == "lift_fresh" or not any(each.alias_info for each in func._schema.returns):
            self._storages.update(map(storage_of, tensors_in(result)))
        if self._draws is not Draws.AS_THEY_ARE and name.startswith(DRAWS) and not name.endswith("backward"):
            return self._held(name.rstrip("_").removesuffix("_like"), result, args, kwargs)
        return result

    def _note_outside(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        outside = [tensor for tensor in tensors_in(args, kwargs) if storage_of(tensor) not in self._storages]
        self.outside |= {id(tensor): tensor for tensor in outside}
        for tensor in written_by(func, args, kwargs) if outside else ():
            if id(tensor) in self.outside and id(tensor) not in self._undo:
                self._undo[id(tensor)] = functools.partial(torch.Tensor.copy_, tensor.detach(), tensor.clone())
        if (generator := kwargs.get("generator")) is not None:
            self._undo.setdefault(id(generator), functools.partial(generator.set_state, generator.get_state()))

    def _held(self, name: str, result: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_off = self._draws is Draws.NO_DROPOUT
        if name == "bernoulli":  # dropout then divides by the chance to keep an entry
            chance = args[1] if len(args) > 1 else kwargs.get("p", 0.5 if result is args[0] else args[0])
            return result.copy_(torch.as_tensor(chance if is_off else chance > _HELD))
        if name == "native_dropout":
            return args[0] / (1 if is_off else 1 - args[1]), torch.ones_like(result[1])
        if name in ("rand", "randn"):
            return result.fill_(_HELD if name == "rand" else _HELD_NORMAL)
        if name in ("uniform", "normal") and result is args[0]:
            first, second = (*args[1:], *(0.0, 1.0)[len(args) - 1 :])
            return result.fill_(
                first + (second - first) * _HELD if name == "uniform" else first + second * _HELD_NORMAL
            )
        return result

    @contextlib.contextmanager
    def undoing(self) -> Iterator[None]:
        try:
            with self:
                yield
        finally:
            for undo in reversed(self._undo.values()):
                undo()
