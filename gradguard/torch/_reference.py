"""`gradguard.torch.reference`."""

from collections.abc import Callable
from typing import Any

import jax
import torch

from .._compare.program import Program
from .._compare.side import ForeignReference
from .._delivery.budget import Budget
from .._diagnose.entry_points import report_within
from .._report import Report
from ._comparison import compare_port
from ._model import TorchModel


class TorchReference(ForeignReference):
    """A PyTorch loss and its module, as `reference` returns them.

    ```python
    from gradguard.torch import TorchReference, reference

    assert isinstance(reference(lambda x: x.sum()), TorchReference)
    ```
    """

    def __init__(self, loss: Callable[..., Any], module: torch.nn.Module | None) -> None:
        self._loss, self._module = loss, module

    def _check_arguments(self, arguments: Any) -> None:
        if any(isinstance(leaf, torch.Tensor | torch.nn.Module) for leaf in jax.tree.leaves(arguments)):
            raise TypeError(
                "The arguments are those of the JAX function, so they can't hold PyTorch's tensors or modules. Convert "
                "a tensor with .detach().numpy(). PyTorch's loss gets the batch as tensors again."
            )

    def _model_for(self, candidate: Program) -> TorchModel:
        return TorchModel(self._loss, self._module, candidate.subject)

    def _compare_with(self, candidate: Program) -> Report:
        with self._model_for(candidate) as model:
            budget = Budget(candidate.subject.traced.values)
            return report_within(budget, lambda stages: compare_port(model, candidate, stages))


def reference(loss: Callable[..., Any], module: torch.nn.Module | None = None) -> TorchReference:
    """Make a PyTorch model the reference of `gg.compare`, for its port to JAX.

    PyTorch runs the model and its backward pass, in 64 bits and on copies: the weights, buffers, gradients and random
    state are left as they are. Weights are paired with the port's by their values, so carry them over first.

    ```python
    import torch
    from gradguard.torch import reference

    layer = torch.nn.Linear(3, 8)
    params = {"kernel": layer.weight.detach().numpy().T, "bias": layer.bias.detach().numpy()}

    def loss(params, x):
        return jnp.tanh(x @ params["kernel"] + params["bias"]).mean()

    report = gg.compare(reference(lambda x: layer(x).tanh().mean(), layer), loss)(params, jnp.ones((2, 3)) / 3)
    assert report.ok
    ```

    Args:
        loss: Calls the module. It gets the candidate's arguments after the first, with tensors for their arrays, in
            int64 for int32 and in the module's dtype for floats. With `has_aux` or `argnums=None`, it returns
            what the candidate does.
        module: The model, whose weights are the candidate's first argument. Put several into a `torch.nn.ModuleList`.
            Without one, `loss` gets all arguments.

    Returns:
        The first argument for `gg.compare` or `gg.testing.assert_equivalent`.

    Raises:
        TypeError: If `loss` is no function, or `module` is no `torch.nn.Module`.
    """
    if not callable(loss):
        raise TypeError(f"The loss must be a function, but got {loss!r:.200}.")
    if module is not None and not isinstance(module, torch.nn.Module):
        raise TypeError(
            f"The module must be a torch.nn.Module, but got a {type(module).__name__}. The call is reference(loss, "
            "module). Put several modules into a torch.nn.ModuleList, and loose weights into a torch.nn.ParameterList."
        )
    return TorchReference(loss, module)
