"""The code that packs a fast GEMM's constant: balanced, summed for each term, and in panels."""

from tunefarm.codegen import loops
from tunefarm.codegen.contractions.balancing import FLOAT, balance_weights
from tunefarm.codegen.contractions.fast_gemm_plan import FastGemm
from tunefarm.codegen.contractions.filling import fill
from tunefarm.codegen.contractions.schemes import signed_sum
from tunefarm.ir import expressions as ir
from tunefarm.ir.expressions import Buffer, Const, Expr, Read, Var
from tunefarm.ir.statements import Body


def pack_weights(plan: FastGemm, packed: Buffer, body: Body) -> None:
    gemm, scheme, lanes, width = plan.gemm, plan.scheme, plan.lanes, plan.column_blocks * plan.nc
    weights = body.scratch(FLOAT, plan.padded_depth, width, name="weights")
    for buffer in (packed, weights):
        fill(body, gemm.cpu, [place := Var("place", buffer.size)], Const(0, FLOAT), buffer, place)
    given = loops.flat_index(gemm.reduced) * width + gemm.column
    fill(body, gemm.cpu, [*gemm.reduced, gemm.column], gemm.product.operands[1].inlined, weights, given)
    starts = (plan.starts[name] for name in ("is_dense", "steps", "columns"))
    balance_weights(body, weights, plan.depth, lanes, packed, *starts)

    steps = plan.kc // plan.span
    extents = [plan.column_blocks, plan.depth_blocks, steps, plan.count, plan.tile.vectors]
    with body.loops(extents) as (block, depth_block, step, panel, vector):
        column, factors = panel * plan.nr + vector * lanes, []

        def store(name: str, place: int, within: int, value: Expr) -> None:
            at = plan.read(
                packed, name, block, depth_block, place, panel, step * plan.span + within, vector * lanes
            )
            body.store(packed, at.offset, value)

        for within in range(plan.span):
            corner = (depth_block * plan.kc + within * steps + step) * width + block * plan.nc + column
            blocks = [
                body.let(
                    Read(weights, corner + (k * plan.depth_blocks * plan.kc * width + j * plan.part), lanes)
                )
                for k in range(scheme.side)
                for j in range(scheme.side)
            ]
            factors.append([body.let(signed_sum(signs, blocks)) for signs in scheme.right])
            for term, value in enumerate(factors[-1]):
                store("terms", term, within, value)
            for number, mixed in enumerate(scheme.mixed_blocks):
                store("mixed", number, within, blocks[mixed])
        for term in range(scheme.terms) if plan.is_paired else ():
            total = plan.read(packed, "pairs", block, term, column, lanes=lanes)
            body.store(packed, total.offset, ir.fma(factors[0][term], factors[1][term], total))
