"""What a verifier returns."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.core
import numpy as np

from .._report import Table, Verdict, number
from .._report.evidence.verify import VerdictCode
from .._report.messages.verify import reason_for, verdict_for

_FIGURES = ("error", "analytic", "numeric", "uncertainty", "rounding")


def _static() -> Any:
    return field(metadata={"static": True})


def _worst_code(codes: Any) -> VerdictCode:
    return VerdictCode(int(np.max(codes)))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LeafCheck:
    """The worst comparison for one leaf. It is a pytree of arrays, which are scalars outside `vmap`.

    ```python
    result = gg.verify_grad(lambda x: jnp.sum(x**3))(jnp.array([1.0, 2.0]))
    leaf = result.leaves["x"]
    assert jnp.isclose(leaf.analytic, leaf.numeric)
    ```

    Attributes:
        code: The verdict as an integer, which can leave `jit`. Read it through `verdict`.
        error: `|analytic - numeric| / (|analytic| + |numeric|)`. Unless the verdict is `inaccurate`, JAX's slope is
            taken in 64 bits for this, so that rounding doesn't count. Slopes too small to resolve count as agreeing.
        index: The flat index of the element, or -1 for a comparison along a random direction. For a complex leaf,
            the imaginary parts follow the real ones.
        analytic: JAX's slope, in your own dtypes.
        numeric: The finite-difference slope or, if the verdict is `inaccurate`, JAX's slope in 64 bits.
        uncertainty: The absolute uncertainty of `numeric`.
        rounding: How far rounding takes the leaf's whole derivative from its value in 64 bits, relative to that value's
            norm. It is 0 where the derivative is itself only noise, as at a minimum. If only single entries are
            inaccurate, it is the figure for the worst of those.
    """

    code: jax.Array
    error: jax.Array
    index: jax.Array
    analytic: jax.Array
    numeric: jax.Array
    uncertainty: jax.Array
    rounding: jax.Array | None = None

    @property
    def verdict(self) -> Verdict:
        """The verdict on this leaf. Under `vmap`, the worst in the batch. Read it outside `jit`.

        ```python
        result = gg.verify_grad(lambda x: jnp.sum(x**3))(jnp.array([1.0, 2.0]))
        assert result.leaves["x"].verdict == gg.Verdict.RIGHT
        ```
        """
        return verdict_for(_worst_code(self.code))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Verification:
    """The result of `verify_grad` or `verify_jacobian`: a pytree that prints as a table.

    ```python
    result = gg.verify_grad(lambda x: jnp.sum(x**3))(jnp.array([1.0, 2.0]))
    print(result)
    assert result.ok and jnp.allclose(result.numeric, jnp.array([3.0, 12.0]))
    ```

    Attributes:
        ok: A boolean array, true if the verdict is `Verdict.RIGHT`.
        code: The verdict as an integer, which can leave `jit`. Read it through `verdict` and `reason`.
        leaves: A `LeafCheck` for each leaf, by name.
        evaluations: How often the function was evaluated.
        analytic: After an exhaustive check, JAX's whole gradient or Jacobian, as you get it. Otherwise None.
        numeric: Likewise, from finite differences.
        shapes: The name and the shape of each leaf.
        deliberate: The places that change the derivative on purpose, such as a `stop_gradient`. It may be empty.
        note: What limited the precision of the check. It may be empty.
        is_of_second_derivative: With `order=2`, whether the verdict is that on the second derivative.
    """

    ok: jax.Array
    code: jax.Array
    leaves: dict[str, LeafCheck]
    evaluations: jax.Array
    analytic: Any
    numeric: Any
    shapes: tuple[tuple[str, tuple[int, ...]], ...] = _static()
    deliberate: str = _static()
    note: str = _static()
    is_of_second_derivative: jax.Array | None = None

    @property
    def verdict(self) -> Verdict:
        """The verdict on the worst leaf. Under `vmap`, the worst in the batch. Read it outside `jit`.

        ```python
        result = gg.verify_grad(lambda x: jnp.sum(x**3))(jnp.array([1.0, 2.0]))
        assert result.verdict == gg.Verdict.RIGHT == "right"
        ```
        """
        return verdict_for(_worst_code(self.code))

    @property
    def reason(self) -> str:
        """Why the verdict is not `right`, and what limited the check. It is empty if there is nothing to say.

        ```python
        result = gg.verify_grad(lambda x: jnp.sum(jnp.abs(x)))(jnp.array([1.0, 0.0]))
        assert "kink" in result.reason
        ```
        """
        return reason_for(
            _worst_code(self.code), self.deliberate, self.note, bool(np.any(self.is_of_second_derivative))
        )

    def element(self, name: str) -> list[int] | None:
        """Where a leaf's comparison was worst. Call it outside `jit`.

        ```python
        result = gg.verify_grad(lambda x: jnp.sum(jnp.abs(x)))(jnp.array([1.0, 0.0]))
        assert result.element("x") == [1]
        ```

        Args:
            name: A key of `leaves`.

        Returns:
            The element's index on each axis, or None if the leaf was checked only along random directions.
        """
        index = int(self._worst(name).index)
        return None if index < 0 else [int(i) for i in np.unravel_index(index, dict(self.shapes)[name])]

    def _worst(self, name: str) -> LeafCheck:
        """A leaf's check in scalars. Under `vmap`, the one with the worst code, and among those the largest error."""
        leaf = self.leaves[name]
        worst = np.argmax(np.ravel(leaf.code) + np.nan_to_num(np.ravel(leaf.error)) / 2)
        return jax.tree.map(lambda x: np.ravel(x)[worst], leaf)

    def table(self) -> Table:
        """The table that this result prints as. Call it outside `jit`.

        ```python
        result = gg.verify_grad(lambda x: jnp.sum(x**3))(jnp.array([1.0, 2.0]))
        assert result.table().rows[0][:2] == ["x", "right"]
        ```

        Returns:
            A row for each leaf, with its verdict, its worst element, and the figures of its `LeafCheck`.
        """
        rows = []
        for name, _ in self.shapes:
            leaf, element = self._worst(name), self.element(name)
            figures = [None if (figure := getattr(leaf, column)) is None else number(figure) for column in _FIGURES]
            rows.append([name, leaf.verdict.value, "random direction" if element is None else str(element), *figures])
        title = f"Verdict: {self.verdict}" + (f" ({self.reason})" if self.reason else "")
        return Table(title, ["leaf", "verdict", "element", *_FIGURES], rows)

    def __repr__(self) -> str:
        concrete = isinstance(self.code, jax.Array | np.ndarray) and not isinstance(self.code, jax.core.Tracer)
        return str(self.table()) if concrete else f"Verification(ok={self.ok})"

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()


class Accuracy(NamedTuple):
    """How far the user's gradient is from the same gradient in 64 bits. Each field has one entry for each leaf.

    Attributes:
        error: The norm of the difference, relative to the norm of the 64-bit gradient.
        allowed: The error that a healthy gradient may have. It is infinite if perturbing the inputs by about their own
            rounding changes the 64-bit gradient entirely.
        spread: How far such a perturbation moves the 64-bit gradient, in absolute terms. It is 0 if none was tried.
        index: The flat index of the entry that is furthest off. `own` is its value for the user, `exact` in 64 bits.
        is_of_entry: Whether the leaf passes as a whole, and that entry doesn't. All figures are then the entry's.
    """

    error: Any
    allowed: Any
    spread: Any
    index: Any
    own: Any
    exact: Any
    is_of_entry: Any

    @property
    def is_spoiled(self) -> Any:
        return self.error > self.allowed
