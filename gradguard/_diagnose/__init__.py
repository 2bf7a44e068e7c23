"""From a program and its arguments to evidence. `pipeline.py` says what runs when; each kind of fault has a folder."""
