"""Messages of `gg.compare(fun)`, which compares a function with itself."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..enums import Kind, Phase
from ..evidence.itself import (
    Mismatch,
    NothingCompared,
    RecomputedDifferently,
    RunsDiffer,
    SelfCheck,
    TracesDiffer,
    WaysAgree,
    WaysDisagree,
)
from ..evidence.place import Place
from ..finding import Finding
from ..phrases import at, listed
from ..scalars import show
from .dispatch import to_finding
from .place import at_place


class _WayNames(NamedTuple):
    """A check's title for a failure, and how a sentence says that a value comes from each of its two ways."""

    title: str
    ways: tuple[str, str]


_NAMES = {
    SelfCheck.JIT: _WayNames("jit changes the result", ("eagerly", "under jit")),
    SelfCheck.VMAP: _WayNames("vmap changes the result", ("in a loop", "under vmap")),
    SelfCheck.REMAT: _WayNames("Remat changes the result", ("without jax.checkpoint", "with jax.checkpoint")),
    SelfCheck.SHARDING: _WayNames("Sharding changes the result", ("on one device", "when sharded")),
    SelfCheck.MATMUL_PRECISION: _WayNames(
        "The precision of matrix products changes the result", ("at the highest precision", "at the present one")
    ),
}
_DRAW_WITH_A_KEY = "Draw random numbers with jax.random, from a key that is an argument."


def agreement_note(found: WaysAgree) -> str:
    """The note of a check that has found no difference."""
    noise = ""
    if found.noise:
        more = f" and {len(found.noise) - 1} more" if len(found.noise) > 1 else ""
        noise = f"rounding leaves no digit of {found.noise[0]}{more}"
    if not found.name:
        return noise or "every result is NaN in both runs"
    note = "the results are equal"
    if found.gap:
        note = f"the largest gap is {show(found.gap, 2)}, in {found.name}; the limit is {show(found.allowed, 2)}"
    if noise:
        note = f"{noise}; apart from that, {note}"
    if found.elements_were_equal:
        note += "; the batch's elements were the same, so a rule that mixes them may not show"
    if found.devices:
        note = f"on {found.devices} devices, {note}"
    if found.loops_were_compiled:
        note += "; the eager run was of the traced program, with any loop, branch or shard_map compiled"
    return note if found.is_finite else f"{note}; both runs have NaN or inf in the same places"


def _values(mismatch: Mismatch, ways: tuple[str, str]) -> str:
    name, (first, second) = mismatch.names[0], mismatch.values
    # As many digits as it takes to tell the two apart.
    digits = next((digits for digits in (4, 7) if show(first, digits) != show(second, digits)), 17)
    subject = f"{name[0].upper()}{name[1:]}" if name.startswith("the ") else name
    return f"{subject}{at(mismatch.element)} is {show(first, digits)} {ways[0]}, and {show(second, digits)} {ways[1]}."


def _finding(check: SelfCheck, finding: Finding, mismatch: Mismatch | None, lines: Sequence[Place]) -> Finding:
    finding.details["check"] = check.value
    if mismatch:
        finding.leaves = [name.removeprefix("the gradient of ") for name in mismatch.names if name != "the loss"]
        finding.details["gap"] = mismatch.gap if math.isfinite(mismatch.gap) else None
    at_place(lines[0] if lines else None, finding)
    finding.operation = finding.operation or None  # a whole line has none
    return finding


def _these_lines(lines: Sequence[Place]) -> str:
    return listed(["this line", *(place.frames[0].place for place in lines[1:])])


def _compiler_cause(found: WaysDisagree) -> tuple[list[str], str]:
    """The sentences and the fix for a difference that XLA makes, as far as it is known to."""
    sentences, fix = [], ""
    if found.passes:
        noun = "pass" if len(found.passes) == 1 else "passes"
        sentences.append(f"With XLA's {noun} {listed(found.passes)} disabled, the difference is gone.")
        option = f'"xla_disable_hlo_passes": "{",".join(found.passes)}"'
        fix = (
            "Write it so that it doesn't depend on how each step rounds or overflows. Until then, "
            f"jax.jit(..., compiler_options={{{option}}}) avoids the difference, and may be slower."
        )
    if found.excess_precision:
        sentences.append("XLA keeps a 16-bit value in more bits. If it may not, the difference is gone.")
        fix = (
            "Round with lax.reduce_precision where the rounding is meant, and compute in float32 where it isn't. "
            'jax.jit(..., compiler_options={"xla_allow_excess_precision": False}) rounds everywhere.'
        )
    if found.lines:
        start = "It is also gone" if sentences else "The difference is gone"
        sentences.append(f"{start} if XLA can't merge the operations of {_these_lines(found.lines)} with others.")
        fix = fix or "Write it so that it doesn't depend on how each step rounds or overflows."
    return sentences, fix


def _cause(found: WaysDisagree) -> tuple[list[str], str]:
    lines = _these_lines(found.lines)
    if found.check == SelfCheck.MATMUL_PRECISION:
        if not found.lines:
            return [], 'Run it under jax.default_matmul_precision("highest").'
        return [f"The highest precision on {lines} alone removes the difference."], 'Pass precision="highest" there.'
    if found.arises_in_python:
        cause = "The compiler is not the cause: the Python code does other operations on arrays than on tracers."
        return [cause], "Look for a test of an argument's type, and for NumPy's arithmetic on a NumPy argument."
    if found.is_partitioned:
        cause = f"If each device computes all of {lines}, the difference is gone."
        fix = "Replicate its operands and its result with lax.with_sharding_constraint."
        return [cause], "Compute it in a wider dtype: each device rounds its own share." if found.is_rounding else fix
    if found.is_unreplicated:
        subject = f"The shard_map on {lines}" if found.lines else "A shard_map"
        cause = (
            f"{subject} has check_vma=False, and returns a value that differs between devices where "
            "its specs say that it is replicated. Each device goes on with its own copy."
        )
        return [cause], "Reduce the value with lax.psum or lax.pmean. With check_vma=True, JAX finds such values."
    if found.check == SelfCheck.VMAP and found.lines and not found.is_rounding:
        cause = f"With only {lines} run in a loop, the difference is gone."
        if found.has_rbg_keys:
            why = "Under vmap, an rbg generator draws the whole batch from the first key, and ignores the others."
            return [cause, why], "Use the default generator, threefry2x32, where each element must follow its own key."
        return [cause], "Check how it is batched: its custom_vmap rule, or the vmap_method of its callback."
    return _compiler_cause(found)


@to_finding.register
def ways_disagree(found: WaysDisagree) -> Finding:
    mismatch, (title, ways) = found.mismatch, _NAMES[found.check]
    if found.copies_differ:
        ways = (ways[0], "in one device's copy of the sharded result")
    sentences = [_values(mismatch, ways)]
    if math.isfinite(mismatch.gap):
        sentences.append(
            f"The gap is {show(mismatch.gap, 2)}, and rounding explains at most {show(mismatch.allowed, 2)}."
        )
    if found.is_rounding and mismatch.accurate is not None:
        which = ("first", "second")[mismatch.accurate]
        sentences.append(f"The formula is the same, and a run in 64 bits is closer to the {which} value.")
    causes, fix = _cause(found)
    kind = Kind.INACCURATE if found.is_rounding else Kind.DIFFERS
    finding = Finding(kind, " ".join([*sentences, *causes]), fix, title=title)
    if found.passes:
        finding.details["xla_passes"] = list(found.passes)
    if found.excess_precision:
        finding.details["xla_option"] = "xla_allow_excess_precision"
    return _finding(found.check, finding, mismatch, found.lines)


@to_finding.register
def traces_differ(found: TracesDiffer) -> Finding:
    where = ", which first differs here" if found.place else ""
    code = "the Python code of a custom derivative" if found.in_derivative else "the Python code"
    keeper = "jit and jax.checkpoint keep" if found.in_checkpoint else "jit keeps"
    cause = (
        f"Running {code} again gives another program{where}. "
        f"{_values(found.mismatch, ('from the first trace', 'from the second'))} "
        f"An eager call reads Python's state each time, but {keeper} what it was at the first trace."
    )
    fix = f"Pass what changes as an argument. {_DRAW_WITH_A_KEY}"
    finding = Finding(Kind.DIFFERS, cause, fix, title="The function depends on Python's state")
    return _finding(SelfCheck.JIT, finding, found.mismatch, [found.place] if found.place else [])


@to_finding.register
def nothing_compared(found: NothingCompared) -> Finding:
    cause = f"Every check was skipped. For jit, that is because {found.reason}."
    return Finding(Kind.UNVERIFIED, cause, title="The function could not be compared with itself")


@to_finding.register
def runs_differ(found: RunsDiffer) -> Finding:
    cause = _values(found.mismatch, ("in one run", "in the next, with the same arguments"))
    if found.lines:
        cause += f" With a constant in place of the call on {_these_lines(found.lines)}, the runs are equal."
    cause += " JAX takes such a call to be pure, and may repeat it, merge it with another or leave it out."
    finding = Finding(Kind.DIFFERS, cause, _DRAW_WITH_A_KEY, title="Two runs of the same program differ")
    return _finding(SelfCheck.JIT, finding, found.mismatch, found.lines)


@to_finding.register
def recomputed_differently(found: RecomputedDifferently) -> Finding:
    cause = (
        "This call gives another result each time, and under jax.checkpoint the backward pass makes it again. So the "
        "gradient is not that of the loss that was returned."
    )
    finding = Finding(Kind.DIFFERS, cause, _DRAW_WITH_A_KEY, title=_NAMES[SelfCheck.REMAT].title, phase=Phase.BACKWARD)
    return _finding(SelfCheck.REMAT, finding, None, [found.place])
