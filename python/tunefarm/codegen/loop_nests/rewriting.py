"""Rewrites a program so that each value is computed once, in the cheapest place."""

import itertools
import logging
from collections.abc import Callable
from dataclasses import replace

from tunefarm.codegen.loop_nests.choices import Choices
from tunefarm.codegen.loop_nests.combiners import term_of
from tunefarm.codegen.loops import work
from tunefarm.ir import expressions as ir
from tunefarm.ir.dataflow import Program, Stage, element
from tunefarm.ir.expressions import Buffer, Const, Expr, Load, Op, Var
from tunefarm.ir.printer import program_text
from tunefarm.ir.ranges import Linear, at, linear, may_fault, simplify
from tunefarm.ir.sizes import least, typical
from tunefarm.ir.verifier import verify_program

_SMOOTH_FUNCTIONS = ("erf", "tanh", "sigmoid", "exp")
_LEAST_REUSE = 4  # A value that is used less often than this is not worth a table.

_logger = logging.getLogger("tunefarm.codegen")


def rewritten(program: Program, choices: Choices) -> Program:
    passes: dict[str, Callable[[Program], Program]] = {
        "one output": lambda p: _each_stage(p, _with_one_output),
        "scaled terms": lambda p: _each_stage(p, lambda stage: [_with_scaled_terms(stage)]),
        "separable windows": lambda p: _each_stage(p, lambda stage: _separated(stage, choices)),
        "wide totals": lambda p: _each_stage(p, _with_wide_totals),
        "inlining": _inlined,
        "shared terms": _with_shared_terms,
        "bounded exponentials": lambda p: _each_stage(
            p, lambda stage: [_with_bounded_exponentials(stage, p)]
        ),
        "reciprocals": lambda p: _each_stage(p, lambda stage: [_with_reciprocals(stage, p)]),
        "tables": lambda p: _each_stage(p, _with_tables),
        "dead stages": Program.without_unread,
    }
    for name, apply in passes.items():
        program = verify_program(apply(program))
        if _logger.isEnabledFor(logging.DEBUG):
            _logger.debug("After the pass %r:\n%s", name, program_text(program))
    return program


def work_of(stage: Stage) -> int:
    return work((*stage.axes, *stage.reduced))


def is_costly(*values: Expr) -> bool:
    return any(
        ((node.op is Op.MATH and node.detail != "fabs") or (node.op is Op.DIV and ir.is_float(node.dtype)))
        for node in ir.nodes(*values)
    )


def _each_stage(program: Program, change: Callable[[Stage], list[Stage]]) -> Program:
    return Program(program.parameters, tuple(new for stage in program.stages for new in change(stage)))


def _with_one_output(stage: Stage) -> list[Stage]:
    if stage.is_reduction:
        return [stage]
    return [
        Stage((out,), stage.axes, (value,)) for out, value in zip(stage.outputs, stage.values, strict=True)
    ]


def _with_scaled_terms(stage: Stage) -> Stage:
    """A sum multiplies its terms in place of dividing them by a constant. Reordering it changes more."""
    totals = stage.accumulators
    op, term = (len(totals) == 1 and term_of(stage.values[0], totals[0], totals)) or (None, Const(0))
    if op is not Op.ADD or not stage.reduced:
        return stage
    return stage if (scaled := as_product(term)) is None else replace(stage, values=(totals[0] + scaled,))


def as_product(quotient: Expr) -> Expr | None:
    """x / c -> x * (1 / c)"""
    if (
        quotient.op is not Op.DIV
        or quotient.dtype != "float32"
        or not isinstance(by := quotient.args[1], Const)
    ):
        return None
    return quotient.args[0] * (1 / by.value) if 1e-30 < abs(by.value) < 1e30 else None


def _separated(stage: Stage, choices: Choices) -> list[Stage]:
    """Windows that overlap are reduced down the columns first, which neighbours then share."""
    if len(stage.reduced) < 2 or len(stage.accumulators) != 1:
        return [stage]
    (total,), (start,), (*down, across) = stage.accumulators, stage.initial, stage.reduced
    op, term = term_of(stage.values[0], total, [total]) or (Op.VAR, start)
    is_rounded = op is Op.ADD and total.dtype in ir.HALF_FLOATS
    if op not in (Op.ADD, Op.MIN, Op.MAX) or is_rounded or ir.variables(start):
        return [stage]
    sliding = [index for load in ir.loads(term) for index in load.args if across in ir.variables(index)]
    form = Linear(linear(sliding[0]).terms if sliding else {})
    along = next((axis for axis in stage.axes if axis in form.terms), None)
    if along is None or len(form.terms) != 2 or form.terms.get(across) != 1:
        return [stage]
    step, taps = form.terms[along], across.extent
    if not (isinstance(step, int) and isinstance(taps, int) and 0 < step < taps and least(along.extent) > 0):
        return [stage]
    column = Var("column", form.span()[1] + 1)
    in_column = at(term, {across: column - along * step})
    if along in ir.variables(in_column):
        return [stage]
    saves_terms = work(down) * step + taps + 2 < work(stage.reduced)
    saves_shuffles = step > 1 and along is stage.axes[-1]
    if not choices.switch("separable", saves_terms or saves_shuffles):
        return [stage]
    axes = tuple(column if axis is along else axis for axis in stage.axes)
    columns = Buffer("columns", total.dtype, tuple(axis.extent for axis in axes))
    neutral = Const(0, total.dtype) if op is Op.ADD else start
    shared = ir.substitute(element(columns, axes), {column: form.expression()})
    return [
        Stage((columns,), axes, (ir.binary(op, total, in_column),), tuple(down), (total,), (neutral,)),
        replace(stage, values=(ir.binary(op, total, shared),), reduced=(across,)),
    ]


def _with_wide_totals(stage: Stage) -> list[Stage]:
    """16-bit floats are reduced in float32, and rounded once."""
    output = stage.outputs[0]
    if len(stage.accumulators) != 1 or not stage.reduced or output.dtype not in ir.HALF_FLOATS:
        return [stage]
    if (found := term_of(stage.values[0], stage.accumulators[0], stage.accumulators)) is None:
        return [stage]
    wide, total = replace(output, dtype="float32"), Var("total", dtype="float32")
    value = ir.binary(found[0], total, ir.cast(found[1], "float32"))
    return [
        Stage(
            (wide,), stage.axes, (value,), stage.reduced, (total,), (ir.cast(stage.initial[0], "float32"),)
        ),
        Stage((output,), stage.axes, (ir.cast(element(wide, stage.axes), output.dtype),)),
    ]


def _inlined(program: Program) -> Program:
    """A temporary is computed where it is read, if that is cheap or happens once for each element."""
    kept, waiting = [], list(program.stages)
    while waiting:
        stage = waiting.pop(0)
        output = stage.outputs[0]
        reuse = sum(work_of(reader) for reader in waiting for load in reader.loads if load.buffer is output)
        is_cheap = not is_costly(*stage.values) and len(ir.loads(*stage.values)) <= 2
        if (
            stage.is_reduction
            or output in program.parameters
            or not (is_cheap or reuse <= typical(output.size))
        ):
            kept.append(stage)
        else:
            waiting = [_reading_through(reader, stage) for reader in waiting]
    return Program(program.parameters, tuple(kept))


def _reading_through(reader: Stage, writer: Stage) -> Stage:
    return reader.rewritten(
        {Op.LOAD: lambda load: simplify(writer.at(load.args)) if load.buffer in writer.outputs else None}
    )


def _with_shared_terms(program: Program) -> Program:
    """A function that a reduction and a later stage both apply to every element is applied once."""
    for position, stage in enumerate(program.stages):
        for term in _whole_terms(stage) if stage.reduced else ():
            for later in program.stages[position + 1 :]:
                for twin in _whole_terms(later):
                    same = dict(zip(ir.variables(twin), ir.variables(term), strict=False))
                    if ir.substitute(twin, same) != term or any(
                        a.extent != b.extent for a, b in same.items()
                    ):
                        continue
                    own = [axis for axis in (*later.axes, *later.reduced) if axis in same]
                    axes = tuple(Var(axis.name, axis.extent) for axis in own)
                    kept = Buffer("terms", term.dtype, tuple(axis.extent for axis in axes))
                    shared = {term: Load(kept, [same[axis] for axis in own]), twin: Load(kept, own)}
                    stages = [
                        each.rewritten({}, shared) if each in (stage, later) else each
                        for each in program.stages
                    ]
                    value = ir.substitute(twin, dict(zip(own, axes, strict=True)))
                    stages.insert(position, Stage((kept,), axes, (value,)))
                    return _with_shared_terms(Program(program.parameters, tuple(stages)))
    return program


def _whole_terms(stage: Stage) -> list[Expr]:
    every_axis = {axis for axis in (*stage.axes, *stage.reduced) if axis.extent != 1}
    calls = (node for node in ir.nodes(*stage.values) if node.op is Op.MATH and is_costly(node))
    return [node for node in calls if set(ir.variables(node)) == every_axis and not may_fault(node)]


def _with_bounded_exponentials(stage: Stage, program: Program) -> Stage:
    """exp(x - the greatest x) cannot overflow, and has a shorter form."""

    def is_greatest(value: Expr, bound: Expr) -> bool:
        writer = program.writer(bound.buffer) if isinstance(bound, Load) else None
        if writer is None or len(writer.accumulators) != 1 or not writer.reduced:
            return False
        found = term_of(writer.values[0], writer.accumulators[0], writer.accumulators)
        if found is None or found[0] is not Op.MAX:
            return False
        alike = [[each for each in ir.variables(value) if each.extent == k.extent] for k in writer.reduced]
        axes = (*writer.axes, *writer.reduced)
        places = (dict(zip(axes, (*bound.args, *steps), strict=True)) for steps in itertools.product(*alike))
        return any(simplify(value) == at(found[1], place) for place in places)

    def change(node: Expr) -> Expr | None:
        if node.detail == "exp" and node.args[0].op is Op.SUB and is_greatest(*node.args[0].args):
            return ir.call_math("exp_nonpositive", node.args[0])
        return None

    return stage.rewritten({Op.MATH: change})


def _with_reciprocals(stage: Stage, program: Program) -> Stage:
    """Multiplies in place of dividing, but only where nothing can magnify the last bit's difference."""

    def inside_function(node: Expr) -> Expr | None:
        scaled = as_product(node.args[0]) if node.detail in _SMOOTH_FUNCTIONS else None
        return None if scaled is None else node.with_args([scaled])

    if all(ir.is_float(each.dtype) for other in program.stages for each in other.outputs):
        stage = stage.rewritten({Op.MATH: inside_function})
    value = stage.values[0]
    if stage.is_reduction or program.readers(stage.outputs[0]) or value.dtype != "float32":
        return stage
    if value.op is not Op.DIV or work(ir.variables(by := value.args[1])) * _LEAST_REUSE > work_of(stage):
        return stage
    if isinstance(by, Const) or may_fault(by):
        return stage
    # A power of two brings the divisor into the range where its reciprocal is a normal number.
    size = ir.call_math("fabs", by)
    scale = 1 / ir.select(
        size < 2.0**-100, 2.0**-64, ir.select(size > 2.0**100, Const(2.0**64, "float32"), 1)
    )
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
        used = ir.variables(node)
        axes = tuple(axis for axis in every_axis if axis in used)
        is_reused = len(axes) == len(used) and work(axes) * _LEAST_REUSE <= work_of(stage)
        if is_reused and not may_fault(node):
            table = Buffer("table", node.dtype, tuple(axis.extent for axis in axes))
            tables += _with_tables(Stage((table,), axes, (node,)))
            places[node] = Load(table, axes)
        else:
            waiting += node.args
    return [*tables, replace(stage, values=tuple(ir.substitute(value, places) for value in stage.values))]
