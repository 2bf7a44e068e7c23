"""The tricks that affect the whole process, and not just one call. Importing this package does none of them.

In this package:

- `import_hook`: a finder in `sys.meta_path`, until JAX has been imported. `import gradguard` must not import JAX, since
  a script may still set `XLA_FLAGS`. But a part of gradguard has to load before JAX traces anything.
- `exit`: an `atexit` handler, which delivers the report of a script's last step and then has the C library fail the
  exit status. Only if a diagnosis is still inside XLA at that point, it also sets handlers for SIGSEGV and SIGABRT. The
  alternative is to keep someone who pressed Ctrl-C waiting until XLA has finished compiling.
- `fork`: the same for a forked `multiprocessing` worker, which runs no `atexit` handlers, and a hook that makes a
  forked child forget its parent's threads and faults.
- `code_switch`: replaces the `__code__` of a user's function while a fix is tried, since the references to that
  function can't all be found and replaced.
- `interrupts`: replaces the handler for Ctrl-C while `stabilize` repairs a step from inside a callback.
- `memory`: calls glibc's `malloc_trim` between the large operations of a replay, which may otherwise run out of memory.

Elsewhere:

- `jax.clear_caches()` is the only way to make JAX trace the user's jitted step again, as we have no reference to it.
  `gg.configure` calls it when a setting changes the compiled program, and `_delivery/stopping.py` calls it to stop a
  failing loop on an accelerator or on several devices.
- `_delivery/notebook.py` and `_delivery/waiting.py` register handlers with a running IPython shell.
- `_jax/` has the changes to JAX itself, such as wrapped lowering rules and further keys in its caches.
- `_cli/patching/` replaces `jax.grad`, `jax.jit` and their like, for `gradguard run`, the pytest plugin and the
  notebook extension.
"""
