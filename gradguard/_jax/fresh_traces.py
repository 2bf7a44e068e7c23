"""Making JAX run a function's Python code again, though it has a trace of it in its caches.

`jit`, `jax.checkpoint` and the loops keep each trace, and no public switch turns that off for one thread.
`jax.clear_caches` and `jax.make_user_context` would make all of the user's functions compile again. But the XLA
metadata in force is part of each cache's key, so a value that was never used misses them all.
"""

import contextlib
import itertools
from typing import Any

from jax.experimental.xla_metadata import set_xla_metadata

_unused = itertools.count()


def tracing_afresh() -> contextlib.AbstractContextManager[Any]:
    """A context in which each function is traced anew, the first time that it is called."""
    return set_xla_metadata(gradguard_trace=str(next(_unused)))
