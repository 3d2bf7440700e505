"""Rewrites a program so that each value is computed once, in the cheapest place."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import replace

from tunefarm.codegen.indices import Linear, linear, simplify
from tunefarm.codegen.loop_nests.choices import Choices
from tunefarm.codegen.loop_nests.combiners import term_of
from tunefarm.codegen.vectorize import HALF_FLOATS, flatten, may_fault
from tunefarm.ir.dataflow import Program, Stage
from tunefarm.ir.expressions import (
    Buffer,
    Const,
    Expr,
    Load,
    Op,
    Var,
    binary,
    call_math,
    cast,
    is_float,
    is_op,
    loads,
    nodes,
    rewrite,
    select,
    substitute,
    variables,
)

_SMOOTH_FUNCTIONS = ("erf", "tanh", "sigmoid", "exp")
_LEAST_REUSE = 4  # A value that is used less often than this is not worth a table.


def rewritten(program: Program, choices: Choices) -> Program:
    program = _each_stage(program, _with_one_output)
    program = _each_stage(program, lambda stage: [_with_scaled_terms(stage)])
    program = _each_stage(program, lambda stage: _separated(stage, choices))
    program = _with_shared_terms(_inlined(_each_stage(program, _with_wide_totals)))
    program = _each_stage(program, lambda stage: [_with_bounded_exponentials(stage, program)])
    program = _each_stage(program, lambda stage: [_with_reciprocals(stage, program)])
    return _without_unread(_each_stage(program, _with_tables))


def work_of(stage: Stage) -> int:
    return _count((*stage.axes, *stage.reduced))


def is_costly(*values: Expr) -> bool:
    return any(
        isinstance(node, Op)
        and ((node.name == "math" and node.detail != "fabs") or (node.name == "div" and is_float(node.dtype)))
        for node in nodes(*values)
    )


def _count(axes: Iterable[Var]) -> int:
    return math.prod(axis.extent for axis in axes)


def _place(buffer: Buffer, axes: Iterable[Var]) -> Load:
    return Load(buffer, [axis if axis.extent > 1 else 0 for axis in axes])


def _each_stage(program: Program, change: Callable[[Stage], list[Stage]]) -> Program:
    return Program(program.parameters, tuple(new for stage in program.stages for new in change(stage)))


def _with_values(stage: Stage, change: Callable[[Expr], Expr | None]) -> Stage:
    values, initial = (tuple(rewrite(one, change) for one in each) for each in (stage.values, stage.initial))
    return replace(stage, values=values, initial=initial)


def _with_one_output(stage: Stage) -> list[Stage]:
    if stage.is_reduction:
        return [stage]
    return [
        Stage((out,), stage.axes, (value,)) for out, value in zip(stage.outputs, stage.values, strict=True)
    ]


def _with_scaled_terms(stage: Stage) -> Stage:
    """A sum multiplies its terms in place of dividing them by a constant. Reordering it changes more."""
    totals = stage.accumulators
    name, term = (len(totals) == 1 and term_of(stage.values[0], totals[0], totals)) or ("", Const(0))
    if name != "add" or not stage.reduced or not is_op(term, "div") or term.dtype != "float32":
        return stage
    top, by = term.args
    if isinstance(by, Const) and 1e-30 < abs(by.value) < 1e30:
        return replace(stage, values=(totals[0] + top * (1 / by.value),))
    return stage


def _separated(stage: Stage, choices: Choices) -> list[Stage]:
    """Windows that overlap are reduced down the columns first, which neighbours then share."""
    if len(stage.reduced) < 2 or len(stage.accumulators) != 1:
        return [stage]
    (total,), (start,), (*down, across) = stage.accumulators, stage.initial, stage.reduced
    name, term = term_of(stage.values[0], total, [total]) or ("", start)
    is_rounded = name == "add" and total.dtype in HALF_FLOATS
    if name not in ("add", "min", "max") or is_rounded or variables(start):
        return [stage]
    sliding = [index for load in loads(term) for index in load.args if across in variables(index)]
    form = Linear(linear(sliding[0]).terms if sliding else {})
    along = next((axis for axis in stage.axes if axis in form.terms), None)
    if along is None or len(form.terms) != 2 or form.terms.get(across) != 1:
        return [stage]
    step = form.terms[along]
    if not 0 < step < across.extent:
        return [stage]
    column = Var("column", int(form.bounds()[1]) + 1)
    in_column = simplify(substitute(term, {across: column - along * step}))
    if along in variables(in_column):
        return [stage]
    saves_terms = _count(down) * step + across.extent + 2 < _count(stage.reduced)
    saves_shuffles = step > 1 and along is stage.axes[-1]
    if not choices.switch("separable", saves_terms or saves_shuffles):
        return [stage]
    axes = tuple(column if axis is along else axis for axis in stage.axes)
    columns = Buffer("columns", total.dtype, tuple(axis.extent for axis in axes))
    neutral = Const(0, total.dtype) if name == "add" else start
    shared = substitute(_place(columns, axes), {column: form.expression()})
    return [
        Stage((columns,), axes, (binary(name, total, in_column),), tuple(down), (total,), (neutral,)),
        replace(stage, values=(binary(name, total, shared),), reduced=(across,)),
    ]


def _with_wide_totals(stage: Stage) -> list[Stage]:
    """16-bit floats are reduced in float32, and rounded once."""
    output = stage.outputs[0]
    if len(stage.accumulators) != 1 or not stage.reduced or output.dtype not in HALF_FLOATS:
        return [stage]
    if (found := term_of(stage.values[0], stage.accumulators[0], stage.accumulators)) is None:
        return [stage]
    wide, total = replace(output, dtype="float32"), Var("total", dtype="float32")
    value = binary(found[0], total, cast(found[1], "float32"))
    return [
        Stage((wide,), stage.axes, (value,), stage.reduced, (total,), (cast(stage.initial[0], "float32"),)),
        Stage((output,), stage.axes, (cast(_place(wide, stage.axes), output.dtype),)),
    ]


def _inlined(program: Program) -> Program:
    """A temporary is computed where it is read, if that is cheap or happens once for each element."""
    kept, waiting = [], list(program.stages)
    while waiting:
        stage = waiting.pop(0)
        output = stage.outputs[0]
        uses = sum(
            work_of(reader)
            for reader in waiting
            for load in loads(*reader.values, *reader.initial)
            if load.buffer is output
        )
        is_cheap = not is_costly(*stage.values) and len(loads(*stage.values)) <= 2
        if stage.is_reduction or output in program.parameters or not (is_cheap or uses <= output.size):
            kept.append(stage)
        else:
            waiting = [_reading_through(reader, stage) for reader in waiting]
    return Program(program.parameters, tuple(kept))


def _reading_through(reader: Stage, writer: Stage) -> Stage:
    def change(node: Expr) -> Expr | None:
        is_read = isinstance(node, Load) and node.buffer is writer.outputs[0]
        return simplify(writer.at(node.args)) if is_read else None

    return _with_values(reader, change) if writer.outputs[0] in reader.inputs else reader


def _with_shared_terms(program: Program) -> Program:
    """A function that a reduction and a later stage both apply to every element is applied once."""
    for position, stage in enumerate(program.stages):
        for term in _whole_terms(stage) if stage.reduced else ():
            for later in program.stages[position + 1 :]:
                for twin in _whole_terms(later):
                    same = dict(zip(variables(twin), variables(term), strict=False))
                    if substitute(twin, same) != term or any(a.extent != b.extent for a, b in same.items()):
                        continue
                    own = [axis for axis in (*later.axes, *later.reduced) if axis in same]
                    axes = tuple(Var(axis.name, axis.extent) for axis in own)
                    kept = Buffer("terms", term.dtype, tuple(axis.extent for axis in axes))
                    uses = {term: Load(kept, [same[axis] for axis in own]), twin: Load(kept, own)}
                    stages = [
                        _with_values(each, uses.get) if each in (stage, later) else each
                        for each in program.stages
                    ]
                    value = substitute(twin, dict(zip(own, axes, strict=True)))
                    stages.insert(position, Stage((kept,), axes, (value,)))
                    return _with_shared_terms(Program(program.parameters, tuple(stages)))
    return program


def _whole_terms(stage: Stage) -> list[Expr]:
    every_axis = {axis for axis in (*stage.axes, *stage.reduced) if axis.extent > 1}
    calls = (node for node in nodes(*stage.values) if is_op(node, "math") and is_costly(node))
    return [node for node in calls if set(variables(node)) == every_axis and not may_fault(flatten(node))]


def _without_unread(program: Program) -> Program:
    needed, kept = set(program.parameters), []
    for stage in reversed(program.stages):
        if needed.intersection(stage.outputs):
            kept.append(stage)
            needed.update(stage.inputs)
    return Program(program.parameters, tuple(reversed(kept)))


def _with_bounded_exponentials(stage: Stage, program: Program) -> Stage:
    """exp(x - the greatest x) cannot overflow, and has a shorter form."""

    def is_greatest(value: Expr, bound: Expr) -> bool:
        writer = program.writer(bound.buffer) if isinstance(bound, Load) else None
        if writer is None or len(writer.accumulators) != 1 or not writer.reduced:
            return False
        found = term_of(writer.values[0], writer.accumulators[0], writer.accumulators)
        if found is None or found[0] != "max":
            return False
        alike = [[each for each in variables(value) if each.extent == k.extent] for k in writer.reduced]
        axes = (*writer.axes, *writer.reduced)
        places = (dict(zip(axes, (*bound.args, *steps), strict=True)) for steps in itertools.product(*alike))
        return any(simplify(value) == simplify(substitute(found[1], place)) for place in places)

    def change(node: Expr) -> Expr | None:
        is_exp = isinstance(node, Op) and node.name == "math" and node.detail == "exp"
        if is_exp and is_op(node.args[0], "sub") and is_greatest(*node.args[0].args):
            return call_math("exp_nonpositive", node.args[0])
        return None

    return _with_values(stage, change)


def _with_reciprocals(stage: Stage, program: Program) -> Stage:
    """Multiplies in place of dividing, but only where nothing can magnify the last bit's difference."""

    def inside_function(node: Expr) -> Expr | None:
        if isinstance(node, Op) and node.name == "math" and node.detail in _SMOOTH_FUNCTIONS:
            quotient = node.args[0]
            if is_op(quotient, "div") and quotient.dtype == "float32":
                top, by = quotient.args
                if isinstance(by, Const) and 1e-30 < abs(by.value) < 1e30:
                    return node.with_args([top * (1 / by.value)])
        return None

    if all(is_float(each.dtype) for other in program.stages for each in other.outputs):
        stage = _with_values(stage, inside_function)
    value = stage.values[0]
    if stage.is_reduction or program.readers(stage.outputs[0]) or value.dtype != "float32":
        return stage
    if not is_op(value, "div") or _count(variables(by := value.args[1])) * _LEAST_REUSE > work_of(stage):
        return stage
    if isinstance(by, Const) or may_fault(flatten(by)):
        return stage
    # A power of two brings the divisor into the range where its reciprocal is a normal number.
    size = call_math("fabs", by)
    scale = 1 / select(size < 2.0**-100, 2.0**-64, select(size > 2.0**100, Const(2.0**64, "float32"), 1))
    return replace(stage, values=(value.args[0] * scale * (1 / (by * scale)),))


def _with_tables(stage: Stage) -> list[Stage]:
    """Costly values that depend on only some of the axes get stages of their own."""
    every_axis = (*stage.axes, *stage.reduced)
    tables: list[Stage] = []
    places: dict[Expr, Expr] = {}
    waiting, seen = list(stage.values), set()
    while waiting:
        node = waiting.pop()
        if node in seen or not is_costly(node):
            continue
        seen.add(node)
        used = variables(node)
        axes = tuple(axis for axis in every_axis if axis in used)
        is_reused = len(axes) == len(used) and _count(axes) * _LEAST_REUSE <= work_of(stage)
        if is_reused and not may_fault(flatten(node)):
            table = Buffer("table", node.dtype, tuple(axis.extent for axis in axes))
            tables += _with_tables(Stage((table,), axes, (node,)))
            places[node] = Load(table, axes)
        else:
            waiting += node.args
    return [*tables, replace(stage, values=tuple(substitute(value, places) for value in stage.values))]
