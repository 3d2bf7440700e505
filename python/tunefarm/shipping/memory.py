"""Where a model's intermediate tensors lie. Those whose lives do not overlap share a slot of the scratch."""

import math
from collections.abc import Collection, Sequence

from tunefarm.checking.check import numpy_dtype
from tunefarm.ir.graph import VIEWS, Node
from tunefarm.ir.sizes import most

_MOST_WASTE = 16  # A slot takes no tensor that is more times smaller or larger than itself.


def owner(node: Node) -> Node:
    """A reshape is a view of another tensor's memory."""
    return owner(node.inputs[0]) if node.op in VIEWS else node


def slots_of(steps: Sequence[Sequence[Node]], placed: Collection[Node]) -> dict[Node, int]:
    """For each owner that the steps use and that is not `placed`.

    A slot is as large as its largest tensor.
    """
    used = [[each for each in dict.fromkeys(map(owner, step)) if each not in placed] for step in steps]
    last_use = {node: at for at, nodes in enumerate(used) for node in nodes}
    slots: dict[Node, int] = {}
    capacities: list[int] = []
    free: list[int] = []  # The latest first, since that is still in the cache.
    for at, nodes in enumerate(used):
        for node in (each for each in nodes if each not in slots):
            need = most(math.prod(node.shape)) * numpy_dtype(node.dtype).itemsize
            near = [each for each in free if need / _MOST_WASTE <= capacities[each] <= need * _MOST_WASTE]
            if near:
                slot = min(near, key=lambda each: (capacities[each] < need, abs(capacities[each] - need)))
                free.remove(slot)
                slots[node], capacities[slot] = slot, max(capacities[slot], need)
            else:
                slots[node] = len(capacities)
                capacities.append(need)
        free[:0] = [slots[node] for node in nodes if last_use[node] == at]
    return slots
