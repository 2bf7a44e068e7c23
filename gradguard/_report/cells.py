"""The cells of a notebook, whose code Python knows under made-up file names such as `ipykernel_71/3815.py`."""

import os
import re
import sys
from typing import Any


def running_shell() -> Any:
    """IPython's, in a notebook or a terminal, or None."""
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()


def cell_number(file: str) -> int | None:
    """The execution count of the cell that a file name stands for, if it does."""
    shell = running_shell()
    # Before IPython 8.6 there is no such method, and a cell stays under its file's name.
    name_of = getattr(getattr(shell, "compile", None), "format_code_name", None)
    label = name_of(file) if name_of else None
    number = re.fullmatch(r"In ?\[(\d+)\]", label[1]) if label else None
    return int(number[1]) if number else None


def place(file: str, line: int, cell: int | None) -> str:
    return f"{os.path.basename(file)}:{line}" if cell is None else f"Cell In[{cell}], line {line}"
