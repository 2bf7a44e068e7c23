"""Generated programs, each run plainly and under one checked form, which must behave alike.

A program is a pure function of its family and its seed. To run any range of seeds, from the `tests` folder:

    python -m differential arrays 0 200
    python -m differential nnx 17

| File | Its job |
|---|---|
| `forms.py` | the ways to put a check into a program |
| `arrays.py`, `training.py`, `meshes.py` | the families of programs |
| `train_linen.py`, `train_nnx.py`, `train_equinox.py` | the model and the step for each library |
| `arguments.py`, `blocks.py`, `transforms.py` | the parts that they are drawn from |
| `observe.py`, `compare.py` | what a run did, and how two runs differ |
| `failures.py` | from a seed to its failures |
"""
