"""Programs and statements as text for people to read. An expression prints itself."""

from collections.abc import Iterator, Sequence
from textwrap import indent

from tunefarm.ir.dataflow import Program
from tunefarm.ir.expressions import Read
from tunefarm.ir.statements import Allocate, Branch, Let, Loop, Prefetch, Statement, Store


def program_text(program: Program) -> str:
    lines = []
    for stage in program.stages:
        axes, reduced = (", ".join(f"{a} < {a.extent}" for a in each) for each in (stage.axes, stage.reduced))
        how = f" over {reduced or stage.running} from {list(stage.initial)}" if stage.is_reduction else ""
        pairs = zip(stage.outputs, stage.values, strict=True)
        lines += [f"{output.name}[{axes}] = {value}{how}" for output, value in pairs]
    return "\n".join(lines)


def statements_text(statements: Sequence[Statement]) -> str:
    return "\n".join(line for each in statements for line in _lines(each))


def _lines(statement: Statement) -> Iterator[str]:
    match statement:
        case Let(name, value):
            yield f"{name} = {value}"
        case Store(buffer, offset, value, mask):
            yield f"{Read(buffer, offset, value.lanes, mask)} = {value}"
        case Allocate(buffer, lanes):
            yield f"{buffer.name}: {'register ' if lanes else ''}{buffer.dtype}{list(buffer.shape)}"
        case Prefetch(address, level):
            yield f"prefetch {address.args[0]} to L{level}"
        case Loop(index, extent, parallel, body):
            yield f"{'parallel ' if parallel else ''}for {index} in range({extent}):"
            yield indent(statements_text(body), "    ")
        case Branch(condition, then, otherwise):
            yield from (f"if {condition}:", indent(statements_text(then), "    "))
            yield from ("else:", indent(statements_text(otherwise), "    ")) if otherwise else ()
