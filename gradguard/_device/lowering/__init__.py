"""How a program's tripwires are lowered, so that a healthy step on an accelerator waits for the host only once.

- `hoist` moves them out of loops, branches and nested functions, with `collect` saying what a loop keeps for them.
- `cold_branch` emits one conditional for all of them.
- `ordering` makes the parameters' update come after that conditional.
"""
