"""How to recognise the equations that JAX's own control flow has made.

Under `vmap`, a `cond` with a batched predicate leaves no `cond` in the jaxpr. Both branches run, and `select_n` merges
their results. Only its traceback tells such a `select_n` from one that the user wrote, by the names of JAX's functions
in it, some of which are private.
"""

# The functions in JAX that trace, or batch, a `cond` or a `switch`.
BRANCHING_FUNCTIONS = ("cond", "switch", "_cond", "_switch_internal", "_cond_batching_rule")
