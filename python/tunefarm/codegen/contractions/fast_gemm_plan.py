"""Which GEMMs the fast schemes fit, what they cost, and how their weights are laid out."""

import math
from dataclasses import dataclass
from functools import cached_property

from tunefarm.codegen import costs, loops
from tunefarm.codegen.contractions.filling import source_step
from tunefarm.codegen.contractions.methods import Settings
from tunefarm.codegen.contractions.packed_plan import Gemm
from tunefarm.codegen.contractions.schemes import Scheme
from tunefarm.codegen.contractions.tiles import Tile, store_cost, tile_shapes
from tunefarm.codegen.loops import Blocking
from tunefarm.ir.expressions import Buffer, Expr, Read, as_index, dot, row_major
from tunefarm.ir.sizes import Extent, Size, ceiling, fixed, most, round_up, typical

LEAST_DEPTH = LEAST_COLUMNS = 128
_KC = 384
_LEAST_MC = 128  # Each block of rows reads all the weights.
_PAIRED_TILES = (
    (12, 1),
    (8, 1),
    (4, 4),
)  # With one vector, each scalar is loaded by the operation that uses it.


def fits(gemm: Gemm) -> bool:
    """Constant float32 weights, and rows that are read along the reduction."""
    extents = gemm.column.extent, loops.volume(gemm.reduced)
    return (
        gemm.constant is not None
        and gemm.constant.dtype == gemm.problem.dtype == "float32"
        and not (gemm.batch or gemm.repeats or any(isinstance(each, Size) for each in extents))
        and most(extents[0]) >= LEAST_COLUMNS
        and most(extents[1]) >= LEAST_DEPTH
        and most(gemm.reduced[-1].extent) >= gemm.cpu.lanes("float32")
        and source_step(gemm.product.operands[0].inlined, gemm.reduced[-1]) == 1
    )


@dataclass(frozen=True)
class FastGemm:
    """A block of columns is `side` parts of `count` panels. The reduction is `side` parts of whole KCs."""

    gemm: Gemm
    scheme: Scheme
    is_paired: bool
    settings: Settings

    @property
    def lanes(self) -> int:
        return self.gemm.cpu.lanes("float32")

    @property
    def depth(self) -> int:
        return fixed(loops.volume(self.gemm.reduced))

    @property
    def width(self) -> int:
        return fixed(self.gemm.column.extent)

    @property
    def span(self) -> int:
        """The places of the reduction that one step takes: one from each equal part of a KC."""
        return 3 if self.is_paired else 1

    @cached_property
    def kc(self) -> int:
        part = ceiling(self.depth, self.scheme.side)
        return loops.even_size(part, _KC * 4 / 3 * self.settings.depth / 100, self.span)

    @property
    def depth_blocks(self) -> int:
        return ceiling(self.depth, self.scheme.side * self.kc)

    @property
    def padded_depth(self) -> int:
        return self.scheme.side * self.depth_blocks * self.kc

    @property
    def pitch(self) -> int:
        """Between two rows of a term. An odd number of lines keeps them in different cache sets."""
        line = costs.LINE_BYTES // 4
        return (ceiling(self.kc, line) | 1) * line

    @cached_property
    def mc(self) -> Blocking:
        cpu, rows, scheme = self.gemm.cpu, self.gemm.row.extent, self.scheme
        row_bytes = 4 * self.depth * scheme.terms / scheme.side**2
        size = int(max(cpu.l2_bytes / 3 / row_bytes, _LEAST_MC * 1.5) * self.settings.height / 100)
        if isinstance(rows, Size):
            return Blocking(rows, size)
        count = ceiling(rows, size)
        count = round_up(count, cpu.threads) if rows >= cpu.threads * _LEAST_MC else count
        return Blocking(rows, ceiling(rows, count))

    @property
    def is_parallel(self) -> bool:
        return self.gemm.cpu.threads > 1 and self.gemm.problem.products >= costs.PARALLEL_PRODUCTS

    @property
    def shares_rows(self) -> bool:
        """Whether threads take whole blocks of rows, and not parts of each."""
        return self.is_parallel and self.mc.is_fixed and self.mc.count % self.gemm.cpu.threads == 0

    @cached_property
    def tile(self) -> Tile:
        cpu, side = self.gemm.cpu, self.scheme.side
        rows: Extent = ceiling(self.mc.limit, side)
        vectors = ceiling(self.width, side * self.lanes)
        if self.is_paired:
            usual, shapes = (
                ceiling(self.mc.typical_size, side),
                _PAIRED_TILES[:: 1 if cpu.loads_for_every_operation else -1],
            )
            cost = max(usual, 4) * costs.PAIRED_PRODUCT
            return self.settings.ranked([Tile(mr, n, cost * round_up(vectors, n)) for mr, n in shapes])
        # Every panel is whole here, so a tile that does not divide the columns wastes work.
        tiles = [
            Tile(t.mr, t.vectors, t.cost * round_up(vectors, t.vectors) / vectors)
            for t in tile_shapes(cpu, rows, vectors)
        ]
        return self.settings.ranked(sorted(tiles, key=lambda tile: tile.cost))

    @property
    def nr(self) -> int:
        return self.tile.vectors * self.lanes

    @cached_property
    def count(self) -> int:
        """About as many as the cache suits, and of those the one that leaves least padding."""
        cpu, panels = self.gemm.cpu, ceiling(self.width, self.scheme.side * self.nr)
        wanted = max(int(cpu.l2_bytes / 8 * self.settings.width / 100 / (4 * max(self.kc, _KC) * self.nr)), 1)
        tasks = cpu.threads if self.is_parallel and not self.shares_rows else 1
        return min(range(wanted, 0, -1), key=lambda n: round_up(ceiling(panels, n), tasks) * (n + 0.1))

    @property
    def part(self) -> int:
        """The columns of one term."""
        return self.count * self.nr

    @property
    def nc(self) -> int:
        return self.scheme.side * self.part

    @property
    def column_blocks(self) -> int:
        return ceiling(self.width, self.nc)

    @property
    def cost(self) -> float:
        scheme, rows, problem = self.scheme, typical(self.gemm.row.extent), self.gemm.problem
        terms = scheme.terms / scheme.side**2  # For each element of an operand.
        products = typical(self.mc.count) * scheme.terms * self.depth_blocks * self.kc * self.tile.cost
        preparing = (costs.BALANCING + terms * costs.FAST_TERM) * self.depth / self.lanes + costs.BALANCED_ROW
        each = terms * costs.STORE * (2 * self.depth_blocks + 1) + store_cost(
            problem, self.gemm.column, self.lanes
        )
        return products + rows * (preparing + each * self.width / self.lanes)

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The parts of the packed constant, in order. "mixed" is read only for plain sums."""
        blocks, panels = self.column_blocks, (self.count, self.kc, self.nr)
        return {
            "is_dense": (1,),
            "steps": (self.depth,),
            "columns": (blocks, self.nc),
            "pairs": (blocks, self.scheme.terms * self.is_paired, self.part),
            "terms": (blocks, self.depth_blocks, self.scheme.terms, *panels),
            "mixed": (blocks, self.depth_blocks, len(self.scheme.mixed_blocks), *panels),
        }

    @cached_property
    def starts(self) -> dict[str, int]:
        starts, size = {}, 0
        for name, shape in (self.shapes | {"end": (0,)}).items():
            starts[name], size = size, size + round_up(math.prod(shape), costs.LINE_BYTES // 4)
        return starts

    def read(self, packed: Buffer, name: str, *indices: Expr | int, lanes: int = 1) -> Read:
        """From a part of the packed constant."""
        return Read(
            packed, dot(map(as_index, indices), row_major(self.shapes[name]), self.starts[name]), lanes
        )
