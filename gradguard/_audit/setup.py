"""What an audit's detectors are given, with the results that several of them share."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from .._calls.subject import Subject
from .._delivery.budget import Budget
from .._diagnose.flow.measure import Flow
from .._diagnose.pipeline import Options
from .._diagnose.reports import explained, loss_subject
from .._jax.arrays import is_array
from .._report import Finding, Report


class Skipped(Exception):
    """A detector doesn't apply, for the reason given."""


class NotRun(Exception):
    """A check applies, but a stage that it needs has failed. The `unverified` finding says why."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(f"{finding.title}. {finding.cause}")
        self.finding = finding


def takes_key(fun: Callable[..., Any], position: int) -> bool:
    """Whether a function has a parameter at `position` that must be given, or that is named like a key."""
    parameters = [
        p for p in inspect.signature(fun).parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
    ]
    extra = parameters[position : position + 1]
    return any(p.default is p.empty or "key" in p.name or "rng" in p.name for p in extra)


def copied(model: Any) -> Any:
    """A model that can be changed in place, or donated, without harm to the original."""
    nnx = sys.modules.get("flax.nnx")
    model = nnx.clone(model) if nnx and isinstance(model, nnx.Module) else model
    return jax.tree.map(lambda x: x.copy() if isinstance(x, jax.Array) else x, model)


@dataclass
class Setup:
    """What a detector gets: the arguments of `gg.audit`, and `call` and `skip`.

    ```python
    def big_batch(setup):
        if len(setup.batch) < 8:
            return "The batch has fewer than 8 examples."

    loss = lambda w, batch: jnp.mean((batch @ w) ** 2)
    report = gg.audit(jnp.ones(2), loss, jnp.eye(2), detectors={"big_batch": big_batch}, skip="overfit_one_batch")
    assert report.checks[-1].status == "failed"
    ```

    Attributes:
        model: The model that is audited. It is not a copy, so don't change it.
        loss: `loss(model, batch)`.
        batch: The batch.
        key: The key for functions that take one: `jax.random.key(0)` if none was given.
        has_aux: Whether the loss returns `(loss, aux)`.
        logits: `logits(model, batch)`, or None.
        labels: The targets of the logits if they were given, and otherwise None.
        evaluate: `evaluate(model, batch)`, or None.
        train_step: `train_step(optimizer, model, state, batch)`, or None.
        init_state: `init_state(optimizer, model)`, or None.
        causal: Whether outputs must not depend on later inputs.
        frozen: Whether the leaf of a name is meant to get no gradient. It is a function, whatever form was given.
    """

    model: Any
    loss: Callable[..., Any]
    batch: Any
    key: jax.Array
    has_aux: bool
    logits: Callable[..., Any] | None
    labels: Any
    evaluate: Callable[..., Any] | None
    train_step: Callable[..., Any] | None
    init_state: Callable[..., Any] | None
    causal: bool
    frozen: Callable[[str], bool]

    def call(self, fun: Callable[..., Any], model: Any = None, batch: Any = None, key: Any = None) -> Any:
        """`fun(model, batch)`, with a key too if it takes one. What is left out is the audit's own.

        ```python
        def blank(setup):
            if not jnp.isfinite(setup.call(setup.loss, batch=0 * setup.batch)):
                return "The loss is not finite on a batch of zeros."

        loss = lambda w, batch: jnp.mean((batch @ w) ** 2)
        report = gg.audit(jnp.ones(2), loss, jnp.eye(2), detectors={"blank": blank}, skip="overfit_one_batch")
        assert report.checks[-1].status == "passed"
        ```

        Args:
            fun: A function such as `setup.loss`. It gets the key if it has a third positional parameter that has no
                default, or has "key" or "rng" in its name.
            model: A model to use instead of the audit's.
            batch: A batch to use instead of the audit's.
            key: A key to use instead of the audit's.

        Returns:
            What `fun` returns.
        """
        return fun(*self._arguments(fun, model, batch, key))

    def skip(self, reason: str) -> NoReturn:
        """End a detector that doesn't apply.

        ```python
        def labelled(setup):
            if setup.labels is None:
                setup.skip("needs labels=")

        loss = lambda w, batch: jnp.mean((batch @ w) ** 2)
        report = gg.audit(jnp.ones(2), loss, jnp.eye(2), detectors={"labelled": labelled}, skip="overfit_one_batch")
        assert report.checks[-1] == gg.Outcome("labelled", "skipped", "needs labels=")
        ```

        Args:
            reason: Why it doesn't apply. This becomes the `note` of the check's `Outcome`.

        Returns:
            Never. It raises an exception that the audit catches.
        """
        raise Skipped(reason)

    def _arguments(
        self, fun: Callable[..., Any], model: Any = None, batch: Any = None, key: Any = None
    ) -> tuple[Any, ...]:
        model = jax.tree.map(lambda x: x, self.model if model is None else model)  # Flax modules change in place
        keys = (self.key if key is None else key,) if takes_key(fun, 2) else ()
        return model, self.batch if batch is None else batch, *keys

    @cached_property
    def _subject(self) -> Subject:
        return loss_subject(self.loss, 0, self.has_aux, self._arguments(self.loss), {})

    @cached_property
    def _budget(self) -> Budget:
        return Budget(self._subject.traced.values)

    @cached_property
    def _flow(self) -> Flow:
        subject = self._subject
        return self._budget.run("measuring the gradient's flow", lambda: Flow(subject.traced, subject.wrt))

    @cached_property
    def _diagnosis(self) -> Report:
        options = Options(eager=True, flow=True, frozen=self.frozen, measured=lambda: self._flow)
        return explained(self._subject, options, self._budget)

    @cached_property
    def _batch_size(self) -> int | None:
        sizes = [x.shape[0] for x in jax.tree.leaves(self.batch) if is_array(x) and x.ndim]
        return max(sizes, key=sizes.count, default=None)

    def _compiled(self, fun: Callable[..., Any], model: Any = None, batch: Any = None, key: Any = None) -> Any:
        """`call`, compiled once for each function if it can be."""
        import equinox as eqx

        jitted = self._jitted.setdefault(fun, eqx.filter_jit(lambda *args: fun(*args)))
        try:
            return jitted(*self._arguments(fun, model, batch, key))
        except jax.errors.JAXTypeError:
            return self.call(fun, model, batch, key)

    @cached_property
    def _jitted(self) -> dict[Any, Any]:
        return {}

    @cached_property
    def _logits(self) -> np.ndarray:
        if self.logits is None:
            self.skip("needs logits=, a function that gives a classifier's logits")
        return np.asarray(self._compiled(self.logits), np.float64)

    @cached_property
    def _targets(self) -> np.ndarray:
        """One row of probabilities for each row of logits."""
        shape = self._logits.shape
        fits = lambda x: is_array(x) and x.shape == shape[:-1] and jnp.issubdtype(x.dtype, jnp.integer)
        found = list(filter(fits, jax.tree.leaves(self.batch))) if self.labels is None else [self.labels]
        if len(found) != 1:
            self.skip(f"needs labels=: the batch has {len(found)} integer arrays of shape {shape[:-1]}")
        labels = np.asarray(found[0])
        if labels.shape not in (shape, shape[:-1]):
            raise ValueError(f"labels has shape {labels.shape}, which doesn't fit logits of shape {shape}.")
        return labels if labels.shape == shape else (labels[..., None] == np.arange(shape[-1])).astype(float)
