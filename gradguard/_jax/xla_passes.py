"""Which of XLA's passes change a program, and how to compile it without some of them.

No API lists the passes, which differ between backends and releases. But XLA can dump the program after each pass that
has changed it, to a file such as `module_0003.jit_f.0007.simplification.after_algsimp.before_simplify-sorts.txt`.
"""

import os
import re
import tempfile
import uuid
from collections.abc import Sequence
from typing import Any

import jax

# By default XLA may keep a 16-bit result in 32 bits, where the next operation would widen it anyway.
NO_EXCESS_PRECISION = {"xla_allow_excess_precision": False}

# The CPU backend of jax 0.7.2 counts on `algsimp` to remove negative padding, among other things, and can crash the
# process without it. That of 0.12.1 has compiled every program that it was tried on.
ANY_PROGRAM_CAN_SKIP_PASSES = jax.__version_info__ >= (0, 12, 1)

_AFTER_A_PASS = re.compile(r"\.after_([^.]+)\.before_")
# The other passes assign layouts, insert copies and expand what the backend lacks. Without one of those, XLA may abort
# the process, as it does without `cse_barrier_expander`. So only a pass whose name is an optimization's is left out.
_OPTIMIZES = re.compile(r"algsimp$|^cse$|^simplify-|fusion$|folding$|-mover$|merger$|sinking$|^tree.reduction")


def without_passes(names: Sequence[str]) -> dict[str, Any]:
    """The options for `Lowered.compile`. XLA ignores a name that it doesn't know."""
    return {"xla_disable_hlo_passes": ",".join(names)}


def optimizing_passes(lowered: jax.stages.Lowered) -> list[str]:
    """The optimizations that change a program, in the order in which they first do. It is compiled once for this."""
    with tempfile.TemporaryDirectory(prefix="gradguard-") as folder:
        dump = {"xla_dump_to": folder, "xla_dump_hlo_pass_re": ".*", "xla_dump_hlo_as_text": True}
        # A program from the persistent cache isn't dumped, and that cache's key leaves out the options for dumping.
        lowered.compile(dump | without_passes([uuid.uuid4().hex]))
        files = sorted(os.listdir(folder))
    names = dict.fromkeys(match[1] for file in files if (match := _AFTER_A_PASS.search(file)))
    return [name for name in names if _OPTIMIZES.search(name)]
