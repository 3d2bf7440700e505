"""A whole model behind the entry point: its weights, and the tables that native/model.h runs."""

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tunefarm.checking.check import Array, numpy_dtype
from tunefarm.ir.graph import Graph, Node
from tunefarm.ir.sizes import Extent, Size, symbols
from tunefarm.shipping.entry import FIRST_OWN_CODE, Launch, braced, size_words
from tunefarm.shipping.files import WEIGHTS_SECTION
from tunefarm.shipping.interface import ALIGNMENT, Interface, Parameter, Range, in_c, substituted
from tunefarm.shipping.memory import owner, slots_of
from tunefarm.support.tools import Command, run_tool
from tunefarm.tvm_api.entry_point import type_code

_PIECE_BYTES = 1 << 28  # The assembler and the linker each hold a whole piece in memory.


@dataclass(frozen=True)
class Step:
    """One call of a C function: its tensors, the written ones last, and then its sizes."""

    function: str
    tensors: tuple[Node, ...]
    sizes: tuple[Extent, ...] = ()
    kernel: int = -1  # Its place in a profile.
    code: int | str = "KERNEL_FAILED"


class Weights:
    """The constants, each once, in a file."""

    def __init__(self, folder: Path) -> None:
        self._path, self._bytes = folder / "weights.bin", 0
        self._offsets: dict[bytes, int] = {}
        self._path.touch()

    def add(self, array: Array) -> Node:
        data = np.ascontiguousarray(array).reshape(-1).view("uint8").data
        if (key := hashlib.sha256(data).digest()) not in self._offsets:
            self._offsets[key] = self._bytes
            with open(self._path, "ab") as file:
                self._bytes += file.write(data) + file.write(bytes(-len(data) % ALIGNMENT))
        return Node("weight", (), array.shape, array.dtype.name, {"offset": self._offsets[key]})

    def objects(self, compiler: Command) -> list[Path]:
        pieces = [
            included(compiler, self._path, "model_weights" * (not start), WEIGHTS_SECTION, start)
            for start in range(0, self._bytes or 1, _PIECE_BYTES)
        ]
        self._path.unlink()
        return pieces


def included(compiler: Command, path: Path, symbol: str, section: str, start: int = 0) -> Path:
    """An object that holds a piece of a file."""
    source, count = path.with_name(f"{path.stem}{start}.s"), path.stat().st_size - start
    source.write_text(
        f'.section .note.GNU-stack, "", %progbits\n.section {section}, "a"\n.balign {ALIGNMENT}\n'
        + f".globl {symbol}\n{symbol}:\n" * bool(symbol)
        + (f'.incbin "{path.name}", {start}, {min(count, _PIECE_BYTES)}\n' if count else ".byte 0\n")
    )
    run_tool(compiler, "-c", source.name, cwd=path.parent)
    return source.with_suffix(".o")


def interface_of(graph: Graph, output_names: Sequence[str], ranges: Mapping[str, Range]) -> Interface:
    tensors, inputs = (*graph.inputs, *graph.results), len(graph.inputs)
    names = [*(node.attrs["name"] for node in graph.inputs), *output_names]
    parameters = [
        Parameter(
            name=names[at] if at < len(names) else f"output_{at - inputs}",
            dtype=node.dtype,
            shape=tuple(map(in_c, node.shape)),
            written=at >= inputs,
        )
        for at, node in enumerate(tensors)
    ]
    used = symbols(*(extent for node in graph.inputs for extent in node.shape))
    return Interface(
        parameters=tuple(parameters), sizes={n.name: ranges[n.name] for n in used}, inputs=inputs
    )


def with_run_function(
    launch: Launch, interface: Interface, graph: Graph, levels: Sequence[Sequence[Step]], weights: Weights
) -> Launch:
    """`levels` has the steps for each level of CPU. They differ only in their functions and their weights."""
    regions = {node: 1 + at for at, node in enumerate(graph.inputs)}
    outputs = [weights.add(owner(each).data) if owner(each).is_constant else each for each in graph.outputs]
    ending = []
    for region, node in enumerate(outputs[: len(graph.results)], 1 + len(regions)):
        if owner(node) in regions or node.op == "weight":
            ending.append(Step("copy_tensor", (node, Node("output", (), node.shape, node.dtype))))
            node = ending[-1].tensors[1]
        regions[owner(node)] = region
    flags = outputs[len(graph.results) :]
    ending += [Step("is_set", (flag,), code=code) for code, flag in enumerate(flags, FIRST_OWN_CODE)]
    levels = [[*steps, *ending] for steps in levels]
    used = dict.fromkeys(node for steps in levels for step in steps for node in step.tensors)
    regions |= {node: 0 for node in used if node.op == "weight"}
    slots = slots_of([step.tensors for step in levels[0]], regions)
    regions |= {node: 1 + len(interface.parameters) + slot for node, slot in slots.items()}

    shapes: dict[tuple[Extent, ...], int] = {}
    extents: list[Extent] = []
    rows: dict[str, int] = {}

    def place(value: Node | Extent) -> int:
        if (shape := value.shape if isinstance(value, Node) else (value,)) not in shapes:
            shapes[shape] = len(extents)
            extents.extend(shape)
        row = braced(0, -1, shapes[shape])
        if isinstance(value, Node):
            kind = type_code(value.dtype), numpy_dtype(value.dtype).itemsize
            offset = value.attrs["offset"] if value.op == "weight" else 0
            row = braced(regions[owner(value)], value.rank, shapes[shape], *kind, offset)
        return rows.setdefault(row, len(rows))

    def table(steps: Sequence[Step]) -> str:
        places = ([*map(place, (*each.tensors, *each.sizes))] for each in steps)
        lines = [
            braced(each.function, each.kernel, each.code, len(own), f"(const int[]){braced(*own)}")
            for each, own in zip(steps, places, strict=True)
        ]
        return f"(const struct Step[]){braced(*lines, '{0}')}"

    for node in used:
        if owner(node) in slots:
            place(node)
    tables, words = list(map(table, levels)), size_words(interface)
    most = max((len(each.tensors) + len(each.sizes) for each in itertools.chain(*levels)), default=1)
    fixed = [0 if isinstance(each, Size) else each for each in extents]
    ranged = [
        f"  shapes[{at}] = {substituted(in_c(each), words)};\n"
        for at, each in enumerate(extents)
        if isinstance(each, Size)
    ]
    declarations = f"""
enum {{ SLOTS = {len(set(slots.values()))}, SHAPES = {len(extents)}, MOST_VALUES = {most} }};
static void shapes_at(const int64_t *sizes, int64_t *shapes) {{
  static const int64_t fixed[] = {braced(*fixed, 0)};
  memcpy(shapes, fixed, sizeof fixed);
{"".join(ranged)}}}
#include "model.h"
{launch.declarations}
static const struct Tensor tensors[] = {braced(*rows, "{0}")};
static const struct Step *steps[] = {braced(*tables)};"""
    body = "return run_model(steps[level], tensors, sizes, arguments);"
    return replace(launch, declarations=declarations, body=body, errors=graph.faults)
