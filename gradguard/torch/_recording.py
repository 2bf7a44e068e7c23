"""The fingerprints of a PyTorch run, in the form that those of a JAX program have."""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch._decomp import decomposition_table

from .._compare.fingerprints import Fingerprint, RecordedStep, TraceRecorder
from .._report.evidence.compare import Counterpart
from ._calls import Handler, TorchCall, tensors_in
from ._operations import OperationObserver, as_array, name_of, storage_of, written_by

# JAX's names for operations, as far as a comparison tells them apart. Those of `add`, `exp` and the like are the same.
_PRIMITIVES = {
    "copy": "_to_copy alias clone convert_element_type copy detach lift_fresh",
    "reshape": "_unsafe_view reshape unsqueeze view",
    "transpose": "permute t transpose",
    "broadcast_in_dim": "broadcast_in_dim expand repeat",
    "slice": "select slice split split_with_sizes unbind unsafe_split",
    "concatenate": "cat stack",
    "pad": "constant_pad_nd select_backward slice_backward",
    "rev": "flip roll",
    "gather": "embedding gather index index_select",
    "dot_general": "bmm dot mm mv",
    "conv_general_dilated": "convolution",
    "reduce_sum": "mean sum",
    "select_n": "masked_fill where",
    "logistic": "sigmoid",
    "max": "clamp_min maximum relu",
}
_PRIMITIVE_OF = {name: primitive for primitive, names in _PRIMITIVES.items() for name in names.split()}
# A JAX program spells these out. So that its steps find twins, they are also run as PyTorch's compiler splits them.
_SPELLED_OUT = frozenset(
    """_fused_rms_norm _log_softmax _safe_softmax _softmax addmm baddbmm binary_cross_entropy
    binary_cross_entropy_with_logits gelu huber_loss linalg_vector_norm logsumexp mse_loss native_batch_norm
    native_group_norm native_layer_norm nll_loss2d_forward nll_loss_forward silu smooth_l1_loss softplus std""".split()
)
_ARITHMETIC = frozenset({"add", "div", "mul", "pow", "rsub", "sub"})


class TorchRecording:
    """Records the operations that run under its `observer`. Its `handler` tells it their lines.

    Args:
        rate: The share of a large array's entries that is sampled.
        wanted: If given, no fingerprints are taken, and the arrays in these slots are `kept`.

    Attributes:
        modules: For each step of the `trace`, the path of the module that it ran in.
    """

    def __init__(self, rate: float, wanted: Collection[int] | None = None) -> None:
        self._recorder, self._wanted = TraceRecorder(rate), wanted
        self.trace, self.observer = self._recorder.trace, OperationObserver(self._record)
        self.modules: list[str | None] = []
        self.kept: dict[int, np.ndarray] = {}
        self._where, self._is_backward = Counterpart(), False
        self._slots: dict[Hashable, int] = {}
        self._last_writes: dict[int, int] = {}  # by storage
        self._nodes: set[Any] = set()

    def handler(self, inner: Handler) -> Handler:
        def handle(call: TorchCall) -> Any:
            self._where = where = call.where
            result = inner(call)
            self._follow_backward([tensor.grad_fn for tensor in tensors_in(result)], where)
            return result

        return handle

    def _follow_backward(self, nodes: list[Any], where: Counterpart) -> None:
        """Give the line of a call to the steps of the backward pass that it has added."""

        def arrive(gradients: Any) -> None:
            self._where, self._is_backward = where, True

        while nodes:
            node = nodes.pop()
            if node is not None and node not in self._nodes and node.next_functions:  # a weight's node outlives the run
                self._nodes.add(node)
                node.register_prehook(arrive)
                nodes += [earlier for earlier, _ in node.next_functions]

    def slot_of(self, tensor: torch.Tensor) -> int:
        """The slot of a tensor's present value. One that no operation has made gets a new one."""
        if _key(tensor) not in self._slots:
            self._slots[_key(tensor)] = self._add(lambda: as_array(tensor))
        return self._slots[_key(tensor)]

    def empty_slot(self) -> int:
        return self._add(lambda: np.zeros(0))

    def _add(self, value: Callable[[], np.ndarray], made_by: str | None = None, ins: Sequence[int] = ()) -> int:
        if self._wanted is None:
            return self._recorder.add_value(value(), made_by, ins)
        slot = len(self.trace.values)
        self.trace.values.append(Fingerprint(0, False))
        if slot in self._wanted:
            self.kept[slot] = value().copy()
        return slot

    def _record(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = name_of(operation).rstrip("_")
        if name in _SPELLED_OUT and operation in decomposition_table:
            with self.observer:
                parts = tensors_in(decomposition_table[operation](*args, **kwargs))
            slots = list(map(self.slot_of, parts))
            result = operation(*args, **kwargs)
            for tensor, slot in zip(tensors_in(result), slots):
                self._slots[_key(tensor)] = self._last_writes[storage_of(tensor)] = slot
            return result

        ins = self._operands(name, [*args, *kwargs.values()])
        result = operation(*args, **kwargs)
        primitive = _PRIMITIVE_OF.get(name, "copy" if operation.is_view else name)
        outs = []
        for tensor in tensors_in(result) or written_by(operation, args, kwargs):
            is_unset = "empty" in name  # its memory may still hold any other tensor's entries
            outs.append(self.empty_slot() if is_unset else self._add(lambda x=tensor: as_array(x), primitive, ins))
            self._slots[_key(tensor)] = outs[-1]
            if not operation.is_view:
                self._last_writes[storage_of(tensor)] = outs[-1]
        number = self._recorder.operation(primitive, name, self._where.frames, self._is_backward)
        self.trace.steps.append(RecordedStep(number, tuple(ins), tuple(outs), ()))
        self.modules.append(self._where.module)
        return result

    def _operands(self, name: str, arguments: Sequence[Any]) -> list[int]:
        slots = []
        for argument in arguments:
            for tensor in tensors_in(argument):
                slots.append(self.slot_of(tensor))
                if (last_write := self._last_writes.get(storage_of(tensor), -1)) > slots[-1]:
                    slots.append(last_write)  # it has been changed through a view, as by `out[:, 0] = x`
            is_number = isinstance(argument, float) or (type(argument) is int and name in _ARITHMETIC)
            if is_number and np.isfinite(argument):
                slots.append(self._add(lambda x=argument: np.asarray(float(x))))
                self.trace.constants[slots[-1]] = float(argument)
        return slots


def _key(tensor: torch.Tensor) -> Hashable:
    """The same for all Python objects that stand for one tensor. Autograd saves other objects than it was given."""
    if tensor.layout is not torch.strided:
        return id(tensor)
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj()
