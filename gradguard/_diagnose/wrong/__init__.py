"""Why a derivative disagrees with finite differences.

`blame.py` tries the possible causes in turn, each with a file of its own: a function that a solver calls
(`callbacks.py`), a custom rule (`rules.py`), shards that should be equal (`shards.py`), an index out of bounds
(`indices.py`), a tie at a `where` or a kink (`ties.py`), and a guard with a narrow threshold (`guards.py`). If none
fits, `operations.py` finds the operation, whatever it is.
"""
