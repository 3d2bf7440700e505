"""A factor of a contraction, with the windows through which it is read."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from tunefarm.codegen.loops import divisions, volume
from tunefarm.ir import expressions as ir
from tunefarm.ir.dataflow import Stage
from tunefarm.ir.expressions import Buffer, Expr, Load, Op, Point, Var
from tunefarm.ir.interpreter import can_evaluate
from tunefarm.ir.ranges import Linear, at, linear, simplify
from tunefarm.ir.sizes import Size, typical


@dataclass(frozen=True, eq=False)
class Operand:
    """`value` is a function of `coordinates`, listed in the order of the source's layout.

    A coordinate is an axis, or a window: a variable for an index such as 2 * y + ky, as `windows` says.
    """

    value: Expr
    coordinates: tuple[Var, ...]
    windows: Point

    @property
    def inlined(self) -> Expr:
        return at(self.value, self.windows)

    @property
    def axes(self) -> list[Var]:
        return ir.variables(*map(self.index, self.coordinates))

    def index(self, coordinate: Var) -> Expr:
        return self.windows.get(coordinate, coordinate)

    def with_value(self, value: Expr) -> "Operand":
        return replace(self, value=value)


def inline(value: Expr, stages: dict[Buffer, Stage]) -> Expr:
    def inlined(load: Load) -> Expr | None:
        return inline(stages[load.buffer].at(load.args), stages) if load.buffer in stages else None

    return ir.rewrite(value, {Op.LOAD: inlined})


def sole_constant(operand: Operand, constants: Collection[Buffer]) -> Buffer | None:
    """The one array that it reads, if that is constant and it can be worked out once for every size."""
    sources = {each.buffer for each in ir.reads(operand.value)}
    if len(sources) != 1 or not can_evaluate(operand.inlined) or isinstance(volume(operand.axes), Size):
        return None
    return next((each for each in sources if each in constants), None)


def is_window(index: Expr, reduced: Sequence[Var]) -> bool:
    form = linear(index)
    has_fixed_steps = form.is_affine and all(isinstance(step, int) for step in form.terms.values())
    return len(form.terms) > 1 and has_fixed_steps and not set(reduced).isdisjoint(form.terms)


def window_indices(factor: Expr, reduced: Sequence[Var]) -> list[Expr]:
    """The sums such as y + ky, from the outermost. A transposed convolution divides them."""
    found: list[Expr] = []
    for index in (each for load in ir.loads(factor) for each in load.args):
        inner = [each.args[0] for each in divisions([index]) if not set(ir.variables(each)) <= set(reduced)]
        found += [each for each in (index, *inner) if is_window(each, reduced)]
    return found


def _in_terms_of(value: Expr, window: Expr, index: Expr) -> Expr:
    """With the window wherever the index appears, whichever side of a comparison its terms are on."""
    wanted = linear(index)

    def restated(each: Expr) -> Expr | None:
        for sign in (1, -1):
            if not (rest := linear(each).plus(wanted, -sign)).terms:
                return window * sign + rest.constant
        return None

    changes: Point = {}
    for node in ir.nodes(value):
        if node.dtype == ir.INDEX and (new := restated(node)) is not None:
            changes[node] = new
        elif node.op in ir.COMPARISONS and node.args[0].dtype == ir.INDEX:
            difference = restated(node.args[0] - node.args[1])
            changes |= {} if difference is None else {node: ir.binary(node.op, difference, 0)}
    return ir.substitute(value, changes)


def read_operand(factor: Expr, reduced: Sequence[Var], inlined: dict[Buffer, Stage]) -> Operand:
    windows: Point = {}
    for each in window_indices(factor, reduced):
        terms = linear(each).terms
        low, high = Linear(terms).span()
        if all(linear(index).terms != terms for index in windows.values()):
            windows[Var("window", high - low + 1)] = Linear(terms, -low).expression()

    value = factor
    for window, index in windows.items():
        value = _in_terms_of(value, window, index)
    covered = [axis for index in windows.values() for axis in ir.variables(index)]
    if len(set(covered)) < len(covered) or ir.uses(value, *covered):
        value, windows = factor, {}
    largest = sorted(ir.loads(value), key=lambda load: -typical(load.buffer.size))
    return Operand(
        simplify(ir.flatten(inline(value, inlined))), tuple(ir.variables(*largest, value)), windows
    )
