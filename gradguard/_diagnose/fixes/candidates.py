"""The changes that may cure a fault, from the one that a maintainer would like best to the broadest.

In plain JAX:

    jax.nn.softplus(x)                  a stable form of the formula
    expm(a, max_squarings=32)           an option of the call
    jnp.sqrt(jnp.where(mask, x, 1))     the operand guarded by a mask that is there already
    sqrt_flat_at_zero(x)                a conventional slope, but only at the singular point
    safe_norm(x)                        a short copy of a safe primitive
    jnp.sqrt(off_zero(x, 1e-14))        a negligible offset at that point
    upcast(x)                           a wider dtype for an operand of 16 bits

With gradguard:

    gg.safe_sqrt(x)                     the operation's remedy, a safe function to call instead
    gg.stabilize(gammainc)(a, x)        a repaired derivative, for the call and then for the functions around it
    gg.in_float64(lambda: a - b)()      64 bits, for the expression and then for the functions around it

A file that imports gradguard gets the safe primitive before any mask or guard, and `gg.stabilize` before an offset.
Nothing here is known to help. Each is a guess that costs one replay, and `prove.py` offers only what that confirms.
"""

import ast
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ... import _ops
from ..._jaxpr.sites import Site
from ..._ops import Remedy
from ..._ops.forms import FINITE_LOG, GUARDS
from ..._report.enums import Phase
from ..._report.evidence.nonfinite import MadeByOperation
from ..._report.evidence.proof import ChangeKind, CodeChange, Judgement, Regression
from ..nonfinite.culprit import Culprit
from .casts import casts
from .operands import flattened_call, masked_operands, offset_operands
from .replacing import calling_instead, plain_version
from .rewrites import Candidate, stable_forms, wrapped_expression, wrapped_functions
from .source.file import SourceFiles
from .source.patterns import receiver
from .source.writing import EditWriter

STABILIZED_LOSS = Candidate(CodeChange(ChangeKind.WRAPPER, "gg.stabilize", "the loss"))


@dataclass
class SearchProgress:
    """How the candidates so far have done in their trials. The search updates it, and the later ones depend on it.

    Attributes:
        is_cured: One is proven, though perhaps not very accurate.
        of_remedy: The judgement of the safe primitive or its copy, if that made the step finite.
    """

    is_cured: bool = False
    of_remedy: Judgement | None = None


class Candidates:
    """The candidates for one failing operation.

    Args:
        first_use: The operation to start from, if an input is to blame.
        lost_epsilon: A sum whose constant is too small for float16. Only a cast before it brings that back.
        has_python_inputs: The operand depends on a Python number or branch. Only arrays are varied in the tests for
            regressions, so those couldn't show that a safe primitive hides a fault.
        spares_value: Only a derivative fails.
    """

    def __init__(
        self,
        sources: SourceFiles,
        culprit: Culprit,
        first_use: Site | None,
        lost_epsilon: Site | None,
        has_python_inputs: bool,
        spares_value: bool,
    ) -> None:
        self._sources, self._culprit, self._lost_epsilon = sources, culprit, lost_epsilon
        self._spares_value = spares_value
        self._has_python_inputs = has_python_inputs
        self._site = culprit.site or first_use
        self._calls = sources.calls_of(self._site) if self._site else []
        self._root_calls = sources.calls_of(culprit.root_site) if culprit.root_site else []

    def in_order(self, progress: SearchProgress, is_finite_in_64_bits: Callable[[], bool]) -> Iterator[Candidate]:
        """Yield the candidates, best first."""
        if self._lost_epsilon:
            yield from casts(self._sources, [self._culprit.root_site, self._lost_epsilon])
        if self._culprit.site:
            yield from stable_forms([*self._calls[:1], *self._root_calls[:1]])
            yield from self._options()
        is_plain = bool(self._calls) and not self._calls[0][0].imports_gradguard
        if is_plain or self._sources.in_packages:
            yield from self._in_plain_jax()
            if self._sources.in_packages or progress.is_cured:
                return
            if progress.of_remedy is None and not self._clamping_is_needless:
                yield from filter(self._is_better_than_wrapping, self._remedy(plain=False))
            yield from self._stabilized()
        else:
            yield from self._with_gradguard(progress)
        # 64 bits are the last resort: they are slow on many GPUs, and can overflow too.
        if self._calls and not progress.is_cured and is_finite_in_64_bits():
            yield from self._widened()
        if progress.of_remedy is None:
            yield from self._remedy(plain=False)  # one that has no edit is still advice

    def _in_plain_jax(self) -> Iterator[Candidate]:
        yield from self._masks(by_factors=False)
        yield from self._guards()
        if not self._clamping_is_needless:
            yield from (candidate for candidate in self._remedy(plain=True) if candidate.edits)
        yield from self._masks(by_factors=True)
        yield from self._offsets()
        yield from self._casts()

    def _with_gradguard(self, progress: SearchProgress) -> Iterator[Candidate]:
        remedies = list(self._remedy(plain=False))
        # A safe logarithm of 0 is finite. That is no cure for a gradient, since it could move a loss that is right.
        moves_loss = self._spares_value and any(each.remedy is _ops.of_primitive("log").remedy for each in remedies)
        if remedies and (self._has_python_inputs or moves_loss):
            yield from self._guards()
        yield from filter(self._is_better_than_wrapping, remedies)
        if progress.of_remedy and progress.of_remedy.regression is Regression.DOMAIN:
            yield from self._guards()
        yield from self._masks(by_factors=False)
        yield from self._masks(by_factors=True)
        yield from self._casts()
        yield from self._stabilized()
        if not progress.is_cured:
            yield from self._offsets()

    @property
    def _clamping_is_needless(self) -> bool:
        """A function that clamps hides the faults of other callers. Where the value is sound, a guard does as much."""
        return self._spares_value and any(stable_forms(self._calls[:1], GUARDS))

    def _masks(self, by_factors: bool) -> Iterator[Candidate]:
        # Any product might be a mask. Trying each pays only if the value is NaN too, or a mask has been seen.
        is_unlikely = by_factors and self._spares_value and not getattr(self._culprit.evidence.origin, "mask", None)
        if self._site and not is_unlikely:
            yield from masked_operands(self._calls, self._site, by_factors)

    def _casts(self) -> Iterator[Candidate]:
        if self._culprit.site:
            yield from casts(self._sources, [self._culprit.root_site, self._culprit.site])

    def _offsets(self) -> Iterator[Candidate]:
        origin = self._culprit.evidence.origin
        if not (self._calls and self._site and isinstance(origin, MadeByOperation)):
            return
        if origin.inside_call:
            is_at_zero = any(each.least == each.largest == 0 for each in origin.inside_call.arguments)
        else:
            is_at_zero = 0 in (*origin.step.values, *(origin.operands.values if origin.operands else ()))
        if is_at_zero or self._sources.in_packages:
            yield from offset_operands(*self._calls[0], self._site)

    def _guards(self) -> Iterator[Candidate]:
        if self._culprit.site is None:
            return
        # A finite logarithm of 0 suits one program, and not all callers of a package.
        for guard in stable_forms(self._calls[:1], GUARDS if self._sources.in_packages else [*GUARDS, FINITE_LOG]):
            yield guard._replace(change=CodeChange(ChangeKind.GUARD, guard.change.name))
        if self._calls and self._spares_value:
            yield from flattened_call(*self._calls[0])

    def _is_better_than_wrapping(self, candidate: Candidate) -> bool:
        """Whether to try a remedy before the wrappers. A safe primitive that has no edit comes after them."""
        is_from_library = candidate.remedy is not None and not _ops.is_built_in(candidate.remedy)
        return bool(candidate.edits) or not self._calls or is_from_library

    def _options(self) -> Iterator[Candidate]:
        if not self._calls or not isinstance(call := self._calls[0][1], ast.Call) or self._culprit.site is None:
            return
        for keyword, value in _ops.called(self._culprit.site).options:
            writer = EditWriter(self._calls[0][0])
            writer.set_keyword(call, keyword, repr(value))
            yield Candidate(CodeChange(ChangeKind.OPTION, f"{keyword}={value!r}"), writer.edits, is_identity=True)

    def _remedy(self, plain: bool) -> Iterator[Candidate]:
        """With `plain`, a safe primitive is replaced by its copy, or left out if it has none."""
        remedy, is_whole = self._remedy_in_package() if self._sources.in_packages else self._remedy_of_call()
        if remedy is None:
            return
        copy = plain_version(remedy) if plain else None
        if plain and copy is None and _ops.is_built_in(remedy):
            return
        is_whole |= bool(self._calls) and isinstance(self._calls[0][1], ast.BinOp | ast.AugAssign)
        edits = calling_instead(*self._calls[0], remedy, is_whole, plain) if self._calls else []
        if edits or is_whole:
            change = (
                CodeChange(ChangeKind.COPY, copy.__name__) if copy else CodeChange(ChangeKind.FUNCTION, remedy.name)
            )
            yield Candidate(change, edits, remedy=remedy)

    def _remedy_of_call(self) -> tuple[Remedy | None, bool]:
        """The remedy, and whether it can replace the whole call. That for the `sqrt` inside `jnp.cov` can't."""
        explanation = self._culprit.explanation
        return (explanation.remedy, explanation.inside is None) if explanation else (None, False)

    def _remedy_in_package(self) -> tuple[Remedy | None, bool]:
        """The same for a package's own line. The explanation is about the user's call of the package."""
        if not self._calls or self._site is None:
            return None, False
        remedies = (match.operation.remedy for match in _ops.matches(self._site))
        remedy = next((each for each in remedies if each and plain_version(each)), None)
        file, node = self._calls[0]
        match node:
            case ast.Call(func=ast.Attribute(attr=method)) if remedy and receiver(file, node):  # as in `x.std()`
                return remedy, remedy.name == f"gg.safe_{method}"
        return remedy, False

    def _stabilized(self) -> Iterator[Candidate]:
        if not self._spares_value:
            return
        if self._calls and self._culprit.site and isinstance(call := self._calls[0][1], ast.Call):
            explanation = self._culprit.explanation
            if explanation is None or explanation.remedy is None or explanation.inside:
                yield wrapped_expression(self._calls[0][0], call, "gg.stabilize")
        yield from wrapped_functions(self._calls, "gg.stabilize")
        yield STABILIZED_LOSS

    def _widened(self) -> Iterator[Candidate]:
        """Put `gg.in_float64` around the expression, and then around the functions that hold it.

        Its results are rounded again. So it has to enclose both the failing operation and the root cause.
        """
        origin, calls = self._culprit.evidence.origin, self._calls
        file, node = calls[0]
        roots = [root for _, root in self._root_calls]
        holds_root = not roots or any(root in set(ast.walk(node)) for root in roots)
        if holds_root and isinstance(node, ast.expr) and isinstance(origin, MadeByOperation):
            overflows = origin.overflowed and origin.phase == Phase.FORWARD
            # A result that is too large would overflow again as it is cast back, so the whole statement is widened.
            whole = getattr(file.statement_of(node), "value", None) if overflows else node
            if isinstance(whole, ast.expr) and file.definitions_around(whole) == file.definitions_around(node):
                yield wrapped_expression(file, whole, "gg.in_float64")
        if roots:
            with_root = {scope for own, root in self._root_calls for scope in own.definitions_around(root)[:1]}
            calls = [(own, call) for own, call in calls if with_root.intersection(own.definitions_around(call)[:1])]
        yield from wrapped_functions(calls, "gg.in_float64")
