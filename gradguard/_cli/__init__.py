"""The command line, the pytest plugin and the notebook extension. None imports JAX before the user's code does.

`main.py` parses the arguments of the commands. `patching/` adds the checks to the user's code, for `run.py`,
`pytest_plugin.py` and `extension.py` alike. `step_search/` finds a script's train step, for `audit.py`.
"""

from .main import main

__all__ = ["main"]
