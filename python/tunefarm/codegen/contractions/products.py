"""The instruction that multiplies and adds, and the form in which it takes its operands."""

from dataclasses import dataclass

from tunefarm.codegen.contractions.operands import Operand
from tunefarm.codegen.cpu import Cpu
from tunefarm.ir import expressions as ir
from tunefarm.ir.expressions import Const, Expr, Op, Var
from tunefarm.ir.ranges import exact_range, fits, type_range

WORD = "int32"
# x86's sums of two neighbouring products, by the vector's bits.
_WORD_PAIRS = {
    128: "llvm.x86.sse2.pmadd.wd",
    256: "llvm.x86.avx2.pmadd.wd",
    512: "llvm.x86.avx512.pmaddw.d.512",
}
_BYTE_PAIRS = {
    128: "llvm.x86.ssse3.pmadd.ub.sw.128",
    256: "llvm.x86.avx2.pmadd.ub.sw",
    512: "llvm.x86.avx512.pmaddubs.w.512",
}


@dataclass(frozen=True, eq=False)
class Product:
    """Each operand of the contraction is that of `operands` plus that of `offsets`, if any.

    A lane of the sum gets the products of `group` neighbours. Offsets do not depend on reduced axes.
    """

    operands: tuple[Operand, Operand]
    offsets: tuple[Expr | None, Expr | None] = (None, None)
    group: int = 1
    intrinsic: str = ""

    @property
    def spare_registers(self) -> int:
        return int("pmadd" in self.intrinsic) + self.saturates

    @property
    def saturates(self) -> bool:
        """Whether it is exact only on weights that saturation.py has split."""
        return self.intrinsic in _BYTE_PAIRS.values()

    def step(self, total: Expr, a: Expr, b: Expr) -> Expr:
        """Groups may be given as their elements or as words."""
        if self.group == 1:
            return ir.fma(ir.reinterpret(a, total.dtype), ir.reinterpret(b, total.dtype), total)
        a, b = (ir.reinterpret(each, o.value.dtype) for each, o in zip((a, b), self.operands, strict=True))
        if self.saturates:
            pairs = ir.call_llvm(self.intrinsic, "int16", 2 * total.lanes, a, b)
            ones = Const(1, "int16", pairs.lanes)
            return total + ir.call_llvm(_WORD_PAIRS[32 * total.lanes], WORD, total.lanes, pairs, ones)
        if self.spare_registers:
            return total + ir.call_llvm(self.intrinsic, WORD, total.lanes, a, b)
        if b.dtype == "uint8":
            a, b = b, a
        return ir.call_llvm(self.intrinsic, WORD, total.lanes, total, a, b)

    def ones(self, side: int, lanes: int) -> Expr:
        return Const(1, self.operands[side].value.dtype, lanes * self.group)


def choose_product(
    cpu: Cpu, a: Operand, b: Operand, reduced: tuple[Var, ...], *, shift: bool = True
) -> Product:
    """The quickest that is exact. `b` is the cheaper to convert. Without `shift`, there are no offsets."""
    if a.value.dtype != WORD:
        return Product((a, b))
    bits, is_vnni = cpu.vector_bytes * 8, _has_vnni(cpu)
    (x, x_offset), (y, y_offset) = (_without_offset(o, reduced) if shift else (o.value, None) for o in (a, b))
    x_types, y_types = ([t for t in ("int8", "uint8") if fits(each, t)] for each in (x, y))
    if x_types and y_types and (is_vnni or cpu.has("dotprod")):
        other = {"int8": "uint8", "uint8": "int8"}
        pairs = [(t, other[t] if is_vnni else t) for t in x_types]
        x_type, y_type = next((pair for pair in pairs if pair[1] in y_types), pairs[0])
        if y_type not in y_types and shift:
            moved = 128 if y_type == "uint8" else -128
            y, y_offset = y + moved, Const(-moved, WORD) if y_offset is None else y_offset - moved
        if y_type in y_types or shift:
            on_arm = "aarch64.neon." + ("sdot" if x_type == "int8" else "udot")
            name = f"x86.avx512.vpdpbusd.{bits}" if is_vnni else on_arm
            narrowed = a.with_value(_narrow(x, x_type)), b.with_value(_narrow(y, y_type))
            return Product(narrowed, (x_offset, y_offset), 4, f"llvm.{name}")
    if cpu.family == "x86" and (bits != 256 or cpu.has("avx2")):
        name = f"llvm.x86.avx512.vpdpwssd.{bits}" if is_vnni else _WORD_PAIRS[bits]
        if fits(a.value, "int16") and fits(b.value, "int16"):
            x, y, x_offset, y_offset = a.value, b.value, None, None
        if fits(x, "int16") and fits(y, "int16"):
            narrowed = a.with_value(_narrow(x, "int16")), b.with_value(_narrow(y, "int16"))
            return Product(narrowed, (x_offset, y_offset), 2, name)
    return Product((a, b))


def saturating_product(cpu: Cpu, a: Operand, b: Operand, reduced: tuple[Var, ...]) -> Product | None:
    """Unsigned by signed bytes, on an x86 without VNNI. None where it does not apply."""
    bits = cpu.vector_bytes * 8
    if a.value.dtype != WORD or _has_vnni(cpu) or not cpu.has("avx2" if bits == 256 else "ssse3"):
        return None
    operands, offsets = [], []
    for operand, dtype, other, moved in ((a, "uint8", "int8", 128), (b, "int8", "uint8", -128)):
        value, offset = _without_offset(operand, reduced)
        if not fits(value, dtype):
            if not fits(value, other):
                return None
            value, offset = value + moved, Const(-moved, WORD) if offset is None else offset - moved
        operands.append(operand.with_value(_narrow(value, dtype)))
        offsets.append(offset)
    return Product((operands[0], operands[1]), (offsets[0], offsets[1]), 4, _BYTE_PAIRS[bits])


def _has_vnni(cpu: Cpu) -> bool:
    return cpu.has("avx512vnni") if cpu.vector_bytes == 64 else cpu.vector_bytes == 32 and cpu.has("avxvnni")


def _unwidened(value: Expr) -> Expr:
    """Without the casts that keep its value."""
    while value.op is Op.CAST and not ir.is_float(value.args[0].dtype) and fits(value.args[0], value.dtype):
        value = value.args[0]
    return value


def _narrow(value: Expr, dtype: str) -> Expr:
    return ir.cast(_unwidened(value), dtype)


def _without_offset(operand: Operand, reduced: tuple[Var, ...]) -> tuple[Expr, Expr | None]:
    """A quantized value less its zero point, as the value and the negated zero point."""
    value = _unwidened(operand.value)
    if value.op in (Op.ADD, Op.SUB) and not ir.uses(value.args[1], *reduced, *operand.windows):
        core, offset = (ir.cast(each, WORD) for each in value.args)
        # In a narrower type the difference must not wrap around.
        if ir.BITS[value.dtype] >= 32 or exact_range(value) not in (None, type_range(value.dtype)):
            return core, offset if value.op is Op.ADD else 0 - offset
    return operand.value, None
