"""Decides which leaves of a state under `pmap` are meant to be equal on all devices. Nothing declares that there."""

import numpy as np

from ..._jaxpr.finiteness import to_host
from ..history.flat import is_real_float
from .history_replay import HistoryReplay
from .loss_graph import LossGraph


def leaves_meant_to_be_equal(replay: HistoryReplay) -> list[int]:
    """The parameters that gradients train, if all of them came in equal.

    Other leaves, such as batch statistics, may be each device's own. So is everything in an ensemble, whose parameters
    come in unequal, and in a sweep, where each device trains with a number of its own, such as a learning rate.
    """
    if replay.past.first_state is None:
        return []
    state = [leaf.get() for leaf in replay.past.first_state]
    graph = LossGraph(replay, 0, state)
    if not any(outer.name == "shard_map" for node in graph.graph.nodes for outer in node.site.lineage):
        return []
    trained = graph.trained
    data = [leaf.get() for leaf in replay.records[0].data if not leaf.is_lost]
    read = [state[i] for i in graph.read_by_updates(trained)]
    numbers = [leaf for leaf in [*read, *data] if is_real_float(leaf) and np.ndim(leaf) == 1]
    arrays = map(to_host, [*numbers, *(state[i] for i in trained)])
    return trained if all(array.ndim and (array == array[:1]).all() for array in arrays) else []
