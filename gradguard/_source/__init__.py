"""The user's source code: which line an operation came from, and what is written there.

`frames.py` goes from a traceback to the user's line, and asks `files.py` whose code each frame is. `definitions.py`
handles functions that are registered with `gg.extend`, and `cached_lines.py` the wrong lines that JAX's cache can give.
"""
