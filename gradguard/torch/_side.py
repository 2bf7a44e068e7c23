"""A PyTorch model as one side of a comparison: run on the JAX model's weights, with its gradients in JAX's layout."""

import copy
import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np

from .._compare.agreement import Agreement
from .._compare.fingerprints import Trace
from .._compare.noise import checksum, has_few_bits, moved_arguments, moves
from .._compare.program import Program
from .._compare.side import ComparedSide, LiveSide
from .._compare.summary import Summary, gap, summarize
from .._compare.weights.options import PairingOptions, Piece, Weight, as_real, carry_piece
from .._compare.weights.pairing import leaves_in_doubt, pair_weights
from .._float64.widen import wide_dtype
from .._jax.arrays import is_inexact
from .._jaxpr.finiteness import to_host
from .._jaxpr.graph import Graph
from .._replay.float64_run import on_host
from .._verify.rounding import unit_roundoff
from ._calls import Choice, Handler, with_choices
from ._model import ModelInputs, ModelResults, RunMode, TorchModel, moved_table, numpy_dtype
from ._operations import as_array
from ._recording import TorchRecording

_OF_TABLES = 1e-6
_EXACT_BITS = 12  # entries with no more, as those of a mask, were not rounded


@dataclass(frozen=True, kw_only=True)
class Adjustments:
    """What has been changed in the PyTorch model, to make it do what the JAX model does.

    Attributes:
        choices: Other conventions, by the numbers of the calls.
        pieces: Weights that get the values of leaves which they weren't carried over to.
        fills: Weights that get one value in all their entries, since the JAX model lacks them.
        conjugates: Whether complex gradients are conjugated. That turns PyTorch's convention into JAX's.
    """

    mode: RunMode = RunMode()
    choices: Mapping[int, Choice] = field(default_factory=dict)
    pieces: Sequence[Piece] = ()
    fills: Mapping[int, float] = field(default_factory=dict)
    conjugates: bool = True

    def with_choices(self, choices: Mapping[int, Choice]) -> "Adjustments":
        return dataclasses.replace(self, choices={**self.choices, **choices})

    def without_calls(self, numbers: Iterable[int]) -> "Adjustments":
        """With PyTorch's own conventions again in some calls."""
        kept = self.choices.keys() - set(numbers)
        return dataclasses.replace(self, choices={number: self.choices[number] for number in kept})


class Port:
    """A PyTorch model and its port, with what their weights' values say about the pairing.

    Attributes:
        positions: For each leaf that the port uses and that may be a weight, its position among the candidate's inputs.
    """

    def __init__(self, model: TorchModel, program: Program) -> None:
        self.model, self.candidate = model, LiveSide(program)
        subject = program.subject
        values = subject.traced.values
        graph = Graph(subject.traced.jaxpr)
        used = graph.upstream(graph.outputs)
        self.positions = [
            i
            for i, value in enumerate(values)
            if is_inexact(value) and graph.inputs[i] in used and i not in model.batch
        ]
        leaves = [
            Weight(
                subject.input_name(i), as_real(to_host(values[i])), jnp.finfo(values[i].dtype).dtype, i in subject.wrt
            )
            for i in self.positions
        ]
        # If the gradient is only taken for the batch, no weight counts as trained.
        trains = any(leaf.is_trained for leaf in leaves)
        tensors = [
            Weight(name, as_real(as_array(x)), jnp.finfo(numpy_dtype(x.dtype)).dtype, trains and x.requires_grad)
            for name, x in zip(model.names, model.tensors)
        ]
        self.options = PairingOptions(leaves, tensors)

    @cached_property
    def tables(self) -> list[int]:
        """The tensors that aren't trained, that the port doesn't hold, and that seem to have been rounded."""
        tensors = self.options.tensors
        constants = [i for i in self.options.unpaired[1] if not self.model.tensors[i].requires_grad]
        return [i for i in constants if not has_few_bits(tensors[i].value.astype(float), _EXACT_BITS).all()]

    def with_program(self, program: Program) -> "Port":
        """The same, for a changed JAX program with the same inputs."""
        other = copy.copy(self)
        other.candidate = LiveSide(program)
        vars(other).pop("gradients_in_doubt", None)
        return other

    def result_of(self, leaf: int) -> int | None:
        """The position of a leaf's gradient among the candidate's results."""
        wrt = list(self.candidate.program.subject.wrt)
        position = self.positions[leaf]
        return len(self.candidate.names) - len(wrt) + wrt.index(position) if position in wrt else None

    @cached_property
    def gradients_in_doubt(self) -> dict[int, np.ndarray]:
        """What the pairing needs of JAX's gradients. Complex ones are conjugated, to be like PyTorch's."""
        program, found = self.candidate.program, {}
        doubtful = {leaf: self.result_of(leaf) for leaf in sorted(leaves_in_doubt(self.options))}
        results = program.wide_results(program.wide_inputs()) if any(doubtful.values()) else []
        for leaf, result in doubtful.items():
            size = self.options.leaves[leaf].value.size
            found[leaf] = np.zeros(size) if result is None else as_real(np.conj(results[result])).reshape(-1)
        return found

    def inputs(self, adjustments: Adjustments, noise: int | None = None) -> ModelInputs:
        """The model's inputs in 64 bits. With `noise`, they are moved as the candidate's are in that stream."""
        traced = self.candidate.program.subject.traced
        values = list(map(on_host, traced.values))
        weights = [as_array(tensor).astype(wide_dtype(numpy_dtype(tensor.dtype)), "C") for tensor in self.model.tensors]
        if noise is not None:
            values[traced.closed :] = moved_arguments(values[traced.closed :], noise)
            for i in self.options.unpaired[1]:  # JAX may compute in 64 bits what PyTorch holds rounded
                mode = adjustments.mode._replace(noise=noise) if i in self.tables else RunMode(noise=noise)
                weights[i] = moved_table(weights[i], self.options.tensors[i].dtype, mode)
        for i, value in adjustments.fills.items():
            weights[i].fill(value)
        leaves, flat = [as_real(values[i]) for i in self.positions], [as_real(each).reshape(-1) for each in weights]
        self.options.carry_over(leaves, flat)
        for piece in adjustments.pieces:
            carry_piece(piece, leaves, flat)
        return self.model.inputs_from([weight.reshape(-1) for weight in weights], values)

    def compare(self, adjustments: Adjustments) -> "PortAgreement":
        return PortAgreement(self, TorchSide(self, adjustments))


class TorchSide(ComparedSide):
    """The model's results under some adjustments. A leaf's gradient is among them if its counterpart is trained.

    Attributes:
        left_out: The candidate's results that aren't compared.
    """

    has_whole_layers = True

    def __init__(self, port: Port, adjustments: Adjustments) -> None:
        self._port, self.adjustments = port, adjustments
        results = self.run(port.inputs(adjustments))
        gradients = [_flat_real(each, tensor) for each, tensor in zip(results.gradients, port.options.tensors)]
        self.pairing = pairing = pair_weights(port.options, port.gradients_in_doubt, gradients, adjustments.pieces)
        apart = {*pairing.lone_leaves, *(piece.leaf for piece in pairing.trained_in_jax)}
        apart |= {leaf for tie in pairing.ties for leaf in tie.leaves}

        candidate, wrt = port.candidate, port.candidate.program.subject.wrt
        first_gradient = len(candidate.names) - len(wrt)
        self._leaves = {position: leaf for leaf, position in enumerate(port.positions)}
        compared = [k for k, position in enumerate(wrt) if self._leaves.get(position) not in apart]
        self._differentiated = [wrt[k] for k in compared]
        self.names = [*results.outputs, *(candidate.names[first_gradient + k] for k in compared)]
        self.keys = [*results.outputs, *(candidate.keys[first_gradient + k] for k in compared)]
        outputs = candidate.program.subject.traced.layout.count
        self.left_out = set(range(outputs, len(candidate.names))) - {first_gradient + k for k in compared}
        self.plain_results, self._exact = results.plain, self._summaries(results)

    def run(self, inputs: ModelInputs, handler: Handler | None = None, **options: Any) -> ModelResults:
        mode = options.pop("mode", self.adjustments.mode)
        return self._port.model.run(inputs, mode, handler or with_choices(self.adjustments.choices), **options)

    def _summaries(self, results: ModelResults) -> list[Summary]:
        port, values = self._port, self._port.candidate.program.subject.traced.values
        gradients = [_flat_real(each, tensor) for each, tensor in zip(results.gradients, port.options.tensors)]

        def gradient(position: int) -> np.ndarray:
            if position in self._leaves:
                found = self.pairing.in_layout_of(self._leaves[position], gradients)
                if jnp.iscomplexobj(values[position]):
                    found = found.view(np.complex128)[..., 0]
            else:
                found = results.batch_gradients.get(position, np.zeros(np.shape(values[position])))
                found = found.astype(wide_dtype(values[position].dtype))
            return np.conj(found) if self.adjustments.conjugates and np.iscomplexobj(found) else found

        with port.candidate.program.in_64_bits():
            return [*map(summarize, results.outputs.values()), *(summarize(gradient(i)) for i in self._differentiated)]

    @property
    def exact(self) -> list[Summary]:
        return self._exact

    @property
    def own(self) -> list[Summary]:
        return self._own

    @cached_property
    def _own(self) -> list[Summary]:
        mode = self.adjustments.mode._replace(is_wide=False)
        return self._summaries(self.run(self._port.inputs(self.adjustments), mode=mode))

    @property
    def rounding(self) -> float:
        dtypes = [tensor.dtype for tensor in self._port.options.tensors]
        return max(map(unit_roundoff, dtypes), default=self._port.candidate.rounding)

    @property
    def constants(self) -> set[float]:
        """The arrays that the JAX program closes over and that the model has too."""
        port = self._port
        traced, unpaired = port.candidate.program.subject.traced, port.options.unpaired[0]
        closed = [i for leaf, i in enumerate(port.positions) if i < traced.closed and leaf not in unpaired]
        return {checksum(traced.values[i]) for i in closed}

    def noise(self, stream: int, shared: Collection[float]) -> np.ndarray:
        mode = self.adjustments.mode._replace(noise=stream)
        return moves(self._summaries(self.run(self._port.inputs(self.adjustments, stream), mode=mode)), self.exact)

    def record(self, wanted: Collection[int] | None = None) -> TorchRecording:
        """Run the model under a `TorchRecording`."""
        recording = TorchRecording(self._port.candidate.trace.rate, wanted)

        def note_results(leaves: dict[str, Any], gradients: list[Any]) -> None:
            model = self._port.model
            by_position = dict(zip(model.passed, gradients[len(model.tensors) :]))
            for position in filter(self._leaves.__contains__, self._differentiated):
                tensors = self.pairing.tensors_of(self._leaves[position])
                by_position[position] = gradients[tensors[0]] if tensors else None
            outputs = [leaves[key] for key in self.keys if key in leaves]
            results = [*outputs, *(by_position.get(position) for position in self._differentiated)]
            recording.trace.results = [recording.empty_slot() if x is None else recording.slot_of(x) for x in results]

        handler = recording.handler(with_choices(self.adjustments.choices))
        self.run(self._port.inputs(self.adjustments), handler, observer=recording.observer, on_results=note_results)
        return recording

    @cached_property
    def _recording(self) -> TorchRecording:
        return self.record()

    @property
    def trace(self) -> Trace:
        return self._recording.trace

    def values(self, slots: Sequence[int]) -> list[Any]:
        kept = self.record(set(slots)).kept if slots else {}
        return [kept[slot] for slot in slots]

    def module_of(self, step: int) -> str | None:
        return self._recording.modules[step]


def _flat_real(gradient: np.ndarray, tensor: Weight) -> np.ndarray:
    """A gradient as the pairing takes it. A tensor that doesn't count as trained has none."""
    return as_real(gradient).reshape(-1) if tensor.is_trained and gradient.any() else np.zeros(tensor.value.size)


class PortAgreement(Agreement):
    """The agreement of a port with the adjusted PyTorch model."""

    def __init__(self, port: Port, side: TorchSide) -> None:
        super().__init__(side, port.candidate, side.left_out)
        self.port, self.side, self.adjustments = port, side, side.adjustments

    @property
    def tolerance(self) -> float:
        """Single entries of a table that PyTorch has computed in float32 are further off than the results are."""
        return max(super().tolerance, _OF_TABLES * bool(self.port.tables))

    @property
    def differing_outputs(self) -> list[int]:
        """The results that differ and are no gradients."""
        return [i for i in self.differing if not self.candidate.program.is_gradient(i)]

    def outputs_agree_with(self, adjustments: Adjustments, handler: Handler | None = None) -> bool:
        """Whether the forward pass of the model gives the candidate's outputs, if it is adjusted like this."""
        handler = handler or with_choices(adjustments.choices)
        outputs = self.port.model.run(self.port.inputs(adjustments), adjustments.mode, handler, False).outputs
        keys, exact = self.candidate.keys, self.candidate.exact
        found = {i: summarize(outputs[keys[i]]) for i in self.theirs if keys[i] in outputs}
        return all(
            each.shape == exact[i].shape and gap(exact[i], each, finely=True) <= self.allowed[i]
            for i, each in found.items()
        )
