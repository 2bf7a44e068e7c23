"""The cells of a notebook, whose code Python knows under made-up file names such as `ipykernel_71/3815.py`."""

import os
import re
import sys
from typing import Any


def running_shell() -> Any:
    """The IPython shell that runs this process, in a notebook or a terminal, or None."""
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()


def cell_number(file: str) -> int | None:
    """The 3 of `In[3]`, if a file name is that of a notebook's cell. Otherwise None."""
    shell = running_shell()
    # Before IPython 8.6 there is no such method, and a cell stays under its file's name.
    name_of = getattr(getattr(shell, "compile", None), "format_code_name", None)
    label = name_of(file) if name_of else None
    number = re.fullmatch(r"In ?\[(\d+)\]", label[1]) if label else None
    return int(number[1]) if number else None


def place(file: str, line: int, cell: int | None) -> str:
    """How a report names a line: "model.py:12", or "Cell In[3], line 2"."""
    return f"{os.path.basename(file)}:{line}" if cell is None else f"Cell In[{cell}], line {line}"
