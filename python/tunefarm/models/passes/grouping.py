"""Decides which nodes share a kernel.

A contraction takes the element-wise work after it, and reads through the transposes and casts before it.
Any other node joins its users' kernel if they all have the same one. So a layer norm, a softmax or a GELU
is one kernel however it was spelt, as attention is, and each kernel has one output.
"""

from collections import Counter, defaultdict
from typing import Any

from tunefarm.ir.graph import CONTRACTIONS, ELEMENTWISE, REDUCTIONS, VIEWS, Graph, Node, number
from tunefarm.ir.sizes import most
from tunefarm.tvm_api.graph_kernels import Group

_MOVES = {"reshape", "permute_dims", "slice"}
_FUSIBLE = ELEMENTWISE | REDUCTIONS | _MOVES | {"concat", "take", "gather", "broadcast_to", "nn.pad", "widen"}
_FUSIBLE |= {"nn.softmax", "pool", "extremes", "arange", "sizes"}
_MOST_NODES = 32
_SHORTEST_ROW = 16

Users = dict[Node, list[Node | None]]


def find_groups(graph: Graph) -> list[Group]:
    nodes, users = [node for node in graph.nodes() if node.op not in ("input", "constant")], graph.users()
    order = {node: place for place, node in enumerate(nodes)}
    members: dict[Node, list[Node]] = {}  # By the last of them.
    taken: set[Node] = set()
    for node in reversed(nodes):
        if node.op in CONTRACTIONS:
            run = _epilogue(node, users, order, taken)
            taken.update(run)
            members[run[-1]] = run
    for run in members.values():
        run += [each for operand in run[0].inputs for each in _prologue(operand, taken)]
    read_through = {each for run in members.values() for each in run} - taken

    last_of: dict[Node | None, Node] = {}
    for node in reversed(nodes):
        if node in taken:
            continue
        lasts = {last_of.get(user) for user in users[node]}
        last = lasts.pop() if len(lasts) == 1 and node.op in _FUSIBLE else None
        if last is None or len(members[last]) >= _MOST_NODES:
            last = node
        members.setdefault(last, []).append(node)
        if last.op in _FUSIBLE and last.op != "reshape" and node not in read_through:
            last_of[node] = last

    _join_attention(members, users)
    runs = [sorted(set(run), key=order.__getitem__) for run in members.values()]
    return _named(_needed(graph, [part for run in runs for part in _without_views(run)], order))


def _join_attention(members: dict[Node, list[Node]], users: Users) -> None:
    """A softmax between two matmuls shares their kernel, which then never stores the scores."""

    def only_source(node: Node) -> list[Node]:
        """The lasts of the runs that end in `node`, back to the first that is no view."""
        if node not in members or len(users[node]) != 1:
            return []
        return (
            [node, *only_source(node.inputs[0])]
            if members[node] == [node] and node.op == "reshape"
            else [node]
        )

    for run in list(members.values()):
        weights = only_source(run[0].inputs[0]) if run[0].op == "matmul" else []
        softmax = members[weights[-1]] if weights else []
        if not any(node.op == "nn.softmax" and node.attrs["axis"] in (-1, node.rank - 1) for node in softmax):
            continue
        for each in _outside(softmax):
            if (scores := only_source(each)) and members[scores[-1]][0].op == "matmul":
                run += [node for last in (*weights, *scores) for node in members.pop(last)]
                break


def _epilogue(node: Node, users: Users, order: dict[Node, int], taken: set[Node]) -> list[Node]:
    """The longest run that maps each sum to one element, and whose other values nothing else uses."""
    run, best = [node], [node]
    while len(run) < _MOST_NODES:
        waiting = {user for each in run for user in users[each]}.difference(run)
        if None in waiting:
            break
        step = min(filter(None, waiting), key=order.__getitem__)
        # Keys are integers, which a task's check compares exactly, though sums differ in their rounding.
        if step in taken or step.size != node.size or step.op == "order_key":
            break
        if step.op not in ELEMENTWISE:
            is_read_through = all(user and user.op in CONTRACTIONS for user in users[step])
            if step.op not in ("reshape", "permute_dims") or is_read_through or len(waiting) > 1:
                break
            if step.op == "permute_dims" and _interleaves(step):
                break
        run.append(step)
        if step.op != "reshape" and all(user in run for each in run[:-1] for user in users[each]):
            best = list(run)
    return best


def _interleaves(node: Node) -> bool:
    """Whether a transpose ends in rows so short that a contraction would store single elements."""
    return bool(node.attrs["axes"][-1] != node.rank - 1 and most(node.shape[-1]) < _SHORTEST_ROW)


def _prologue(node: Node, taken: set[Node]) -> list[Node]:
    """Several contractions may each repeat these, which cost nothing where the operand is read."""
    if node in taken:
        return []
    is_centring = node.op == "subtract" and node.inputs[0].op == "widen"
    if node.op == "reshape":  # One that only splits axes keeps the indices simple.
        is_move = _long_axes(node) >= _long_axes(node.inputs[0]) and node.inputs[0].op == "slice"
    else:
        is_move = node.op in _MOVES
    if not (is_move or is_centring or node.op in ("nn.pad", "widen")):
        return []
    return [node, *_prologue(node.inputs[0], taken)]


def _long_axes(node: Node) -> int:
    return sum(extent != 1 for extent in node.shape)


def _without_views(run: list[Node]) -> list[list[Node]]:
    """A reshape of a stored tensor is a view, and needs no kernel."""
    views = [node for node in run[:-1] if node.op == "reshape" and node.inputs[0] not in run]
    return [*([view] for view in views), [node for node in run if node not in views]]


def _needed(graph: Graph, runs: list[list[Node]], order: dict[Node, int]) -> list[list[Node]]:
    """Without the runs that were only read through."""
    wanted, kept = set(graph.outputs), []
    for run in sorted(runs, key=lambda run: -order[run[-1]]):
        if run[-1] in wanted:
            wanted.remove(run[-1])
            wanted.update(each for node in run for each in node.inputs if each not in run)
            kept.append(run)
    return kept[::-1]


def _named(runs: list[list[Node]]) -> list[Group]:
    """Runs of one structure share a function. A number is compiled into it if they all agree on it."""
    alike: dict[Any, list[list[Node]]] = defaultdict(list)
    for run in runs:
        alike[_structure(run)].append(run)
    groups: dict[Node, Group] = {}
    counts: Counter[str] = Counter()
    for first, *others in alike.values():
        if first[-1].op in VIEWS:
            groups.update((run[-1], Group(run)) for run in (first, *others))
            continue
        columns = zip(*(_outside(run) for run in (first, *others)), strict=True)
        inlined = [_is_number(each[0], first) and len({_bytes(n) for n in each}) == 1 for each in columns]
        words = dict.fromkeys(
            node.op.rpartition(".")[2] for node in first if node.op not in ("reshape", "widen")
        )
        stem = "_".join(list(words)[:4]) or "widen"
        name, counts[stem] = f"{stem}_{counts[stem] + 1}", counts[stem] + 1
        for run in (first, *others):
            parameters = [each for each, skip in zip(_outside(run), inlined, strict=True) if not skip]
            groups[run[-1]] = Group(run, parameters, name)
    return [groups[run[-1]] for run in runs]


def _outside(run: list[Node]) -> list[Node]:
    return list(dict.fromkeys(each for node in run for each in node.inputs if each not in run))


def _structure(run: list[Node]) -> Any:
    outside = _outside(run)
    places = {node: place for place, node in enumerate([*outside, *run])}
    steps = tuple((node.operation, *(places[each] for each in node.inputs)) for node in run)
    return steps, tuple((each.shape, each.dtype, each.is_constant) for each in outside)


def _is_number(node: Node, run: list[Node]) -> bool:
    """TVM would take a product with 0 for 0, even with NaN, and refuses to divide by 0."""
    if (
        not node.is_constant
        or node.rank
        or node.dtype not in ("float32", "float64", "int32", "int64", "uint8", "int8")
    ):
        return False
    users = [user.op for user in run if node in user.inputs]
    is_folded = number(node) == 0 and not set(users).isdisjoint(
        ("multiply", "divide", "floor_divide", "fmod")
    )
    return not is_folded and all(each in ELEMENTWISE or each == "nn.pad" for each in users)


def _bytes(node: Node) -> bytes:
    return bytes(node.data.tobytes())
