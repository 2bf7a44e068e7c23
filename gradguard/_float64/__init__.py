"""Running a function in 64 bits, whether or not the user has turned them on. `gg.in_float64` is here.

`widen.py` evaluates a jaxpr in 64 bits. `primitive.py` lets that happen inside a 32-bit program, under any
transformation, and `in_float64.py` is the public function around it.
"""
