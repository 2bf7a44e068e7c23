"""The changes that gradguard makes to JAX itself, each for want of a hook. They last until the process ends.

None of them changes a number that JAX computes. Each file gives its reason in full.

    File                 What changes                                       From when
    cache_keys.py        JAX's caches get two more keys                     JAX and gradguard are both imported
    rounded_scalars.py   two rules that round a constant also report it     `constants.py` in `_jaxpr` is imported
    unseen_trace.py      `jax.set_mesh` works under the logging trace       an eager call is first logged
    array_reads.py       `float(x)` and its like tell that `x` was read     the same, or a `watch` may rewind
    lowering_rules.py    loops, calls and programs are lowered by wrappers  a check is first traced for an accelerator
"""
