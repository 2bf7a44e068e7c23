"""What a program does with its gradients: it may only return them, make one update, or make one after another."""

from collections.abc import Iterable, Sequence

from jax.extend import core

from ..._audit.step.train_step import Leaf
from ..._diagnose.places import vmap_levels
from ..._jax.arrays import is_inexact
from ..._jax.pmap import PRIMITIVE
from ..._jaxpr.graph import Graph, Node
from ..._jaxpr.sites import LOOPS, Site


class UpdateGraph(Graph):
    """A program's data flow. `backward` has the operations of its backward passes."""

    def __init__(self, jaxpr: core.Jaxpr) -> None:
        super().__init__(jaxpr)
        self.backward = [node for node in self.nodes if node.site.transposed]

    def _add_site(self, site: Site, ins: list[int]) -> list[int]:
        if site.name == PRIMITIVE:  # a `Graph` doesn't look inside the classic `pmap`
            return self._add(site.eqn.params["call_jaxpr"], ins, site, 0)
        return super()._add_site(site, ins)

    def updates(self, state: Sequence[Leaf]) -> bool:
        """Whether a gradient that depends on some leaf is applied to that leaf.

        A gradient has the shapes of the parameters too, but all that it has from them has passed through the
        derivative. A new parameter also comes straight from the old one, or from a copy of it in higher precision.
        """
        read = self.upstream(slot for node in self.backward for slot in node.ins)
        from_gradient = self.downstream(_results(self.backward))
        old = [self.inputs[leaf.input] for leaf in state if is_inexact(self.avals[self.inputs[leaf.input]])]
        kept = self.downstream(old, lambda node: not node.site.differentiated)
        pairs = [(self.inputs[leaf.input], self.outputs[leaf.output]) for leaf in state]
        return any(before in read and after in from_gradient and after in kept for before, after in pairs)

    def repeated_gradient(self) -> Site | None:
        """A part of the last gradient, if that is taken again on the same line after an update with it, as in an epoch.

        One step may have several gradients too. But those of microbatches have no update between them, and those of
        sharpness-aware minimisation or of a GAN are on different lines.
        """
        if not (later := self._after_an_update(self.backward)):
            return None
        last = later[-1]
        on_its_line = [node for node in self.backward if node.site.frames == last.site.frames]
        return last.site if any(node is last for node in self._after_an_update(on_its_line)) else None

    def _after_an_update(self, gradient: Iterable[Node]) -> list[Node]:
        """The backward operations that depend on what is made from a gradient, outside any derivative."""
        readers = self.search(_results(gradient), forward=True)
        updated = self.downstream(_results(node for node in readers if not node.site.differentiated))
        return [node for node in self.backward if not updated.isdisjoint(node.ins)]


def is_in_a_mapped_loop(site: Site) -> bool:
    """Whether the outermost loop around a site is itself inside a `vmap`, a `pmap` or a `shard_map`."""
    loop = next((outer for outer in reversed(site.lineage) if outer.name in LOOPS), site)
    return bool(vmap_levels(loop)) or any(outer.name in ("shard_map", PRIMITIVE) for outer in loop.lineage)


def _results(nodes: Iterable[Node]) -> list[int]:
    return [slot for node in nodes for slot in node.outs]
