"""Which convolutions Winograd's method fits, and how their patches are gathered into blocks."""

import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from tunefarm.codegen.contractions import transforms
from tunefarm.codegen.contractions.axes import (
    ceiling,
    round_up,
    volume,
)
from tunefarm.codegen.contractions.constants import sole_constant
from tunefarm.codegen.contractions.methods import Settings
from tunefarm.codegen.contractions.operands import Operand
from tunefarm.codegen.contractions.recognition import Contraction
from tunefarm.codegen.contractions.staging import LINE_BYTES
from tunefarm.codegen.contractions.tiles import (
    Tile,
    tile_shapes,
)
from tunefarm.codegen.cpu import Cpu
from tunefarm.codegen.indices import linear
from tunefarm.codegen.vectorize import reads
from tunefarm.ir.expressions import (
    Buffer,
    Expr,
    Var,
    is_float,
    size_of,
)

MOST_PATCHES = 128


@dataclass(frozen=True)
class _Window:
    """The image's `coordinate` is `position + tap`."""

    coordinate: Expr
    position: Var
    tap: Var


@dataclass(frozen=True)
class Plan:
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
        return dict.fromkeys(self.images, 1) | {
            w.position: self.size - w.tap.extent + 1 for w in self.windows
        }


@dataclass(frozen=True)
class Blocking:
    """`patches` are how many a block has along each axis of `outputs`."""

    patches: tuple[int, ...]
    count: int
    tile: Tile
    cost: float


def winograd_plans(problem: Contraction, cpu: Cpu, constants: Collection[Buffer]) -> Iterator[Plan]:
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
    if any(window.tap not in weights.axes for window in windows):
        return
    images = [a for a in problem.axes if a not in weights.axes and all(a is not w.position for w in windows)]
    groups = [axis for axis in problem.axes if axis in weights.axes and axis is not filters[-1]]
    constant = sole_constant(
        weights.value, set(constants) - {r.buffer for r in reads(image.value, problem.result)}
    )
    for size in transforms.SIZES:
        if all(window.tap.extent < size for window in windows) and size ** len(windows) <= 64:
            yield Plan(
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


def choose_blocking(plan: Plan, settings: Settings) -> Blocking:
    cpu, channels, vectors = plan.cpu, plan.channel.extent, ceiling(plan.filter.extent, plan.lanes)
    totals = [ceiling(axis.extent, each) for axis, each in plan.outputs.items()]
    options = [sorted({ceiling(total, n) for n in range(1, total + 1)}) for total in totals]
    weights = plan.points * channels * vectors
    is_far = weights * cpu.vector_bytes > cpu.l2_bytes // 2
    fetch = (
        (10 if weights * cpu.vector_bytes > 4 * cpu.l2_bytes else 5 * is_far) * cpu.vector_bytes / LINE_BYTES
    )
    found = []
    for patches in itertools.product(*([n for n in each if n <= MOST_PATCHES] for each in options)):
        if (rows := math.prod(patches)) > MOST_PATCHES:
            continue
        count = math.prod(map(ceiling, totals, patches))
        # Every panel is whole here, so a tile that does not divide the filters wastes work.
        tiles = [
            Tile(t.rows, t.vectors, t.cost * round_up(vectors, t.vectors) / vectors)
            for t in tile_shapes(cpu, rows, vectors)
        ]
        tile = settings.ranked(sorted(tiles, key=lambda tile: tile.cost))
        products = plan.points * (tile.cost * channels + 2 * rows * vectors)
        moved = rows * plan.points * (ceiling(channels, plan.lanes) + vectors)
        held = rows * plan.points * (channels + tile.vectors * plan.lanes) * size_of(plan.problem.dtype)
        spill = max(1 - cpu.l2_bytes * settings.height / 200 / held, 0)
        each = (
            max(products, fetch * weights) + fetch * weights / 4 + moved * (6 + 10 * spill + 2 / patches[-1])
        )
        rounds = round_up(count, cpu.threads) if count > 1 else 1
        found.append(
            Blocking(
                patches,
                count,
                tile,
                volume(plan.groups) * (rounds * each + (8 * weights if plan.constant is None else 0)),
            )
        )
    return min(found, key=lambda each: each.cost)
