"""Training the user's PyTorch model with their own optimizer for a few steps, and leaving both as they were."""

import collections
import contextlib
import copy
import inspect
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from ..._compare.weights.options import as_real
from .._borrowing import keeping_attributes
from .._calls import with_choices
from .._model import TorchModel
from .._operations import OperationObserver, as_array, name_of, wide_dtype
from .._side import PortAgreement

_CLIP_EPSILON = 1e-6  # what `clip_grad_norm_` adds to the norm


class TorchStep(NamedTuple):
    """One step. Each list has an entry for each of the model's tensors, and the arrays are flat and real.

    Attributes:
        gradients: None for a tensor that got none. `clipped` has them as `before_step` left them.
        groups: The settings of the tensor's parameter group, or None if the optimizer skips the tensor.
    """

    weights: list[np.ndarray]
    gradients: list[np.ndarray | None]
    clipped: list[np.ndarray | None]
    updates: list[np.ndarray]
    groups: list[dict[str, Any] | None]


@dataclass(frozen=True)
class TorchTraining:
    """The user's training loop."""

    optimizer: torch.optim.Optimizer
    scheduler: Any
    before_step: Callable[[], object] | None
    steps: int

    @property
    def _parameters(self) -> list[torch.Tensor]:
        return [tensor for group in self.optimizer.param_groups for tensor in group["params"]]

    def check(self, model: TorchModel) -> None:
        """Raise if the loop wouldn't start where a fresh Optax optimizer does, or wouldn't train this model."""
        closure = inspect.signature(type(self.optimizer).step).parameters.get("closure")
        if closure and closure.default is closure.empty:
            raise TypeError(
                f"{type(self.optimizer).__name__} needs a closure, to evaluate the loss by itself. Only optimizers "
                "that make one step from one gradient can be compared."
            )
        if isinstance(self.scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            raise TypeError("ReduceLROnPlateau needs a metric for each step. Compare the optimizers without it.")
        if getattr(self.scheduler, "optimizer", self.optimizer) is not self.optimizer:
            raise ValueError("The scheduler belongs to another PyTorch optimizer than the one that was given.")
        if not set(map(id, self._parameters)) & set(map(id, model.tensors)):
            raise ValueError(
                "The PyTorch optimizer holds none of the weights that the reference's loss uses. Make it from the "
                "parameters of the same module, and not of a copy."
            )
        # Adagrad fills its state when it is made, with a step of 0.
        if any(state and float(state.get("step", 1)) for state in self.optimizer.state.values()):
            raise ValueError("The PyTorch optimizer has taken steps already, and Optax starts afresh. Pass a new one.")
        if any(getattr(each, "last_epoch", 0) > 0 for each in _schedulers_in(self.scheduler)):
            raise ValueError("The scheduler has taken steps already, and Optax starts afresh. Pass a new one.")

    def run(self, agreement: PortAgreement, on_step: Callable[[TorchStep], bool], with_clip_epsilon: bool) -> bool:
        """Train in 64 bits, for as long as `on_step` returns True. Returns whether clipping has met its epsilon."""
        model, adjustments = agreement.port.model, agreement.adjustments
        has_met_epsilon = False

        def watch_for_epsilon(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            nonlocal has_met_epsilon
            if name_of(operation) == "add" and isinstance(args[1], float) and args[1] == _CLIP_EPSILON:
                has_met_epsilon |= not args[0].ndim
                if not args[0].ndim and not with_clip_epsilon:
                    return args[0].clone()
            return operation(*args, **kwargs)

        # The optimizer is put back inside the model's context, since that is what the caller waits for at the deadline.
        with model.borrowed(agreement.port.inputs(adjustments), adjustments.mode) as (batch, _), self._borrowed(model):
            for _ in range(self.steps):
                for tensor in model.tensors:
                    tensor.grad = None
                loss = model.forward(batch, with_choices(adjustments.choices))["the loss"]
                if loss.requires_grad:
                    loss.backward()
                weights, gradients = list(map(_flat_copy, model.tensors)), _gradients(model)
                if self.before_step:
                    with OperationObserver(watch_for_epsilon):
                        self.before_step()
                clipped, groups = _gradients(model) if self.before_step else gradients, self._groups(model)
                self.optimizer.step()
                if self.scheduler is not None:
                    self.scheduler.step()
                updates = [_flat_copy(tensor) - before for tensor, before in zip(model.tensors, weights)]
                if not on_step(TorchStep(weights, gradients, clipped, updates, groups)):
                    break
        return has_met_epsilon

    def _groups(self, model: TorchModel) -> list[dict[str, Any] | None]:
        by_tensor = {}
        for group in self.optimizer.param_groups:
            settings = {name: _as_plain(value) for name, value in group.items() if name != "params"}
            by_tensor |= dict.fromkeys(map(id, group["params"]), settings)
        return [None if tensor.grad is None else by_tensor.get(id(tensor)) for tensor in model.tensors]

    @contextlib.contextmanager
    def _borrowed(self, model: TorchModel) -> Iterator[None]:
        """A context in which the optimizer has a 64-bit copy of its state, and after which it is as before."""
        optimizer = self.optimizer
        groups = types.SimpleNamespace(**{str(i): group for i, group in enumerate(optimizer.param_groups)})
        with contextlib.ExitStack() as stack:
            stack.enter_context(keeping_attributes([optimizer, groups, *_schedulers_in(self.scheduler)]))
            # A parameter that the loss doesn't use may have an old gradient, which clipping and the step would see.
            for tensor in [*self._parameters, *model.module.parameters()]:
                stack.callback(setattr, tensor, "grad", tensor.grad)
                tensor.grad = None
            states = {tensor: _wide_copies(state) for tensor, state in optimizer.state.items()}
            optimizer.state = collections.defaultdict(dict, states)
            for group in optimizer.param_groups:
                group.update(_wide_copies({name: x for name, x in group.items() if isinstance(x, torch.Tensor)}))
            yield


def _schedulers_in(scheduler: Any) -> list[Any]:
    """A scheduler and those that it consists of, as `SequentialLR` does."""
    if scheduler is None:
        return []
    return [scheduler, *(each for part in getattr(scheduler, "_schedulers", ()) for each in _schedulers_in(part))]


def _wide_copies(values: dict[str, Any]) -> dict[str, Any]:
    return {
        name: x.detach().to(wide_dtype(x.dtype), copy=True) if isinstance(x, torch.Tensor) else copy.copy(x)
        for name, x in values.items()
    }


def _as_plain(value: Any) -> Any:
    """A setting with Python's numbers in place of tensors, which a scheduler changes in place."""
    if isinstance(value, tuple):
        return tuple(map(_as_plain, value))
    return value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value


def _flat_copy(tensor: torch.Tensor) -> np.ndarray:
    return as_real(as_array(tensor)).flatten()


def _gradients(model: TorchModel) -> list[np.ndarray | None]:
    return [None if tensor.grad is None else _flat_copy(tensor.grad) for tensor in model.tensors]
