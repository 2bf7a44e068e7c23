"""A replay with a switch at each operation, which says whether that operation rounds.

    program = SwitchedRounding(replay, OwnRounding())
    exact = program([]).gradients                # no operation rounds
    rounded = program(sites_of_a_line).gradients # only those of one line do

The switches are an array that is passed in, so any number of such runs share one compilation. A small program is
compiled whole. A large one runs one operation at a time, which frees each value after its last use.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from .._delivery.deadline import check_deadline
from .._float64.noise import sketch
from .._jax.arrays import is_inexact
from .._jax.config import allow_promotion, enable_x64
from .._jaxpr.compile.contents import ContentKeys
from .._jaxpr.finiteness import to_host
from .._jaxpr.flat import lower
from .._jaxpr.interpreter import Interpreter
from .._jaxpr.observe import Observer, Visit
from .._jaxpr.sites import CONTROL, Path, Site, all_sites, bodies
from .._process import memory
from .replay import Replay
from .runner import Runner, is_quick_to_compile

_SWITCHES: Path = ()  # their key in `Interpreter.state`; the empty path is visible from every site


class RoundingModel(Protocol):
    """What an operation computes exactly, with its switch off, and with rounding, with its switch on."""

    def carried(self, value: Any) -> Any:
        """A value in the dtype in which it passes between operations."""
        ...

    def rounds(self, site: Site) -> bool:
        """Whether an operation needs a switch."""
        ...

    def exact(self, site: Site, operands: Sequence[Any]) -> list[Any]:
        """Its results with the switch off."""
        ...

    def rounded(self, site: Site, operands: Sequence[Any]) -> list[Any]:
        """Its results with the switch on."""
        ...

    def format_of(self, site: Site) -> Any:
        """The floating-point format that an operation rounds to when it is switched on."""
        ...


class SwitchedResult(NamedTuple):
    """The result of one run.

    Attributes:
        gradients: A `sketch` of each leaf's gradient.
        records: What the observer has recorded, by the path of each site that it watches.
    """

    loss: float
    gradients: list[np.ndarray]
    records: dict[Path, Any]


def sketches_of(arrays: Iterable[Any]) -> list[np.ndarray]:
    with _context():
        return [to_host(sketch(array)) for array in arrays]


@contextlib.contextmanager
def _context() -> Iterator[None]:
    with enable_x64(True), allow_promotion():
        yield


class SwitchedRounding:
    """A gradient's replay that can be called with any set of operations rounding. See the top of this file.

    Args:
        measured: The positions of the outputs that take the place of the gradients, for a replay of any function.

    Attributes:
        sites: The operations that have a switch, in the program's order.
        is_small: Whether a run takes next to no time, once the first has been compiled.
    """

    def __init__(self, replay: Replay, arithmetic: RoundingModel, measured: Sequence[int] | None = None) -> None:
        self.replay, self.arithmetic = replay, arithmetic
        self._measured = range(replay.output_count, len(replay.jaxpr.outvars)) if measured is None else measured
        self._loss = measured[0] if measured else 0
        needed = replay.graph.upstream(replay.graph.outputs)
        live = [node.site for node in replay.graph.nodes if not node.link and not needed.isdisjoint(node.outs)]
        self.sites = [site for site in live if arithmetic.rounds(site)]
        self.is_small = is_quick_to_compile(len(live), cost_of_each=1.75)
        self._numbers = {site.path: number for number, site in enumerate(self.sites)}
        self._interpreter = _Carrying(replay, self._step, arithmetic.carried)
        self._observer: Observer[Any] | None = None
        self._keys, self._compiled = ContentKeys(), dict[Hashable, Callable[..., Any]]()
        if any(site.name == "while" for site in all_sites(replay.jaxpr)):
            _ = replay.iterations  # counted now, while the step's own types are in force

    def __call__(
        self, rounding: Iterable[Site], values: Sequence[Any] | None = None, observer: Observer[Any] | None = None
    ) -> SwitchedResult:
        """Run the replay with just the operations in `rounding` rounding. Raises Runaway if a loop then doesn't end.

        Args:
            values: Other inputs than the step's own.
            observer: It must watch all of `rounding`. The program is then compiled again, with switches only at the
                sites that it watches.
        """
        check_deadline()
        switches = np.zeros(len(self.sites), bool)
        switches[[self._numbers[site.path] for site in rounding]] = True
        values = list(self.replay.values if values is None else values)
        interpreter, self._observer = self._interpreter, observer
        with _context():
            watched = filter(observer.watches, interpreter.sites) if observer else ()
            records = {site.path: observer.start(site) for site in watched} if observer else {}
            interpreter.state = {_SWITCHES: switches, **records}
            outs = self._in_one_piece((), self._whole, values) if self.is_small else self._whole(values)
            records, interpreter.state = interpreter.state, {}
            del records[_SWITCHES]
            loss, *gradients = map(to_host, outs)
            return SwitchedResult(float(loss[0]), gradients, jax.tree.map(to_host, records))

    def _whole(self, values: list[Any]) -> list[jax.Array]:
        outs = self._interpreter(*values)
        outs = [outs[i] for i in [self._loss, *self._measured]]
        return [sketch(out if is_inexact(out) else jnp.asarray(out, float)) for out in outs]

    def _step(self, interpreter: Interpreter, site: Site, operands: list[Any]) -> list[Any]:
        is_stepwise = isinstance(interpreter.state[_SWITCHES], np.ndarray)
        if site.name in CONTROL:

            def control_flow(operands: list[Any]) -> list[Any]:
                return interpreter.enter(site, list(map(self.arithmetic.carried, operands)))

            return self._in_one_piece(site.path, control_flow, operands) if is_stepwise else control_flow(operands)
        if bodies(site.eqn):
            return interpreter.enter(site, operands)

        number = self._numbers.get(site.path)
        is_watched = site.path in interpreter.state
        has_switch = number is not None and (is_watched or not self._observer)
        is_on = interpreter.state[_SWITCHES][number] if has_switch else False
        results = self._by_itself(site, operands, bool(is_on)) if is_stepwise else self._traced(site, operands, is_on)
        if self._observer and is_watched:
            visit = lambda operands, results: Visit(site, operands, results, (), (), None)
            note = jax.jit(lambda record, *values: self._observer and self._observer.note(record, visit(*values)))
            interpreter.state[site.path] = note(interpreter.state[site.path], operands, results)
        return results

    def _traced(self, site: Site, operands: list[Any], is_on: Any) -> list[Any]:
        """One operation inside a compiled program: both versions are computed, and the switch selects."""
        exact = self.arithmetic.exact(site, operands)
        if is_on is False:
            return exact
        return [jax.lax.select(is_on, *pair) for pair in zip(self.arithmetic.rounded(site, operands), exact)]

    def _by_itself(self, site: Site, operands: list[Any], is_on: bool) -> list[Any]:
        """One operation outside any compiled program. Equal operations, as in a model's layers, share an executable."""
        check_deadline()
        key = self._keys.of_operation(site.eqn), tuple(var.aval for var in site.eqn.invars), is_on
        if key not in self._compiled:
            apply = self.arithmetic.rounded if is_on else self.arithmetic.exact
            self._compiled[key] = jax.jit(functools.partial(apply, site))
        if any(getattr(var.aval, "size", 0) > memory.LARGE for var in site.eqn.outvars):
            memory.release_freed_memory()
        # Python would run far ahead of the device, and reserve the memory of all the results at once.
        return jax.block_until_ready(self._compiled[key](operands))

    def _in_one_piece(self, path: Path, part: Callable[[list[Any]], list[Any]], operands: list[Any]) -> list[Any]:
        """Run the whole program or one of its loops, compiled, with the switches and the records as further inputs."""
        interpreter = self._interpreter
        state = interpreter.state
        inputs, tree = jax.tree.flatten((operands, state))

        def flat(*inputs: Any) -> list[Any]:
            operands, interpreter.state = tree.unflatten(inputs)
            return [*part(operands), *jax.tree.leaves(interpreter.state)]

        key = path, self._observer
        if key not in self._compiled:
            jaxpr, constants = lower(flat, inputs)
            runner = Runner(jaxpr, range(len(jaxpr.outvars)), compiled=True, original=self.replay)
            self._compiled[key] = lambda inputs: runner([*constants, *inputs])
        outs, of_state = self._compiled[key](inputs), jax.tree.structure(state)
        count = len(outs) - of_state.num_leaves
        interpreter.state = {**of_state.unflatten(outs[count:]), _SWITCHES: state[_SWITCHES]}
        return outs[:count]


class _Carrying(Interpreter):
    """An interpreter that casts the results of a loop's body as its inputs were cast, since JAX needs them equal."""

    def __init__(self, replay: Replay, rule: Callable[..., list[Any]], carried: Callable[[Any], Any]) -> None:
        super().__init__(replay.jaxpr, lambda site: rule, inline=True)
        self._carried = carried

    def body(self, site: Site, branch: int, args: Sequence[Any]) -> list[Any]:
        outs = super().body(site, branch, args)
        return list(map(self._carried, outs)) if site.name in CONTROL else outs
