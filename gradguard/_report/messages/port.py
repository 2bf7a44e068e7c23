"""Messages for a JAX model that isn't the PyTorch model it was ported from."""

from collections.abc import Sequence
from typing import NamedTuple

from ..enums import Kind, Phase, Severity
from ..evidence.port import (
    Convention,
    ConventionDiffers,
    Difference,
    DrawsRandomly,
    LocatedInPort,
    OtherConjugate,
    OtherStatistics,
    RoundedTables,
    WeightFault,
    WeightsDiffer,
)
from ..finding import Finding
from ..phrases import counted, listed
from ..scalars import number
from .compare import gap_in_words, stored_counterpart
from .dispatch import to_finding
from .place import at_place

_GELUS = {"exact": "exact form", "tanh": "tanh approximation", "sigmoid": "sigmoid approximation"}
_PAIRS = {"halves": "each entry with its partner in the other half", "neighbours": "neighbouring entries"}
_GATES = {"i": "input", "f": "forget", "g": "cell", "o": "output", "r": "reset", "z": "update", "n": "new"}
_KINKS = (
    Convention.ABS_AT_ZERO,
    Convention.RELU_AT_ZERO,
    Convention.CLAMP_AT_BOUND,
    Convention.NORM_AT_ZERO,
    Convention.PADDING_INDEX,
    Convention.TIED_MAXIMUM,
)


class _ConventionWords(NamedTuple):
    subject: str
    cause: str
    fix: str


def weights_note(leaves: int, tensors: int, left_over: int) -> str:
    note = f"{counted(leaves, 'array')} of the candidate paired with {tensors} of PyTorch"
    return f"{note}, and {left_over} with a gradient left over" if left_over else note


def _words(difference: Difference) -> _ConventionWords:
    convention, theirs, own = difference
    match convention:
        case Convention.GELU:
            fix = f"Use jax.nn.gelu(x, approximate={theirs == 'tanh'})."
            return _ConventionWords(
                "form of GELU", f"This is GELU's {_GELUS[own]}, and PyTorch has the {_GELUS[theirs]}.", fix
            )
        case Convention.EPSILON:
            cause = f"The epsilon is {own:.8g} here and {theirs:.8g} in PyTorch."
            return _ConventionWords("epsilon", cause, f"Use an epsilon of {theirs:.8g}.")
        case Convention.EPSILON_OUTSIDE:
            cause = "The epsilon is added to the root here, and under the root in PyTorch."
            return _ConventionWords("place for the epsilon", cause, "Divide by sqrt(variance + epsilon).")
        case Convention.VARIANCE:
            count = lambda ddof: f"n - {ddof}" if ddof else "n"
            cause = f"The variance is divided by {count(own)} here and by {count(theirs)} in PyTorch."
            return _ConventionWords("variance", cause, f"Use ddof={theirs}.")
        case Convention.BATCH_STATISTICS:
            whose = lambda of_batch: "the batch's statistics" if of_batch else "its running statistics"
            mode, other = ("training", "eval") if theirs else ("evaluation", "train")
            cause = f"This normalisation uses {whose(own)}. PyTorch's uses {whose(theirs)}, as in {mode} mode."
            return _ConventionWords(
                "mode", cause, f"Put both in the same mode. PyTorch's model.{other}() does what the port does."
            )
        case Convention.PADDING:
            cause = f'The padding is {list(own[1])} here, as for "{own[0]}", and {list(theirs)} in PyTorch.'
            if own[1] == theirs:
                cause = "PyTorch keeps a last window that reaches past the end, as `ceil_mode` asks, and this doesn't."
                return _ConventionWords("padding", cause, "Pad the end of each axis.")
            is_longer = any(sum(right) - sum(used) > 1 for right, used in zip(theirs, own[1]))
            crop = " If PyTorch crops the result, do that too." if is_longer else ""
            return _ConventionWords("padding", cause, f"Give the padding as numbers: {theirs}.{crop}")
        case Convention.PADDING_COUNTS:
            cause = f"The padding counts in {'the port' if own else 'PyTorch'}'s average, and not in the other."
            return _ConventionWords("count in an average", cause, f"Use count_include_pad={theirs}.")
        case Convention.BORDER:
            cause = f'The border is filled as by the mode "{own}" here, and as by "{theirs}" in PyTorch.'
            return _ConventionWords("padding", cause, f'Pad with jnp.pad(..., mode="{theirs}").')
        case Convention.KERNEL_FLIP:
            fix = "Reverse the kernel's spatial axes when you carry it over."
            return _ConventionWords(
                "direction of the kernel", "The kernel is applied mirrored, against PyTorch's.", fix
            )
        case Convention.RESIZING:
            fix = "jax.image.resize has no option for that. Use jax.image.scale_and_translate, or index the pixels."
            return _ConventionWords("grid for resizing", f"This resizes by {own}, and PyTorch by {theirs}.", fix)
        case Convention.ANTIALIASING:
            return _ConventionWords(
                "filter for resizing", "This antialiases, and PyTorch doesn't.", "Use antialias=False."
            )
        case Convention.CUBIC_KERNEL:
            cause = f"JAX's cubic kernel has a = {own}, and PyTorch's {theirs}. They also treat the border differently."
            fix = "jax.image.resize has no option for that. PyTorch's antialias=True gives what the port does."
            return _ConventionWords("cubic kernel", cause, fix)
        case Convention.REPEATING:
            cause = f"This repeats {own}, and PyTorch {theirs}."
            return _ConventionWords("order of repeats", cause, f"Use jnp.{'repeat' if own == 'the whole' else 'tile'}.")
        case Convention.PADDING_INDEX:
            cause = f"Row {theirs} of this embedding gets a gradient. In PyTorch it is the padding_idx, and gets none."
            fix = f"Use table.at[{theirs}].set(jax.lax.stop_gradient(table[{theirs}])) in place of the table."
            return _ConventionWords("gradient for padding", cause, fix)
        case Convention.GATE_ORDER:
            gates = lambda letters: ", ".join(_GATES[letter] for letter in letters)
            cause = f"The weights' blocks are used as the gates {gates(own)}. In PyTorch they are {gates(theirs)}."
            return _ConventionWords(
                "order of the gates",
                cause,
                "Take the gates in PyTorch's order, or reorder the blocks when you carry them over.",
            )
        case Convention.FORGET_BIAS:
            fix = "Leave that out, or subtract 1 from that gate's bias when you carry it over."
            return _ConventionWords("forget gate", "1 is added to the forget gate here, and not in PyTorch.", fix)
        case Convention.UPDATE_GATE:
            cause = "The update gate weighs the new state here, and the old one in PyTorch."
            return _ConventionWords("update gate", cause, "Use (1 - z) * new + z * old.")
        case Convention.SPLIT_ORDER:
            cause = f"Where PyTorch uses the parts {list(theirs)} of this split, the port uses {list(own)}."
            return _ConventionWords("order of a split's parts", cause, "Take the parts in PyTorch's order.")
        case Convention.FLATTENING:
            cause = "The features are flattened with the channels last here, and with the channels first in PyTorch."
            fix = "Move the channels to axis 1 first, or reorder the next layer's weights when you carry them over."
            return _ConventionWords("order of flattened features", cause, fix)
        case Convention.ROTARY:
            cause = f"The rotation pairs {_PAIRS[own]} here. PyTorch's pairs {_PAIRS[theirs]}."
            return _ConventionWords(
                "rotary layout",
                cause,
                "Pair them as PyTorch does, or reorder each head's query and key weights when you carry them over.",
            )
        case Convention.TIED_MAXIMUM:
            cause = "Several entries are tied. JAX splits the gradient among them, and PyTorch gives it to one."
            return _ConventionWords(
                "gradient at a tie", cause, "Pick the entry by its index, with jnp.argmax and jnp.take_along_axis."
            )
    what, fix = {
        Convention.ABS_AT_ZERO: ("The absolute value is taken of an exact 0", "Use x * jnp.sign(x)."),
        Convention.RELU_AT_ZERO: (
            "An entry is exactly 0",
            f"Use jnp.where(x > 0, x, {f'{theirs:g} * x' if theirs else 0}).",
        ),
        Convention.CLAMP_AT_BOUND: (
            "An entry lies exactly on a bound",
            "Use jnp.where(x <{0} low, low, jnp.where(x >{0} high, high, x)).".format("" if theirs else "="),
        ),
        Convention.NORM_AT_ZERO: ("The norm is taken of a vector of zeros", "Use gg.safe_norm."),
    }[convention]
    slope = "NaN" if own != own else f"{own:g}"
    return _ConventionWords(
        "slope at a kink", f"{what}. The slope there is {slope} in JAX and {theirs:g} in PyTorch.", fix
    )


def _located(finding: Finding, found: LocatedInPort) -> Finding:
    finding.details |= stored_counterpart(found.counterpart, found.sources)
    if found.place is None:
        finding.details["located"] = False
    return at_place(found.place, finding)


@to_finding.register
def convention_differs(found: ConventionDiffers) -> Finding:
    words = list(map(_words, found.differences))
    is_kink = found.differences[0].convention in _KINKS
    sentences = [each.cause for each in words]
    if found.modules > 1:
        sentences.append(f"That is so for {found.modules} of PyTorch's modules.")
    if found.has_other_values:
        sentences.append("The values are those of this line's first call. Later calls have others.")
    sentences.append(f"In 64 bits, {gap_in_words(found.gap)}.")
    tried = (
        f"this and the {'other finding' if found.others == 1 else f'{found.others} other findings'}"
        if found.others
        else "this"
    )
    if found.explains_all:
        sentences.append(f"With PyTorch changed to match the port in {tried}, all results agree.")
    else:
        sentences.append("With PyTorch changed to match the port, this line agrees. Something else still differs.")
    title = f"The port has another {listed([each.subject for each in words])} than PyTorch"
    finding = Finding(Kind.DIFFERS, " ".join(sentences), " ".join(each.fix for each in words), title=title)
    finding.phase, finding.leaves = Phase.BACKWARD if is_kink else Phase.FORWARD, [found.gap.name]
    conventions = [difference.convention.name.lower() for difference in found.differences]
    finding.details = {
        "gap": number(found.gap.gap),
        "confirmed": True,
        "pattern": "convention",
        "conventions": conventions,
    }
    if patch := found.patch:
        how = "Tried with that value in place" if patch.is_at_definition else "Replayed with this edit"
        finding.fix += f" {how}, the difference is gone."
        finding.details["diff"] = list(patch.diff)
        if patch.edits:
            finding.details["edits"] = [edit.to_dict() for edit in patch.edits]
    return _located(finding, found)


def _verb(names: Sequence[str], singular: str, plural: str) -> str:
    return f"{listed(names)} {singular if len(names) == 1 else plural}"


def _not_carried(found: WeightsDiffer) -> str:
    sentences = []
    if found.tensors:
        sentences.append(f"The port doesn't use the values of PyTorch's {listed(found.tensors)}.")
    if found.leaves:
        sentences.append(f"Its {_verb(found.leaves, 'has', 'have')} no counterpart there.")
    if not found.is_confirmed:
        return " ".join([*sentences, "The first value without a twin comes from such a weight. No trial confirmed it."])
    also = " and the other findings' conventions matched" if found.needs_conventions else ""
    trial = "given the port's values" if found.leaves else "left out of PyTorch too"
    return " ".join([*sentences, f"With those weights {trial}{also}, the outputs agree."])


@to_finding.register
def weights_differ(found: WeightsDiffer) -> Finding:
    leaves, tensors = found.leaves, found.tensors
    more = f" The same holds for {counted(found.further, 'further weight')}." if found.further else ""
    match found.fault:
        case WeightFault.NOT_CARRIED:
            title, cause = "A weight was not carried over", _not_carried(found)
            fix = "Copy it from PyTorch's state_dict(), which has the buffers too, and use it here."
        case WeightFault.DERIVED:
            title = "Some weights are not PyTorch's, though the outputs agree"
            cause = (
                f"Only the port has the values of {listed(leaves)}, and only PyTorch those of {listed(tensors)}. So "
                "one side's seem to be computed from the other's, as when a scale is folded in. Their gradients "
                "were not compared, and training would move the two models apart."
            )
            fix = "To train as PyTorch does, keep its weights and compute the others from them in the loss."
        case WeightFault.TRAINED_IN_JAX:
            title = "A weight is trained only in JAX"
            theirs = (
                f"PyTorch's {_verb(tensors, 'is', 'are')} frozen or a buffer"
                if tensors
                else "PyTorch has no such weight"
            )
            cause = f"{_verb(leaves, 'gets', 'get')} a gradient, but {theirs}."
            fix = "Keep it out of the differentiated argument, or pass it through jax.lax.stop_gradient."
        case WeightFault.TRAINED_IN_TORCH:
            title = "A weight is trained only in PyTorch"
            own = (
                f"the port's {_verb(leaves, 'is', 'are')} not differentiated"
                if leaves
                else "no array of the port with its values does"
            )
            cause = f"PyTorch's {_verb(tensors, 'gets', 'get')} a gradient, but {own}."
            fix = "Make it a parameter of the port."
        case WeightFault.TIED_IN_TORCH:
            title = "A weight is tied only in PyTorch"
            cause = (
                f"The port holds PyTorch's {listed(tensors)} more than once, in {listed(leaves)}. PyTorch's gradient "
                f"is the sum of those of the copies, which training would move apart.{more}"
            )
            fix = "Keep one copy, and use it in each place."
        case WeightFault.TIED_IN_JAX:
            title = "A weight is tied only in JAX"
            cause = (
                f"The port uses {listed(leaves)} for each of PyTorch's {listed(tensors)}. Those are separate weights "
                f"that are equal for now. The port's gradient is the sum of theirs.{more}"
            )
            fix = "Give each use a copy of its own."
    finding = Finding(Kind.DIFFERS, cause, fix, title=title, leaves=list(leaves))
    if found.fault is WeightFault.DERIVED:
        finding.severity = Severity.WARNING
    pattern = found.fault.name.lower()
    finding.details = {"confirmed": found.is_confirmed, "pattern": pattern, "reference_weights": list(tensors)}
    return _located(finding, found)


@to_finding.register
def draws_randomly(found: DrawsRandomly) -> Finding:
    kind, severity = Kind.DIFFERS, Severity.ERROR
    outcome = "all results agree" if found.agree_without else "they still differ"
    if found.in_jax and found.in_torch:
        title, severity = "Both models draw random numbers", Severity.WARNING
        cause, trial = "The frameworks never draw the same ones.", "With every draw held at one number"
        if found.is_held and found.counts[0] != found.counts[1]:
            cause += " The port draws {} and PyTorch {}, so check their shapes.".format(*found.counts)
        fix = "To compare exactly, switch dropout off in both, and pass other random numbers in as arguments."
    elif found.in_torch:
        title, trial = "Only PyTorch has dropout or other randomness on", "With those taken out"
        cause = f"PyTorch draws random numbers{' after this line' if found.place else ''}, and the port doesn't."
        fix = "Call the module's eval(), or draw in the port too." if found.is_training else "Draw in the port too."
    else:
        title, fix = "Only the port has dropout or other randomness on", "Switch it off in the port, or on in PyTorch."
        cause = "The port draws random numbers here, and PyTorch doesn't."
        trial = "With its dropout in training mode and every draw held at one number"
    if found.is_held or found.agree_without:
        cause += f" {trial}, {outcome}."
    else:
        cause += " Such draws can't be made the same on both sides, so the rest was not compared."
        if found.in_jax and found.in_torch:
            kind, severity = Kind.UNVERIFIED, Severity.ERROR
    finding = Finding(kind, cause, fix, severity, title, details={"confirmed": True, "pattern": "random"})
    return _located(finding, found)


@to_finding.register
def rounded_tables(found: RoundedTables) -> Finding:
    cause = (
        f"In 64 bits, {gap_in_words(found.gap)}. PyTorch has computed {listed(found.tensors)} in its own dtype, and "
        "the port doesn't hold those values. Their errors may explain the gap, but so may a slip that is this small."
    )
    fix = "To compare exactly, carry such tables over to the port."
    finding = Finding(Kind.DIFFERS, cause, fix, Severity.WARNING, "The models agree only as far as PyTorch's tables do")
    finding.details = {"gap": number(found.gap.gap), "confirmed": False, "pattern": "tables"}
    return _located(finding, found)


@to_finding.register
def other_statistics(found: OtherStatistics) -> Finding:
    causes, fixes = [f"After the call, {_verb(found.leaves, 'differs', 'differ')} from PyTorch's buffers."], []
    if found.momentum:
        own, theirs = found.momentum
        causes.append(f"The port keeps {own:.6g} of the old value, and PyTorch {theirs:.6g}.")
        fixes.append(
            f"Use momentum={theirs:.6g}: Flax and Equinox count the old value's share, and PyTorch the new one's."
        )
    if found.is_biased:
        causes.append("The port's variance is divided by n, and PyTorch's running one by n - 1.")
        fixes.append("Flax has no option for the variance. Its gap shrinks as the batch grows.")
    finding = Finding(Kind.DIFFERS, " ".join(causes), " ".join(fixes), Severity.WARNING, leaves=list(found.leaves))
    finding.title = "The running statistics are updated in another way"
    finding.details = {"confirmed": bool(fixes), "pattern": "statistics"}
    return _located(finding, found)


@to_finding.register
def other_conjugate(found: OtherConjugate) -> Finding:
    return Finding(
        Kind.DIFFERS,
        "JAX defines a complex gradient as the conjugate of PyTorch's. "
        f"Conjugated, {_verb(found.results, 'agrees', 'agree')}.",
        "To descend, apply jnp.conj to the gradients before the optimizer gets them. The loss needs no change.",
        Severity.WARNING,
        title="The complex gradients are the conjugates of PyTorch's",
        phase=Phase.BACKWARD,
        leaves=list(found.results),
        details={"confirmed": True, "pattern": "convention", "conventions": ["conjugate"], "located": False},
    )
