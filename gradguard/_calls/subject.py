"""A call that may have a fault: all that a diagnosis is given."""

import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from .._jax.arrays import is_floating, is_inexact
from .._jax.meshes import under_mesh
from .._jaxpr.finiteness import FINITE, Finiteness
from .._jaxpr.rewrite.callbacks import with_exit_barrier
from .._jaxpr.sites import binders
from .._report import Frame
from .call import TracedCall
from .detached import Adopt, FunctionGone


@dataclass(frozen=True)
class Subject:
    """A traced call, with the outputs that are checked and the inputs that are differentiated.

    Attributes:
        watched: For each output that is checked, the worst that it may be: `FINITE`, or `INF` if infinities are
            allowed.
        wrt: The positions of the inputs that are differentiated.
        cotangents: Those of the floating-point outputs, with None for one that isn't differentiated. Without them, the
            first output is a loss.
        callers: The user's frames around the call.
        mesh: The abstract mesh that the call was traced under. For each manual axis, the values have a leading axis.
        shardings: How each input was sharded, if the values have since been gathered.
        output_names: Names for some outputs, in place of those like `output[0]`.
        failed_call: The user's frames at a library call that gives up. A replay then goes on past its errors.
    """

    traced: TracedCall
    watched: dict[int, Finiteness] = field(default_factory=lambda: {0: FINITE})
    wrt: Sequence[int] = ()
    cotangents: Sequence[jax.Array | None] | None = None
    callers: Sequence[Frame] = ()
    mesh: jax.sharding.AbstractMesh | None = None
    shardings: Sequence[jax.sharding.Sharding | None] | None = None
    output_names: dict[int, str] = field(default_factory=dict)
    failed_call: Sequence[Frame] | None = None

    @property
    def leaves(self) -> list[str]:
        """The names of the inputs that are differentiated."""
        return [self.input_name(i) for i in self.wrt]

    @property
    def manual_axes(self) -> tuple[str, ...]:
        """The axes of the `shard_map` that the call was traced inside, if any."""
        return () if self.mesh is None else tuple(self.mesh.manual_axes)

    @property
    def is_loss(self) -> bool:
        """Whether the only output that is watched is a real scalar."""
        if len(self.watched) != 1:
            return False
        (position,) = self.watched
        aval: Any = self.traced.jaxpr.outvars[position].aval
        is_returned = position < self.traced.layout.count
        return is_returned and not aval.shape and is_floating(aval)

    def input_name(self, i: int) -> str:
        if name := self.traced.names[i]:
            return name
        aval = binders(self.traced.jaxpr)[i].aval
        return f"a closed-over {aval.dtype} array of shape {aval.shape}"

    def output_name(self, i: int) -> str:
        if self.is_loss and self.wrt:
            return "the loss"
        return self.output_names.get(i) or self.traced.layout.name(i)

    def traced_again(self, adopt: Adopt) -> "Subject":
        """The same call, from running its Python code once more. Raises Gone if that is no longer there."""
        old = self.traced
        if old.again is None:
            raise FunctionGone
        with contextlib.nullcontext() if self.mesh is None else under_mesh(self.mesh):
            new = old.again(old, adopt)
        new = dataclasses.replace(new, jaxpr=with_exit_barrier(new.jaxpr))
        # The first trace may have had further outputs: tracers that the function left in its surroundings.
        floats = sum(is_inexact(var.aval) for var in new.jaxpr.outvars)
        return dataclasses.replace(
            self,
            traced=new,
            wrt=[i + new.closed - old.closed for i in self.wrt],
            cotangents=None if self.cotangents is None else self.cotangents[:floats],
            shardings=None,
        )

    def on(self, values: Sequence[Any]) -> "Subject":
        """The same call on other arrays."""
        return dataclasses.replace(self, traced=self.traced.on(values))
