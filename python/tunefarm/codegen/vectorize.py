"""Turns a scalar expression into vector code."""

import operator
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping
from copy import copy
from functools import reduce
from itertools import chain, pairwise

from tunefarm.codegen import costs
from tunefarm.codegen.cpu import Cpu
from tunefarm.codegen.vector_math import expand
from tunefarm.codegen.vectors import lane_mask, lanes_of
from tunefarm.ir import expressions as ir
from tunefarm.ir.expressions import Buffer, Const, Expr, Op, Point, Read, Var
from tunefarm.ir.ranges import at, bounds, is_inside, linear, may_fault, may_trap, simplify, stride
from tunefarm.ir.sizes import Extent, fixed, least, smaller
from tunefarm.ir.statements import Body


def vectorize(body: Body, value: Expr, lane: Var, cpu: Cpu, known: Mapping[Expr, Expr] | None = None) -> Expr:
    """`value` for each `lane` in range(lane.extent), as one vector. Temporaries are written to `body`.

    The extent may be a run-time size of at least 1. Several registers' worth of lanes is fine, and
    interleaves their work. `known` gives the vectors that stand for some of the subexpressions. Memory is
    read only where the scalar expression would read it, or elsewhere inside the same buffer.
    """
    return vectorize_all(body, [value], lane, cpu, known)[0]


def vectorize_all(
    body: Body, values: list[Expr], lane: Var, cpu: Cpu, known: Mapping[Expr, Expr] | None = None
) -> list[Expr]:
    """As `vectorize`, computing once what the values share."""
    names = {old: Var("known", dtype=old.dtype) for old in known or {}}
    vectors: dict[Expr, Expr] = {names[old]: body.let(new) for old, new in (known or {}).items()}
    only_lane = {lane: 0} if lane.extent == 1 else {}
    values = [simplify(ir.flatten(ir.substitute(value, {**names, **only_lane}))) for value in values]
    if (tail := lane_mask(count := lane.extent)) is not None:
        whole = Var("lane", lanes_of(count))
        values, lane = [ir.substitute(value, {lane: whole}) for value in values], whole
    vectorizer = _Vectorizer(body, cpu, lane, vectors, values, count, tail)
    return [ir.broadcast(vectorizer.value(value), vectorizer.lanes) for value in values]


def _fits_int32(index: Expr) -> bool:
    return all(
        node.dtype == ir.INDEX and not isinstance(node, Read) and max(map(abs, bounds(node))) < 2**31
        for node in ir.nodes(index)
    )


def _conjuncts(condition: Expr) -> list[Expr]:
    if condition.op is not Op.AND:
        return [condition]
    return [each for side in condition.args for each in _conjuncts(side)]


def _covering(steps: list[int], width: int) -> Iterator[range]:
    """Loads that cover the sorted steps. None goes beyond the ends of a run of nearby ones."""
    gaps = [n for n in range(1, len(steps)) if steps[n] - steps[n - 1] > costs.LARGEST_SHUFFLED_STRIDE]
    for first, end in pairwise([0, *gaps, len(steps)]):
        low, span = steps[first], steps[end - 1] - steps[first] + 1
        size = min(width, 1 << span.bit_length() - 1)
        for each in range(0, span, size):
            yield range(low + min(each, span - size), low + min(each + size, span))


class _Vectorizer:
    """What is the same in every lane stays a scalar."""

    def __init__(
        self,
        body: Body,
        cpu: Cpu,
        lane: Var,
        known: Point,
        roots: list[Expr],
        count: Extent,
        tail: Expr | None,
    ) -> None:
        self.body, self.cpu, self.lane, self.lanes, self.known = body, cpu, lane, fixed(lane.extent), known
        self.uses = Counter([*roots, *(arg for node in ir.nodes(*roots) for arg in node.args)])
        self.count, self.tail = count, tail
        self.mask = tail  # The lanes whose value is wanted, where not all are.
        self.wanted = list(range(self.lanes)) if tail is None else None  # Those lanes, if they are known now.
        self.done: dict[Expr, Expr] = dict(known)
        self.widened: dict[Expr, Expr] = {}

    def nested(self, mask: Expr | None, wanted: list[int] | None) -> "_Vectorizer":
        """For one side of a condition, whose temporaries must not be used outside it."""
        inner = copy(self)
        inner.mask, inner.wanted = mask, wanted
        inner.done, inner.widened = dict(self.done), dict(self.widened)
        return inner

    def varies(self, node: Expr) -> bool:
        return any(each is self.lane or each in self.known for each in ir.nodes(node))

    def value(self, node: Expr) -> Expr:
        if node not in self.done:
            made = self.convert(node)
            is_shared = self.uses[node] > 1 and node.dtype != ir.INDEX
            self.done[node] = self.body.let(made) if is_shared else made
        return self.done[node]

    def wide(self, node: Expr) -> Expr:
        """The value, as float32 if it is a 16-bit float."""
        if node.dtype not in ir.HALF_FLOATS:
            return self.value(node)
        if node not in self.widened:
            # TVM rounds float16 after every operation, but bfloat16 only when it is stored.
            unrounded = node.dtype == "bfloat16" and node.op in (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.MATH)
            made = self.arithmetic(node) if unrounded else ir.cast(self.value(node), "float32")
            self.widened[node] = self.body.let(made)
        return self.widened[node]

    def convert(self, node: Expr) -> Expr:
        if node is self.lane:
            return ir.ramp(self.lanes)
        if isinstance(node, Read):
            return self.read(node)
        if node.op in ir.LEAVES:
            return node
        if node.op in ir.CHOICES:
            return self.choose(*node.args)
        if node.op is Op.REINTERPRET:
            return ir.reinterpret(self.value(node.args[0]), node.dtype)
        if node.op in (*ir.COMPARISONS, Op.CAST) and self.varies(node) and all(map(_fits_int32, node.args)):
            args = [self.narrow(each) for each in node.args]
            return ir.cast(args[0], node.dtype) if node.op is Op.CAST else ir.binary(node.op, *args)
        return ir.cast(self.wide(node.args[0]) if node.op is Op.CAST else self.arithmetic(node), node.dtype)

    def narrow(self, index: Expr) -> Expr:
        """An index in int32, for which vector units have more instructions."""
        if index is self.lane:
            return ir.ramp(self.lanes, "int32")
        if isinstance(index, Const):
            return Const(index.value, "int32")
        if not self.varies(index) or index.op in ir.LEAVES or may_trap(index):
            return ir.cast(self.value(index), "int32")
        return ir.binary(index.op, *map(self.narrow, index.args))

    def arithmetic(self, node: Expr) -> Expr:
        args = [self.wide(each) for each in node.args]
        # A run-time tail has a first lane, so what is the same in every lane needs no mask.
        if self.mask is not None and may_trap(node) and (self.mask is not self.tail or self.varies(node)):
            args[1] = ir.select(self.mask, args[1], 1)
        lanes = max(each.lanes for each in args)
        args = [ir.broadcast(each, lanes) for each in args]
        if node.op is Op.MATH:
            if isinstance(last := node.args[-1], Const):
                args[-1] = Const(last.value, args[-1].dtype, lanes)
            dtype = "float32" if node.dtype in ir.HALF_FLOATS else node.dtype
            return expand(self.body, node.detail, args, dtype, self.cpu.fma)
        return ~args[0] if node.op is Op.NOT else ir.binary(node.op, *args)

    def choose(self, condition: Expr, then: Expr, otherwise: Expr) -> Expr:
        if not (may_fault(then) or may_fault(otherwise)):
            return ir.select(self.value(condition), self.value(then), self.value(otherwise))
        shared = [each for each in _conjuncts(condition) if not self.varies(each)]
        by_lane = [each for each in _conjuncts(condition) if self.varies(each)]
        if not shared:
            return self.choose_by_lane(condition, then, otherwise)
        if by_lane:
            then = ir.select(reduce(operator.and_, by_lane), then, otherwise, lazy=True)
        test = self.value(reduce(operator.and_, shared))
        if test.lanes > 1:  # It was computed under a mask.
            return self.choose_by_lane(reduce(operator.and_, shared), then, otherwise)
        is_vector = self.mask is not self.tail or self.varies(then) or self.varies(otherwise)
        result = self.body.register(Const(0, then.dtype, self.lanes if is_vector else 1))
        with self.body.when(test):
            self.body.assign(result, self.nested(self.mask, self.wanted).value(then))
        with self.body.otherwise():
            self.body.assign(result, self.nested(self.mask, self.wanted).value(otherwise))
        return self.body.let(result)

    def choose_by_lane(self, condition: Expr, then: Expr, otherwise: Expr) -> Expr:
        sides = self.settled(condition)
        if sides is not None and not all(sides):
            return self.value(then if sides[0] else otherwise)
        test = self.body.let(self.value(condition))
        masks = [self.body.let(each if self.mask is None else each & self.mask) for each in (test, ~test)]
        first, second = map(self.nested, masks, sides or (None, None))
        return ir.select(test, first.value(then), second.value(otherwise))

    def settled(self, condition: Expr) -> tuple[list[int], list[int]] | None:
        """The wanted lanes in which it holds and those in which it does not, if that is known now."""
        if self.wanted is None:
            return None
        sides: tuple[list[int], list[int]] = ([], [])
        for each in self.wanted:
            answer = at(condition, {self.lane: each})
            if not isinstance(answer, Const):
                return None
            sides[not answer.value].append(each)
        return sides

    def read(self, node: Read) -> Expr:
        buffer, offset = node.buffer, node.offset
        if node.lanes > 1:
            raise TypeError(f"{node} is a vector already. Give it in `known`.")
        is_safe = self.mask is None or is_inside(node)
        wanted = list(range(self.lanes)) if is_safe else self.wanted
        if not self.varies(offset):
            return self.gather(buffer, self.value(offset), wanted is not None or self.mask is self.tail)
        if any(each in self.known for each in ir.nodes(offset)):
            return self.gather(buffer, self.value(offset), is_safe)
        if (steps := self.steps(offset)) is not None:
            origin = wanted[0] if wanted else 0
            start = self.value(at(offset, {self.lane: origin}))
            is_dense = steps == list(range(self.lanes))
            if start.lanes == 1 and is_dense and (wanted is None or len(wanted) == self.lanes):
                return Read(buffer, start, self.lanes, self.mask if wanted is None else None)
            if start.lanes == 1 and wanted is not None:
                return self.pick(buffer, start, [steps[n] - steps[origin] for n in self.filled(wanted)])
        if self.mask is self.tail:  # Lanes beyond a run-time count read what the last one reads.
            places = [at(offset, {self.lane: smaller(each, self.count - 1)}) for each in range(self.lanes)]
            return ir.concatenate([Read(buffer, self.value(place)) for place in places])
        return self.gather(buffer, self.value(offset), is_safe)

    def filled(self, wanted: list[int]) -> list[int]:
        """For each lane, itself or a wanted lane near it."""
        return [wanted[min(bisect_left(wanted, each), len(wanted) - 1)] for each in range(self.lanes)]

    def steps(self, offset: Expr) -> list[int] | None:
        """Each lane's distance from the first, if those are constants."""
        if isinstance(step := stride(offset, self.lane), int):
            return [step * each for each in range(self.lanes)]
        forms = [linear(ir.substitute(offset, {self.lane: each})) for each in range(self.lanes)]
        steps = [form.plus(forms[0], -1) for form in forms]
        is_known = all(not each.terms and isinstance(each.constant, int) for each in steps)
        return [fixed(each.constant) for each in steps] if is_known else None

    def pick(self, buffer: Buffer, start: Expr, steps: list[int]) -> Expr:
        """Runs of nearby elements are loaded as vectors and shuffled, a register at a time."""
        width = self.cpu.lanes(buffer.dtype)
        pieces = []
        for first in range(0, self.lanes, width):
            wanted = steps[first : first + width]
            loaded = list(_covering(sorted(set(wanted)), width))
            vectors = [Read(buffer, simplify(start + each.start), len(each)) for each in loaded]
            places = {step: place for place, step in enumerate(chain(*loaded))}
            if len(places) == 1:
                pieces.append(ir.broadcast(vectors[0], len(wanted)))
            else:
                pieces.append(self.body.let(ir.shuffle(vectors, [places[step] for step in wanted])))
        return ir.concatenate(pieces)

    def gather(self, buffer: Buffer, offsets: Expr, is_safe: bool) -> Expr:
        if not is_safe:  # Lanes that are not wanted read whichever element is nearest.
            offsets = ir.maximum(ir.minimum(offsets, buffer.size - 1), 0)
        exists = None if is_safe or least(buffer.size) > 0 else ir.as_index(buffer.size) > 0
        if offsets.lanes == 1:
            return Read(buffer, offsets, 1, exists)
        offsets = self.body.let(offsets)
        return ir.concatenate(
            [Read(buffer, ir.shuffle([offsets], [n]), 1, exists) for n in range(offsets.lanes)]
        )
