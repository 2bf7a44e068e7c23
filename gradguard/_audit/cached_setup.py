"""What gradguard's own detectors get: a `Setup` that also computes, once, the results that several of them need."""

import sys
from collections.abc import Callable
from functools import cached_property
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._calls.call import Call
from .._calls.subject import Subject
from .._delivery.budget import Budget
from .._diagnose.entry_points import explain_subject, loss_subject
from .._diagnose.flow.measure import GradientFlow
from .._diagnose.pipeline import DiagnosisOptions
from .._jax.arrays import is_array
from .._report import Report
from .setup import Setup, takes_key
from .step.context import StepUnderAudit
from .step.train_step import TrainStep

STEP_LEARNING_RATE = 1e-3  # Adam's customary one


class CachedSetup(Setup):
    """If a result needs an argument that the audit wasn't given, asking for it skips the running check."""

    @cached_property
    def subject(self) -> Subject:
        return loss_subject(self.loss, 0, self.has_aux, self._arguments(self.loss), {})

    @cached_property
    def budget(self) -> Budget:
        return Budget(self.subject.traced.values)

    @cached_property
    def flow(self) -> GradientFlow:
        """The range of every value in the loss, and the norm of its gradient."""
        subject = self.subject
        return self.budget.run("measuring the gradient's flow", lambda: GradientFlow(subject.traced, subject.wrt))

    @cached_property
    def diagnosis(self) -> Report:
        options = DiagnosisOptions(eager=True, flow=True, frozen=self.frozen, measured=lambda: self.flow)
        return explain_subject(self.subject, options, self.budget)

    @property
    def first_loss(self) -> float:
        extent = self.flow.extent(self.flow.graph.outputs[0])
        return extent[0] if extent else np.nan

    @cached_property
    def batch_size(self) -> int:
        """The most common length among the batch's arrays. The checks that need it compare examples."""
        sizes = [x.shape[0] for x in jax.tree.leaves(self.batch) if is_array(x) and x.ndim]
        size = max(sizes, key=sizes.count, default=0)
        return size if size >= 2 else self.skip("needs a batch of at least 2 examples")

    @cached_property
    def first_logits(self) -> np.ndarray:
        if self.logits is None:
            self.skip("needs logits=, a function that gives a classifier's logits")
        return np.asarray(self.call_jitted(self.logits), np.float64)

    @cached_property
    def targets(self) -> np.ndarray:
        """The labels as probabilities, in the shape of the logits."""
        shape = self.first_logits.shape
        fits = lambda x: is_array(x) and x.shape == shape[:-1] and jnp.issubdtype(x.dtype, jnp.integer)
        found = list(filter(fits, jax.tree.leaves(self.batch))) if self.labels is None else [self.labels]
        if len(found) != 1:
            self.skip(f"needs labels=: the batch has {len(found)} integer arrays of shape {shape[:-1]}")
        labels = np.asarray(found[0])
        if labels.shape not in (shape, shape[:-1]):
            raise ValueError(f"labels has shape {labels.shape}, which doesn't fit logits of shape {shape}.")
        return labels if labels.shape == shape else (labels[..., None] == np.arange(shape[-1])).astype(float)

    @cached_property
    def _jitted(self) -> dict[Any, Any]:
        return {}

    def call_jitted(self, fun: Callable[..., Any], model: Any = None, batch: Any = None) -> Any:
        """Like `call`, but compiled, unless `fun` can't be traced."""
        jitted = self._jitted.setdefault(fun, eqx.filter_jit(lambda *args: fun(*args)))
        try:
            return jitted(*self._arguments(fun, model, batch))
        except jax.errors.JAXTypeError:
            return self.call(fun, model, batch)

    def call_to_trace(self, fun: Callable[..., Any], batch: Any = None) -> Call:
        return Call(fun, self._arguments(fun, batch=batch), {})

    def start_of_training(self, optimizer: Any) -> tuple[Any, Any]:
        """A copy of the model, and the state that `train_step` takes with it."""
        if self.train_step is None:
            self.skip("needs train_step=, the user's own step")
        model = self.copy_of_model()
        if self.init_state:
            return model, self.init_state(optimizer, model)
        return model, optimizer.init(eqx.filter(model, eqx.is_inexact_array))

    def take_step(self, optimizer: Any, model: Any, state: Any, batch: Any, key: Any) -> tuple[Any, Any]:
        assert self.train_step is not None
        keys = [key] if takes_key(self.train_step, 4) else []
        model, state = self.train_step(optimizer, model, state, batch, *keys)[:2]
        return model, state

    @cached_property
    def step_with_loss(self) -> StepUnderAudit:
        """`train_step` with Adam, made to return the loss too."""
        import optax

        optimizer = optax.adam(STEP_LEARNING_RATE)

        def step(model: Any, state: Any, batch: Any, key: Any) -> Any:
            loss = self.call(self.loss, model, batch, key)
            return *self.take_step(optimizer, model, state, batch, key), loss[0] if self.has_aux else loss

        arguments = *self.start_of_training(optimizer), self.batch, self.key
        return StepUnderAudit(TrainStep(step, lambda result: result[2], arguments, {}), self.frozen, loss_is_given=True)

    @cached_property
    def random_step(self) -> StepUnderAudit:
        """`train_step` by itself or, if there is none, the loss."""
        if self.train_step is None:
            return StepUnderAudit(TrainStep(self.loss, None, self._arguments(self.loss), {}), self.frozen)
        import optax

        optimizer = optax.adam(STEP_LEARNING_RATE)
        step = lambda model, state, batch, key: self.take_step(optimizer, model, state, batch, key)
        arguments = *self.start_of_training(optimizer), self.batch, self.key
        return StepUnderAudit(TrainStep(step, None, arguments, {}), self.frozen)

    def copy_of_model(self) -> Any:
        """A model that can be changed in place, or donated, without harm to the user's."""
        nnx = sys.modules.get("flax.nnx")
        model = nnx.clone(self.model) if nnx and isinstance(self.model, nnx.Module) else self.model
        return jax.tree.map(lambda x: x.copy() if isinstance(x, jax.Array) else x, model)
