"""The user's PyTorch loss, run on the candidate's batch and on given values of its weights."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from .._calls.subject import Subject
from .._compare.noise import moved, moved_by_rounding
from .._compare.summary import as_numbers
from .._delivery.deadline import OutOfTime
from .._jax.arrays import is_key
from .._jax.tracebacks import call_with_own_lines
from .._report.evidence.compare import Counterpart
from ._borrowing import default_dtype, keeping_attributes, keeping_random_state, with_data
from ._calls import Handler, TorchCall, intercepting_calls, tensors_in
from ._operations import (
    DRAWS,
    DROPOUTS,
    Draws,
    GuardedOperations,
    OperationObserver,
    WideOperations,
    as_array,
    name_of,
    wide_dtype,
)


class ModelInputs(NamedTuple):
    """Flat values for a model's `tensors`, and the arrays of the batch by their positions in the candidate's inputs."""

    weights: list[np.ndarray]
    batch: Mapping[int, np.ndarray]


class ModelResults(NamedTuple):
    """What one run gives.

    Attributes:
        outputs: Its arrays, and `plain` its Python numbers and strings, by the names that a JAX program's would have.
        gradients: A flat one for each of the model's `tensors`, which is zero if it gets none.
        batch_gradients: Those of the batch's differentiated arrays.
        weights: The `tensors` after the run, in which a normalisation may have updated its statistics.
    """

    outputs: dict[str, np.ndarray]
    plain: dict[str, Any]
    gradients: list[np.ndarray]
    batch_gradients: dict[int, np.ndarray]
    weights: list[np.ndarray]


class RunMode(NamedTuple):
    """How a model is run.

    Attributes:
        is_wide: In 64 bits, and not in its own dtypes.
        noise: The stream of noise for the constants that were rounded before the run got them, if any.
        table_error: The relative error of that noise, if it is more than their dtype's rounding.
        seed: For the random generators, in place of their present state.
        trains_dropout: With all modules in training mode but those that keep statistics.
    """

    is_wide: bool = True
    noise: int | None = None
    table_error: float = 0.0
    draws: Draws = Draws.AS_THEY_ARE
    seed: int | None = None
    trains_dropout: bool = False


class TorchModel(contextlib.AbstractContextManager["TorchModel"]):
    """A loss and its module, at the arguments of a traced JAX call. Making one runs it once, to see what it uses.

    A comparison runs in a thread of its own, which is abandoned at the deadline or at Ctrl-C. So leaving this context
    waits until the user's module has its own weights again.

    Attributes:
        tensors: The floating-point parameters and buffers that the loss uses, and the tensors that it closes over.
        passed: The positions among the candidate's inputs of the arrays that the loss gets.
        batch: Those of them that it uses.
        first_uses: Where each of the `tensors` is first used.
        first_draw: Where the loss first draws random numbers, preferably for dropout.
        drawn: How many random numbers it draws.
    """

    def __init__(self, loss: Callable[..., Any], module: torch.nn.Module | None, subject: Subject) -> None:
        self._loss, self._subject = loss, subject
        self.module = torch.nn.Module() if module is None else module
        self.first_batch_argument = int(module is not None)
        self._in_use, self._is_closed = threading.RLock(), False
        named = dict([*self.module.named_parameters(), *self.module.named_buffers()])
        if lazy := [name for name, tensor in named.items() if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta]:
            raise ValueError(f"The PyTorch module's {lazy[0]} has no values yet. Run or load the module first.")
        self.device = next((tensor.device for tensor in named.values()), torch.device("cpu"))

        self._float_dtypes = {weight.dtype for weight in self.module.parameters() if weight.is_floating_point()}

        traced, call = subject.traced, subject.traced.call
        assert call is not None
        owners = [call.owners[i] for i in call.positions]
        is_passed = [
            owner >= self.first_batch_argument and owner not in call.structure.with_objects for owner in owners
        ]
        self.passed = [i for i, passes in enumerate(is_passed, traced.closed) if passes]
        self.names = [name for name, tensor in named.items() if _is_dense_float(tensor)]
        self.tensors = [named[name] for name in self.names]
        self.batch: list[int] = []
        self.first_uses: list[Counterpart] = []
        self.first_draw: Counterpart | None = None
        self.drawn = 0
        self._survey()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._in_use:
            self._is_closed = True

    def _survey(self) -> None:
        """Run the loss as it is, in the caller's thread, so that its errors reach the caller."""
        values, survey = self._subject.traced.values, _Survey()
        inputs = self.inputs_from([as_array(tensor).flatten() for tensor in self.tensors], values)
        mode = RunMode(is_wide=False)
        with self.borrowed(inputs, mode) as (batch, guard), survey.operations:
            self.forward(batch, survey.on_call)
        attributes = {
            id(value): f"{path}.{name}".lstrip(".")
            for path, module in self.module.named_modules()
            for name, value in vars(module).items()
        }
        for key, tensor in guard.outside.items():
            if _is_dense_float(tensor) and tensor.grad_fn is None and key in survey.first_uses:
                self.names.append(attributes.get(key) or f"a closed-over tensor of shape {tuple(tensor.shape)}")
                self.tensors.append(tensor)
        is_used = [id(tensor) in survey.first_uses for tensor in self.tensors]
        self.names = [name for name, used in zip(self.names, is_used) if used]
        self.tensors = [tensor for tensor, used in zip(self.tensors, is_used) if used]
        self.first_uses = [survey.first_uses[id(tensor)] for tensor in self.tensors]
        self.batch = [i for i, tensor in batch.items() if id(tensor) in survey.first_uses]
        self.first_draw, self.drawn = survey.draws.get(True) or survey.draws.get(False), survey.drawn

    def inputs_from(self, weights: list[np.ndarray], values: Sequence[Any]) -> ModelInputs:
        """The inputs with the batch from `values`, which has an entry for each input of the candidate."""
        return ModelInputs(weights, {i: as_numbers(values[i]) for i in self.passed})

    @contextlib.contextmanager
    def borrowed(
        self, inputs: ModelInputs, mode: RunMode
    ) -> Iterator[tuple[dict[int, torch.Tensor], GuardedOperations]]:
        """A context in which the model has the inputs' weights, whose arrays it may change. It gives the batch."""
        dtype_of = wide_dtype if mode.is_wide else lambda dtype: dtype
        stand_ins = [
            torch.from_numpy(weight).to(tensor.device, dtype_of(tensor.dtype)).reshape(tensor.shape)
            for weight, tensor in zip(inputs.weights, self.tensors, strict=True)
        ]
        batch = {i: self._as_tensor(i, array, dtype_of) for i, array in inputs.batch.items()}
        guard = GuardedOperations([*stand_ins, *batch.values()], mode.draws)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._in_use)
            if self._is_closed:
                raise OutOfTime
            stack.enter_context(keeping_attributes(self.module.modules()))
            stack.enter_context(keeping_random_state(self.device, mode.seed))
            stack.enter_context(with_data(self.tensors, stand_ins))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))  # the others hide the attention's intermediate values
            for module in self.module.modules() if mode.trains_dropout else ():
                module.training |= not hasattr(module, "running_mean")
            if mode.is_wide:
                stack.enter_context(default_dtype(torch.float64))
                stack.enter_context(WideOperations(lambda tensor: _widened(tensor, mode)))
            stack.enter_context(guard.undoing())
            yield batch, guard

    def _as_tensor(
        self, position: int, array: np.ndarray, dtype_of: Callable[[torch.dtype], torch.dtype]
    ) -> torch.Tensor:
        value = self._subject.traced.values[position]
        own = array.dtype if is_key(value) else np.dtype(value.dtype)
        # JAX's integers have 32 bits by default and PyTorch's 64, and many of its functions take no others.
        dtype = torch.int64 if own in (np.int32, np.uint32) else getattr(torch, own.name)
        if dtype.is_floating_point and len(self._float_dtypes) == 1:
            (dtype,) = self._float_dtypes  # PyTorch's layers refuse any other than their own
        tensor = torch.tensor(array, dtype=dtype_of(dtype), device=self.device)
        return tensor.requires_grad_(position in self._subject.wrt)

    def forward(self, batch: Mapping[int, torch.Tensor], handler: Handler) -> dict[str, Any]:
        """Call the loss, inside `borrowed`. Gives the leaves of its result by name."""
        traced, call = self._subject.traced, self._subject.traced.call
        assert call is not None
        args, kwargs = call.arguments([batch.get(i, x) for i, x in enumerate(call.arrays, traced.closed)])
        args = args[self.first_batch_argument :]

        def handle(call: TorchCall) -> Any:
            is_narrow_norm = call.name == "rms_norm" and torch.float64 not in self._float_dtypes
            return handler(_with_own_epsilon(call) if is_narrow_norm else call)

        try:
            with intercepting_calls(handle, self.module):
                result = call_with_own_lines(lambda: self._loss(*args, **kwargs))
        except TypeError as error:
            which = "after the first" if self.first_batch_argument else "as it has no module"
            error.add_note(f"The PyTorch loss got the {len(args)} positional arguments of the candidate, {which}.")
            raise
        return self._named_leaves(result)

    def _named_leaves(self, result: Any) -> dict[str, Any]:
        plain = lambda value: dict(value) if isinstance(value, Mapping) else value
        result = jax.tree.map(plain, result)  # a model from `transformers` returns a mapping that JAX doesn't know
        leaves = {f"output{jax.tree_util.keystr(path)}": leaf for path, leaf in jax.tree.leaves_with_path(result)}
        if not self._subject.wrt:
            return leaves
        name = self._subject.traced.layout.name(0)
        loss = leaves.pop(name, None)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or not loss.is_floating_point():
            got = (
                f"a {loss.dtype} tensor of shape {tuple(loss.shape)}"
                if torch.is_tensor(loss)
                else f"a {type(result).__name__}"
            )
            raise TypeError(
                f"The PyTorch loss must return {'a real scalar tensor' if name == 'output' else '(loss, aux)'}, as the "
                f"candidate does, but gave {got}. To compare functions that aren't losses, pass argnums=None."
            )
        return {"the loss": loss.reshape(()), **leaves}

    def run(
        self,
        inputs: ModelInputs,
        mode: RunMode,
        handler: Handler = TorchCall.run,
        with_gradients: bool = True,
        observer: OperationObserver | None = None,
        on_results: Callable[[dict[str, Any], list[torch.Tensor | None]], None] | None = None,
    ) -> ModelResults:
        """Run the loss and, if the candidate is differentiated, its backward pass."""
        with self.borrowed(inputs, mode) as (batch, _), observer or contextlib.nullcontext():
            leaves = self.forward(batch, handler)
            wanted = [*self.tensors, *batch.values()]
            loss = leaves.get("the loss")
            if with_gradients and loss is not None and loss.requires_grad:
                loss.backward()  # `torch.autograd.grad` would refuse a reentrant checkpoint
            gradients = [tensor.grad for tensor in wanted]
            weights = [tensor.data for tensor in self.tensors]
            if on_results:
                on_results(leaves, gradients)
        arrays = [np.zeros(x.shape) if grad is None else as_array(grad) for x, grad in zip(wanted, gradients)]
        count = len(self.tensors)
        return ModelResults(
            outputs={name: as_array(leaf) for name, leaf in leaves.items() if isinstance(leaf, torch.Tensor)},
            plain={name: leaf for name, leaf in leaves.items() if isinstance(leaf, int | float | str)},
            gradients=[array.reshape(-1) for array in arrays[:count]],
            batch_gradients=dict(zip(batch, arrays[count:])),
            weights=[as_array(weight).reshape(-1) for weight in weights],
        )


class _Survey:
    """Notes where each tensor is first used, by its `id`, and where the first dropout and the first other draw are."""

    def __init__(self) -> None:
        self.first_uses: dict[int, Counterpart] = {}
        self.draws: dict[bool, Counterpart] = {}
        self.drawn = 0
        self.operations = OperationObserver(self._on_operation)
        self._where = Counterpart()
        self._seen: list[torch.Tensor] = []  # so that no `id` is used again

    def on_call(self, call: TorchCall) -> Any:
        if call.name == "backward":
            raise ValueError("The PyTorch loss calls backward(). Return the loss instead: the comparison does that.")
        self._where = call.where
        return call.run()

    def _on_operation(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        for tensor in tensors_in(args, kwargs):
            if tensor.grad_fn is None and id(tensor) not in self.first_uses:
                self.first_uses[id(tensor)] = self._where
                self._seen.append(tensor)
        result = operation(*args, **kwargs)
        if name_of(operation).startswith(DRAWS):
            self.draws.setdefault(name_of(operation).startswith(DROPOUTS), self._where)
            self.drawn += tensors_in(result)[0].numel()
        return result


def _is_dense_float(tensor: torch.Tensor) -> bool:
    return (tensor.is_floating_point() or tensor.is_complex()) and tensor.layout is torch.strided


def _widened(tensor: torch.Tensor, mode: RunMode) -> torch.Tensor:
    wide = tensor.to(wide_dtype(tensor.dtype))
    if mode.noise is None or tensor.layout is not torch.strided:
        return wide
    return torch.from_numpy(moved_table(as_array(wide), numpy_dtype(tensor.dtype), mode)).to(tensor.device)


def moved_table(array: np.ndarray, dtype: np.dtype, mode: RunMode) -> np.ndarray:
    """A 64-bit copy of a constant that PyTorch holds in `dtype`, as a run with noise has it."""
    assert mode.noise is not None
    return (
        moved(array, mode.table_error, mode.noise) if mode.table_error else moved_by_rounding(array, dtype, mode.noise)
    )


def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    return np.dtype(str(dtype).removeprefix("torch."))  # JAX has taught NumPy bfloat16


def _with_own_epsilon(call: TorchCall) -> TorchCall:
    """The default epsilon of `rms_norm` is that of the dtype. The 64-bit run has to keep the one that the user gets."""
    if len(call.args) < 4 and call.kwargs.get("eps") is None:
        return call._replace(kwargs=call.kwargs | {"eps": torch.finfo(torch.float32).eps})
    if len(call.args) == 4 and call.args[3] is None:
        return call._replace(args=(*call.args[:3], torch.finfo(torch.float32).eps))
    return call
