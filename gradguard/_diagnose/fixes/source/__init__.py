"""The user's source as something to edit: its syntax, what its names stand for, and running it with edits in place.

`file.py` parses a file, and `patterns.py` matches expressions in it. `templates.py` writes the new expression,
`writing.py` turns it into edits, and `imports.py` adds the imports that they need. `running.py` runs the edited code.
"""
