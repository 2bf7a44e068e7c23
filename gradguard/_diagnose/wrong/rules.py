"""A custom rule, tested on its own at inputs that it really got.

A function with array results is first made a scalar, by a sum with fixed random weights:

    weighted_sum = lambda *args: jnp.sum(weights * custom_function(*args))

Its gradient is the rule applied to `weights`, which finite differences can then check.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._calls.call import Call, TracedCall
from ..._delivery.deadline import check_deadline
from ..._jax.arrays import is_inexact
from ..._jax.custom_rules import custom_argument, custom_closed_over, rule_definition
from ..._jax.equations import bind
from ..._jaxpr.compile.executables import shared_jit
from ..._jaxpr.flat import substituted
from ..._jaxpr.graph import Graph
from ..._jaxpr.interpreter import has_user_rule
from ..._jaxpr.sites import CUSTOM, Site, bodies
from ..._replay.bounded import BoundedFunction
from ..._replay.replay import expression_of
from ..._replay.unsharded import ONE_SIDED
from ..._report.evidence.verify import VerdictCode
from ..._report.evidence.wrong import Mistake, MistakePattern, Slopes, WrongRule, WrongValue
from ..._verify.result import Verification
from ..._verify.values import ValueComparison
from ..._verify.verdicts import verify_formula, verify_values
from ..places import place_of
from .order import with_order
from .rule_source import source_of
from .samples import sampled_calls

MAX_EXHAUSTIVE = 2048  # entries; comparing each takes several evaluations of the function
SAME = 1e-4  # two 64-bit gradients are the same within this share of the largest entry, as good differences are
# `J @ weights` is found by differences in the user's dtype, so it needs a long step, and is known only roughly.
_JACOBIAN_STEP, _SAME_PRODUCT = 1e-2, 2e-3

_COPIES = {"copy", "convert_element_type", "reduce_precision", "max", "min", "clamp"}

# For each mistake, whether the rule's result has to be conjugated to undo it, and whether its cotangent has to be.
_CONJUGATES = {
    Mistake.CONJUGATED_JACOBIAN: (True, True),
    Mistake.CONJUGATED_RESULT: (True, False),
    Mistake.CONJUGATED_COTANGENT: (False, True),
}

Gradients = dict[int, np.ndarray]  # by the position of the operand


def slopes_of(result: Verification, name: str, value: Any) -> Slopes:
    """The worst comparison for the leaf that has this `name` and `value`."""
    leaf: Any = jax.device_get(result.leaves[name])
    return Slopes(leaf.analytic, leaf.numeric, leaf.error, result.element(name) or (), jnp.iscomplexobj(value))


class RuleTests:
    """Tests the custom calls of one program. The layers of a model share one compiled test."""

    def __init__(self, traced: TracedCall, graph: Graph, perturbed: set[int]) -> None:
        self._traced, self._perturbed = traced, perturbed
        self._nodes = {node.site.path: node for node in graph.nodes if node.name in CUSTOM}
        self._tests: dict[Hashable, _RuleTest] = {}

    def blame(self, site: Site, most: int, slopes: bool = True) -> WrongRule | WrongValue | None:
        """Test a rule's value at up to `most` of its calls, and with `slopes` its derivative too."""
        avals: list[Any] = [var.aval for var in site.eqn.invars]
        node = self._nodes.get(site.path)  # there is none for a call inside another
        wrt = []
        for i in range(custom_closed_over(site.eqn), len(avals)):
            if (node is None or node.ins[i] in self._perturbed) and is_inexact(avals[i]) and avals[i].size:
                wrt.append(i)
        if not wrt:
            return None

        function, rule, definitions, is_installed, is_wrapped, forward = source_of(site)
        key = expression_of(site), rule_definition(site.eqn), tuple(wrt), tuple(map(str, avals))
        for operands, iterations in sampled_calls(self._traced, site, most):
            check_deadline()
            if key not in self._tests:
                self._tests[key] = _RuleTest(site, wrt, operands)
            test = self._tests[key]
            # The slope that a rule gives is mostly built on its value, so a wrong value is the cause of both.
            if has_user_rule(site) and (values := jax.device_get(test.values(*operands))).differs:
                place = place_of(site, iterations=iterations)
                return WrongValue(
                    place, function, rule, values.plain, values.by_rules, is_installed, definitions, forward
                )
            if not slopes:
                continue
            result = test.check_slopes(*operands)
            if wrong := [i for i in wrt if result.leaves[_name(i)].code == VerdictCode.WRONG]:
                worst = slopes_of(result, _name(wrong[0]), operands[wrong[0]])
                is_entry = not worst.is_complex and len(worst.element) == operands[wrong[0]].ndim
                found = WrongRule(
                    place=place_of(site, iterations=iterations),
                    function=function,
                    rule=rule,
                    arguments=[f"operand {i}" if is_wrapped else custom_argument(site.eqn, i) for i in wrong],
                    slopes=worst,
                    pattern=test.pattern(operands, wrong, result),
                    is_installed=is_installed,
                    definitions=definitions,
                    is_at_zero=is_entry and bool(operands[wrong[0]][tuple(worst.element)] == 0),
                    only_copies=_only_copies(site),
                )
                return with_order(found, site)
        return None


def _only_copies(site: Site) -> bool:
    """Whether a custom function returns its operand as it is, cast, or clipped to some bounds."""
    names = {node.name for node in Graph(bodies(site.eqn)[0].jaxpr).nodes}
    return names <= _COPIES and ONE_SIDED not in site.transforms  # the rule of that one has to mirror a collective


def _name(position: int) -> str:
    """What the verifier calls an operand of `_RuleTest._weighted_sum`."""
    return f"args[{position}]"


def _conjugating_cotangent(x: Any) -> Any:
    """The same value, whose cotangent is conjugated on its way back."""
    if not jnp.iscomplexobj(x):
        return x
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, cotangent: (jnp.conj(cotangent),))
    return identity(x)


def _are_same(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape == b.shape and bool(b.any()) and np.abs(a - b).max() <= SAME * np.abs(b).max()


class _RuleTest:
    """One custom call as a scalar function of its operands, of which those at `wrt` are differentiated."""

    def __init__(self, site: Site, wrt: list[int], example: Sequence[Any]) -> None:
        self._site, self._wrt = site, wrt
        random = np.random.default_rng(0)
        self._weights: dict[int, jax.Array] = {}  # by the position of the result
        for i, var in enumerate(site.eqn.outvars):
            aval: Any = var.aval
            if is_inexact(aval):  # no weight is near 0, where it would hide its entry
                weights = random.uniform(0.5, 1.5, aval.shape) * random.choice([-1, 1], aval.shape)
                if jnp.issubdtype(aval.dtype, jnp.complexfloating):  # a real weight would hide a conjugate
                    weights = weights * np.exp(1j * random.uniform(0.3, 1.2, aval.shape))
                self._weights[i] = jnp.asarray(weights, aval.dtype)
        self._traced = Call(self._weighted_sum, example, {}).trace()
        self.check_slopes = shared_jit(lambda *operands: self._verify(operands, wrt, exhaustive=False))
        self.values = shared_jit(self._values)

    def _values(self, *operands: Any) -> ValueComparison:
        traced = Call(lambda *args: bind(self._site.eqn, args), operands, {}).trace()
        return verify_values(traced, [traced.closed + i for i in self._wrt], list(self._weights))

    def _weighted_sum(self, *args: Any, conjugated: bool = False) -> Any:
        results = bind(self._site.eqn, args)
        if conjugated:
            results = list(map(_conjugating_cotangent, results))
        return sum(jnp.sum((weights * results[i]).real) for i, weights in self._weights.items())

    def _verify(self, operands: Sequence[Any], wrt: Sequence[int], **options: Any) -> Verification:
        closed = self._traced.closed
        traced = self._traced.on([*self._traced.values[:closed], *operands])
        return verify_formula(traced, [closed + i for i in wrt], **options)

    def pattern(self, operands: Sequence[Any], wrong: Sequence[int], result: Verification) -> MistakePattern | None:
        """A common mistake that would give exactly these derivatives for the operands at the positions `wrong`."""
        if conjugate := self._conjugate_mistake(operands, wrong[0]):
            return MistakePattern(conjugate)
        compared = self._gradients_to_compare(operands, wrong[0], result)
        if compared is None:
            return None
        by_rule, true = compared
        first = wrong[0]
        for other in true.keys() & wrong[1:]:
            if _are_same(by_rule[first], true[other]) and _are_same(by_rule[other], true[first]):
                names = [custom_argument(self._site.eqn, i) for i in (first, other)]
                return MistakePattern(Mistake.SWAPPED, swapped=names)

        given, right = by_rule[first], true[first]
        if not given.any():
            return MistakePattern(Mistake.MISSING)
        if right.any():
            factor = float(np.vdot(right, given).real / np.vdot(right, right).real)  # by least squares
            if _are_same(given, factor * right):
                return MistakePattern(Mistake.SIGN if abs(factor + 1) < SAME else Mistake.FACTOR, factor)
        if given.ndim >= 2 and _are_same(np.swapaxes(given, -1, -2), right):
            return MistakePattern(Mistake.TRANSPOSED_RESULT)
        if any(self._is_jacobian_product(operands, i, by_rule[i]) for i in wrong if i in by_rule):
            return MistakePattern(Mistake.JACOBIAN_NOT_TRANSPOSED)
        return None

    def _conjugate_mistake(self, operands: Sequence[Any], wrong: int) -> Mistake | None:
        """Where conjugating makes the derivative for an operand right, if it does."""
        has_complex_operand = jnp.iscomplexobj(operands[wrong])
        has_complex_result = any(map(jnp.iscomplexobj, self._weights.values()))
        for mistake, (of_result, of_cotangent) in _CONJUGATES.items():
            if (of_result and not has_complex_operand) or (of_cotangent and not has_complex_result):
                continue

            def corrected(*args: Any, of_result: bool = of_result, of_cotangent: bool = of_cotangent) -> Any:
                args = tuple(map(_conjugating_cotangent if of_result else lambda x: x, args))
                return self._weighted_sum(*args, conjugated=of_cotangent)

            traced = Call(corrected, operands, {}).trace()
            if verify_formula(traced, [traced.closed + wrong]).ok:
                return mistake
        return None

    def _gradients_to_compare(
        self, operands: Sequence[Any], wrong: int, result: Verification
    ) -> tuple[Gradients, Gradients] | None:
        """The rule's gradients and the true ones: whole if they are small, and otherwise at two entries."""
        if sum(operands[i].size for i in self._wrt) <= MAX_EXHAUSTIVE:
            full = self._verify(operands, self._wrt, exhaustive=True)
            by_rule, true = map(np.asarray, full.analytic[0]), map(np.asarray, full.numeric[0])
            return dict(zip(self._wrt, by_rule)), dict(zip(self._wrt, true))
        first = result.leaves[_name(wrong)]
        second = self._verify(operands, [wrong], exhaustive=False, seed=1).leaves[_name(wrong)]
        if first.index == second.index:
            return None  # a single number is always some factor times another
        by_rule, true = [first.analytic, second.analytic], [first.numeric, second.numeric]
        return {wrong: np.array(by_rule)}, {wrong: np.array(true)}

    def _is_jacobian_product(self, operands: Sequence[Any], i: int, by_rule: np.ndarray) -> bool:
        """Whether the rule gave `J @ weights`, where it should have given `J.T @ weights`."""
        (result, weights), *others = self._weights.items()
        if others or not weights.shape == operands[i].shape == by_rule.shape:
            return False
        step = _JACOBIAN_STEP * (float(jnp.abs(operands[i]).mean()) or 1.0)
        call = BoundedFunction(lambda x: bind(self._site.eqn, substituted(operands, [i], [x]))[result], [operands[i]])
        above, above_finished = call(operands[i] + step * weights)
        below, below_finished = call(operands[i] - step * weights)
        if not (above_finished and below_finished):
            return False
        product = (above - below) / (2 * step)
        return bool(np.abs(product - by_rule).max() <= _SAME_PRODUCT * np.abs(by_rule).max())
