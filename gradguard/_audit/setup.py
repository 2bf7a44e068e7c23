"""`Setup`: the argument of an audit's detector, which is a function that runs one check."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import jax


class CheckSkipped(Exception):
    """Raised by `Setup.skip`, with the reason."""


def takes_key(fun: Callable[..., Any], position: int) -> bool:
    """Whether a function has a parameter at `position` that must be given, or that is named like a key."""
    parameters = inspect.signature(fun).parameters.values()
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return any(p.default is p.empty or "key" in p.name or "rng" in p.name for p in positional[position : position + 1])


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
        frozen: A function that takes the name of a leaf, and says whether that is meant to get no gradient.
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
        """`fun(model, batch)`, with a key too if it takes one. By default, on the audit's model, batch and key.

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
        raise CheckSkipped(reason)

    def _arguments(
        self, fun: Callable[..., Any], model: Any = None, batch: Any = None, key: Any = None
    ) -> tuple[Any, ...]:
        # Calling a Flax module can change it in place, so the function gets a new tree of the same arrays.
        model = jax.tree.map(lambda x: x, self.model if model is None else model)
        keys = (self.key if key is None else key,) if takes_key(fun, 2) else ()
        return model, self.batch if batch is None else batch, *keys
