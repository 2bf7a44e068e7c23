"""Runs the Python blocks of a Markdown page as one script, in a temporary folder."""

import os
import re
import runpy
import sys
import tempfile
from pathlib import Path

code = "\n".join(re.findall(r"^```python\n(.*?)^```", Path(sys.argv[1]).read_text(), re.MULTILINE | re.DOTALL))
with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    Path("train.py").write_text(code)
    runpy.run_path(os.path.abspath("train.py"), run_name="__main__")
