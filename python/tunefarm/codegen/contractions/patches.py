"""Which convolutions Winograd's method fits, and how their patches are gathered into blocks."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from tunefarm.codegen import costs
from tunefarm.codegen.contractions import transforms
from tunefarm.codegen.contractions.methods import Settings
from tunefarm.codegen.contractions.operands import Operand, sole_constant
from tunefarm.codegen.contractions.recognition import Contraction
from tunefarm.codegen.contractions.tiles import Tile, tile_shapes
from tunefarm.codegen.cpu import Cpu
from tunefarm.codegen.loops import Blocking, volume, work
from tunefarm.ir.expressions import Buffer, Expr, Var, is_float, reads, size_of
from tunefarm.ir.ranges import linear
from tunefarm.ir.sizes import Extent, ceiling, fixed, larger, round_up, smaller, symbols, typical

MOST_PATCHES = 128


@dataclass(frozen=True)
class _Window:
    """The image's `coordinate` is `position + tap`."""

    coordinate: Expr
    position: Var
    tap: Var

    @property
    def taps(self) -> int:
        return fixed(self.tap.extent)


@dataclass(frozen=True)
class PatchedConv:
    """A patch has `size` inputs along each window. Only the image has `images`; the weights have `groups`."""

    cpu: Cpu
    problem: Contraction
    image: Operand
    weights: Operand
    windows: list[_Window]
    images: list[Var]
    groups: list[Var]
    channel: Var
    filter: Var
    size: int
    constant: Buffer | None

    @property
    def lanes(self) -> int:
        return self.cpu.lanes(self.problem.dtype)

    @property
    def points(self) -> int:
        return int(self.size ** len(self.windows))

    @property
    def outputs(self) -> dict[Var, int]:
        """The extent of a patch's outputs along each axis."""
        return dict.fromkeys(self.images, 1) | {w.position: self.size - w.taps + 1 for w in self.windows}


@dataclass(frozen=True)
class PatchBlocks:
    """`patches` are how many a block has along each axis of `outputs`."""

    patches: tuple[int, ...]
    count: int
    tile: Tile
    cost: float


def patched_convs(problem: Contraction, cpu: Cpu, constants: Collection[Buffer]) -> Iterator[PatchedConv]:
    weights, image = sorted(problem.operands, key=lambda operand: len(operand.windows))
    windows = []
    for coordinate, index in image.windows.items():
        terms = {axis: n for axis, n in linear(index).terms.items() if isinstance(axis, Var)}
        positions, taps = (
            [axis for axis in among if axis in terms] for among in (problem.axes, problem.reduced)
        )
        if (
            len(positions) == len(taps) == 1
            and set(terms.values()) == {1}
            and positions[0] not in weights.axes
        ):
            windows.append(_Window(coordinate, positions[0], taps[0]))
    windows.sort(key=lambda window: problem.axes.index(window.position))
    channels = [axis for axis in problem.reduced if all(axis is not window.tap for window in windows)]
    filters = [axis for axis in problem.axes if axis not in image.axes and axis in weights.axes]
    if not (is_float(problem.dtype) and windows and filters and len(channels) == 1) or weights.windows:
        return
    if any(window.tap not in weights.axes for window in windows) or symbols(
        volume([*problem.reduced, filters[-1]])
    ):
        return
    images = [a for a in problem.axes if a not in weights.axes and all(a is not w.position for w in windows)]
    groups = [axis for axis in problem.axes if axis in weights.axes and axis is not filters[-1]]
    constant = sole_constant(weights, set(constants) - {r.buffer for r in reads(image.value, problem.result)})
    for size in transforms.SIZES:
        if all(window.taps < size for window in windows) and size ** len(windows) <= 64:
            yield PatchedConv(
                cpu,
                problem,
                image,
                weights,
                windows,
                images,
                groups,
                channels[0],
                filters[-1],
                size,
                constant,
            )


def choose_blocking(
    conv: PatchedConv, settings: Settings, measure: Callable[[Extent], int] = typical
) -> PatchBlocks:
    """The best at the sizes that `measure` gives."""
    cpu, channels, vectors = (
        conv.cpu,
        fixed(conv.channel.extent),
        ceiling(fixed(conv.filter.extent), conv.lanes),
    )
    totals = [max(ceiling(measure(axis.extent), each), 1) for axis, each in conv.outputs.items()]
    options = [sorted({ceiling(total, n) for n in range(1, total + 1)}) for total in totals]
    weights = conv.points * channels * vectors
    held = weights * cpu.vector_bytes
    level = "memory" if held > 4 * cpu.l2_bytes else "L3" if held > cpu.l2_bytes // 2 else "L2"
    fetch = costs.WEIGHTS_FROM[level] * cpu.vector_bytes / costs.LINE_BYTES
    found = []
    for patches in itertools.product(*([n for n in each if n <= MOST_PATCHES] for each in options)):
        if (rows := math.prod(patches)) > MOST_PATCHES:
            continue
        count = math.prod(map(ceiling, totals, patches))
        # Every panel is whole here, so a tile that does not divide the filters wastes work.
        tiles = [
            Tile(t.mr, t.vectors, t.cost * round_up(vectors, t.vectors) / vectors)
            for t in tile_shapes(cpu, rows, vectors)
        ]
        tile = settings.ranked(sorted(tiles, key=lambda tile: tile.cost))
        products = conv.points * (tile.cost * channels + costs.STORE * rows * vectors)
        moved = rows * conv.points * (ceiling(channels, conv.lanes) + vectors)
        held = rows * conv.points * (channels + tile.vectors * conv.lanes) * size_of(conv.problem.dtype)
        spill = max(1 - cpu.l2_bytes * settings.height / 200 / held, 0)
        each = (
            max(products, fetch * weights)
            + fetch * weights / 4
            + moved * (costs.WINOGRAD_TRANSFORM + costs.WINOGRAD_SPILL * spill + 2 / patches[-1])
        )
        rounds = round_up(count, cpu.threads) if count > 1 else 1
        cost = work(conv.groups) * (
            rounds * each + costs.WINOGRAD_WEIGHTS * weights * (conv.constant is None)
        )
        found.append(PatchBlocks(patches, count, tile, cost))
    return min(found, key=lambda each: each.cost)


def cuts_for(conv: PatchedConv, blocks: PatchBlocks) -> list[Blocking]:
    """For each axis of `outputs`. Run-time extents fill a block of as many patches from the innermost."""
    cuts: list[Blocking] = []
    room: Extent = math.prod(blocks.patches)
    for (axis, each), patches in reversed(list(zip(conv.outputs.items(), blocks.patches, strict=True))):
        taken = smaller(patches, room) if isinstance(axis.extent, int) and isinstance(room, int) else room
        cuts.insert(0, Blocking(axis.extent, smaller(taken * each, axis.extent), each))
        room = larger(room // larger(smaller(taken, ceiling(axis.extent, each)), 1), 1)
    return cuts
