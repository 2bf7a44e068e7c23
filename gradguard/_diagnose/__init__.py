"""From a program and its arguments to findings. One file for each kind of fault."""
