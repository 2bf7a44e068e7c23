"""The message for a watched run whose devices hold different copies of its state."""

from ..enums import Kind, Severity
from ..evidence.origin import PartedReplicas
from ..finding import Finding
from ..phrases import listed
from ..scalars import number
from .dispatch import to_finding


@to_finding.register
def parted_replicas(found: PartedReplicas) -> Finding:
    if found.is_declared:
        why = "though the sharding says that they are replicated, and JAX shows only the first copy"
        deliberate = "If each device is meant to have its own, as with batch statistics, shard or average them."
    else:
        why = "though they came in equal"
        deliberate = "If the devices are meant to train apart, as in local SGD, nothing is wrong."
    first = "the first" if found.leaves[1:] else found.leaves[0]
    cause = (
        f"The devices hold different copies of {listed(found.leaves)}, {why}. The copies of {first} are about "
        f"{found.gap:.2g} times its norm apart."
    )
    fix = (
        "A gradient is probably not summed over the devices, with jax.lax.psum or pmean. "
        f"gg.audit_step(train_step)(*args) looks for the line. {deliberate}"
    )
    text = "They differ after the first step."
    if found.last_equal is not None:
        text = f"They were last seen to be equal after step {found.last_equal}."
    origin = {"kind": "replicas", "step": found.last_equal, "examples": [], "leaves": list(found.leaves), "text": text}
    details = {"step": found.step, "origin": origin, "gap": number(found.gap)}
    title = f"Step {found.step}: replicas differ"
    return Finding(Kind.DIFFERS, cause, fix, Severity.WARNING, title, leaves=list(found.leaves), details=details)
