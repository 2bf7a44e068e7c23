"""What `gg.watch` does in every step: it tells the state from the batch, measures the results, and keeps both.

Start with `recorder.py`. Throughout, *state* is what a step gets and returns anew, such as parameters, and *data* is
all its other arguments. An *edit* is a leaf of the state that the caller has replaced between two steps.

`roles.py` tells state from data, and `summaries.py` measures a step. `step_history.py` decides how many steps and
snapshots are kept, and `stored.py` copies their arrays to the host. `spikes.py` and `trend.py` notice a loss that jumps
or slowly rises, and `replicas.py` compares the devices' copies of the state.
"""
