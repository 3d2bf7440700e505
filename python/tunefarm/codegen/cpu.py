"""What the generators need to know about a CPU."""

import platform
from dataclasses import dataclass
from typing import Any

from tunefarm.ir.expressions import size_of
from tunefarm.tvm_api.emitting import cpu_has

_FEATURES = (
    *("sse2", "ssse3", "sse4.1", "sse4a", "avx", "avx2", "fma", "f16c", "avxvnni"),
    *("avx512f", "avx512bw", "avx512vl", "avx512dq", "avx512vnni", "avx512bf16", "avx512fp16"),
    "avx512vp2intersect",
    *("neon", "dotprod", "i8mm", "fullfp16"),
)
KIB = 1024


@dataclass(frozen=True)
class Cpu:
    """`family` is "x86", "arm" (64-bit) or "other". Cache sizes are for one core, and typical of the kind."""

    family: str
    features: frozenset[str]
    vector_bytes: int
    registers: int
    l1_bytes: int
    l2_bytes: int
    threads: int

    def lanes(self, dtype: str) -> int:
        return self.vector_bytes // size_of(dtype)

    def has(self, feature: str) -> bool:
        """By LLVM's name for the feature."""
        return feature in self.features

    @property
    def fma(self) -> bool:
        return self.family == "arm" or self.has("fma")

    @property
    def adds_beside_fma(self) -> bool:
        """Whether whole vectors have adders of their own, which a GEMM leaves idle: AMD's, from Zen 4."""
        return self.has("sse4a") and self.vector_bytes == 64

    @property
    def loads_for_every_operation(self) -> bool:
        """Zen 4 takes two cycles for each operation, and in that time can load a scalar for it."""
        return self.adds_beside_fma and not self.has("avx512vp2intersect")

    @property
    def converts_float16(self) -> bool:
        return self.family == "arm" or self.has("f16c")


def describe_cpu(target: dict[str, Any]) -> Cpu:
    """From the target alone, so that a configuration gives the same program on every machine."""
    machine = str(target.get("mtriple") or platform.machine()).split("-")[0].lower()
    family = {"x86_64": "x86", "amd64": "x86", "aarch64": "arm", "arm64": "arm"}.get(machine, "other")
    features = frozenset(cpu_has(target, _FEATURES))
    threads = max(int(target.get("num-cores", 1)), 1)
    if family == "arm":
        return Cpu(family, features, 16, 32, 64 * KIB, 512 * KIB, threads)
    if {"avx512f", "avx512bw", "avx512vl"} <= features:
        return Cpu(family, features, 64, 32, 32 * KIB, 1024 * KIB, threads)
    is_zen = "sse4a" in features
    l2_bytes = 512 * KIB if is_zen or "avxvnni" in features else 256 * KIB
    return Cpu(family, features, 32 if "avx" in features else 16, 16, 32 * KIB, l2_bytes, threads)
