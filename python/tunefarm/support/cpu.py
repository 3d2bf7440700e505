"""The instructions that code may use, and those that this CPU has.

Features have the names of /proc/cpuinfo. A CPU's model implies some, but a hypervisor or an emulator may hide
them, so the CPU itself is asked.
"""

import ctypes
import itertools
import os
import platform
from collections.abc import Collection, Iterable
from functools import cache
from typing import NamedTuple

from tunefarm.support.errors import InputError, unknown_name
from tunefarm.support.machine import architecture, cpu_info

LIMIT_VARIABLE = "TUNEFARM_ISA"  # A level of x86-64. This process then shows no feature beyond it.
_EAX, _EBX, _ECX, _EDX = range(4)
_EXTENDED = 0x80000001
_AT_HWCAP, _AT_HWCAP2 = 16, 26


class Feature(NamedTuple):
    """On x86-64, `word` is CPUID's leaf, subleaf and register. On AArch64 it is a key of getauxval."""

    llvm: str
    word: tuple[int, ...]
    bit: int
    state: int = 0  # The bits of XCR0 that the system must have set, to save the registers that it uses.


def _bits(word: tuple[int, ...], state: int, **bits: int) -> dict[str, Feature]:
    return {
        name: Feature(_LLVM_NAMES.get(name, name.replace("_", "")), word, bit, state)
        for name, bit in bits.items()
    }


_LLVM_NAMES = {
    "pni": "sse3",
    "sse4_1": "sse4.1",
    "sse4_2": "sse4.2",
    "bmi1": "bmi",
    "abm": "lzcnt",
    "apx": "egpr",
    "pclmulqdq": "pclmul",
    "sha_ni": "sha",
    "amx_tile": "amx-tile",
    "amx_int8": "amx-int8",
    "amx_bf16": "amx-bf16",
    "avx10": "avx10.2",
    "asimddp": "dotprod",
    "asimdhp": "fullfp16",
    "asimdfhm": "fp16fml",
    "asimdrdm": "rdm",
    "atomics": "lse",
    "lrcpc": "rcpc",
    "fcma": "complxnum",
}
_YMM, _ZMM, _TILES, _APX = 0x6, 0xE6, 0x60000, 0x80000
# Those that a compiler may use without being asked to.
FEATURES = {
    "x86_64": {
        **_bits((1, 0, _ECX), 0, ssse3=9),
        **_bits((_EXTENDED, 0, _ECX), 0, sse4a=6),
        **_bits((1, 0, _ECX), 0, popcnt=23, movbe=22),
        **_bits((7, 0, _EBX), 0, bmi2=8, adx=19),
        **_bits((1, 0, _ECX), _YMM, avx=28),
        **_bits((7, 0, _EBX), _YMM, avx2=5),
        **_bits((1, 0, _ECX), _YMM, fma=12),
        **_bits((_EXTENDED, 0, _ECX), _YMM, fma4=16, xop=11),
        **_bits((1, 0, _ECX), _YMM, f16c=29),
        **_bits((7, 0, _ECX), 0, gfni=8),
        **_bits(
            (7, 0, _EBX), _ZMM, avx512f=16, avx512cd=28, avx512dq=17, avx512bw=30, avx512vl=31, avx512ifma=21
        ),
        **_bits((7, 0, _ECX), _ZMM, avx512vbmi=1, avx512_vbmi2=6, avx512_vnni=11, avx512_bitalg=12),
        **_bits((7, 0, _ECX), _ZMM, avx512_vpopcntdq=14),
        **_bits((7, 1, _EAX), _ZMM, avx512_bf16=5),
        **_bits((7, 0, _EDX), _ZMM, avx512_fp16=23),
        **_bits((1, 0, _ECX), 0, pni=0, sse4_1=19, sse4_2=20),
        **_bits((7, 0, _EBX), 0, bmi1=3),
        **_bits((_EXTENDED, 0, _ECX), 0, abm=5),
        **_bits((7, 1, _EAX), _YMM, avx_vnni=4, avx_ifma=23),
        **_bits((7, 1, _EDX), _YMM, avx_vnni_int8=4, avx_ne_convert=5, avx_vnni_int16=10),
        **_bits((7, 1, _EDX), _APX, apx=21),
        **_bits((0x24, 0, _EBX), _ZMM, avx10=1),  # The low byte is the version, so this bit says 2 or 3.
    },
    "aarch64": {
        **_bits((_AT_HWCAP,), 0, sve=22),
        **_bits((_AT_HWCAP2,), 0, sve2=1, i8mm=13, bf16=14),
        **_bits(
            (_AT_HWCAP,), 0, asimddp=20, asimdhp=10, asimdfhm=23, asimdrdm=12, atomics=8, lrcpc=15, fcma=14
        ),
    },
}
# Those that code uses only by naming their instructions.
INTRINSIC_FEATURES = {
    **_bits((1, 0, _ECX), 0, aes=25, pclmulqdq=1),
    **_bits((7, 0, _ECX), _YMM, vaes=9, vpclmulqdq=10),
    **_bits((7, 0, _EBX), 0, sha_ni=29),
    **_bits((7, 0, _EDX), _TILES, amx_tile=24, amx_int8=25, amx_bf16=22),
}
# What each of x86-64's levels adds to the one before. GCC and LLVM both know them by these names.
X86_LEVELS = {
    "x86-64": "",
    "x86-64-v2": "pni ssse3 sse4_1 sse4_2 popcnt",
    "x86-64-v3": "avx avx2 bmi1 bmi2 f16c fma abm movbe",
    "x86-64-v4": "avx512f avx512bw avx512cd avx512dq avx512vl",
}
_MACROS = {
    "apx": "__APX_F__",
    **{
        name: f"__ARM_FEATURE_{word}"
        for name, word in {"sve": "SVE", "sve2": "SVE2", "asimddp": "DOTPROD"}.items()
    },
    "i8mm": "__ARM_FEATURE_MATMUL_INT8",
    "bf16": "__ARM_FEATURE_BF16",
    "atomics": "__ARM_FEATURE_ATOMICS",
    "asimdhp": "__ARM_FEATURE_FP16_VECTOR_ARITHMETIC",
    "asimdrdm": "__ARM_FEATURE_QRDMX",
}
_GLIBC_LEAVES = {(1, 0): 0, (7, 0): 1, (_EXTENDED, 0): 2, (7, 1): 6, (0x24, 0): 9}
_UNLISTED = ("avx_ifma", "avx_vnni_int8", "avx_ne_convert", "avx_vnni_int16", "apx", "avx10")  # By Linux.


def known(machine: str) -> dict[str, Feature]:
    return FEATURES.get(machine, {}) | (INTRINSIC_FEATURES if machine == "x86_64" else {})


def this_machine() -> str:
    return architecture(platform.machine())


@cache
def here() -> tuple[str, ...]:
    """This CPU's features. Under an emulator /proc/cpuinfo is the host's, so it is not believed alone."""
    listed = set((cpu_info().get("flags") or cpu_info().get("Features", "")).split())
    table, libc = known(this_machine()), ctypes.CDLL(None)
    if this_machine() == "aarch64":
        libc.getauxval.restype = ctypes.c_ulong
        return tuple(
            sorted(name for name, each in table.items() if libc.getauxval(*each.word) >> each.bit & 1)
        )
    if leaf := getattr(libc, "__x86_get_cpuid_feature_leaf", None):  # Since glibc 2.33.
        leaf.restype = ctypes.POINTER(ctypes.c_uint32)
        listed.update(_UNLISTED)
        listed -= {
            name
            for name, each in table.items()
            if not leaf(_GLIBC_LEAVES[each.word[0], each.word[1]])[each.word[2]] >> each.bit & 1
        }
    if level := os.environ.get(LIMIT_VARIABLE):
        listed &= set(of_level(level))
    return tuple(sorted(listed))


def model() -> str:
    """A virtual machine may give several generations one name, so their numbers are added."""
    info = cpu_info()
    name = info.get("model name") or info.get("CPU part") or this_machine()
    if {"cpu family", "model"} <= info.keys():
        name = f"{name} (family {info['cpu family']}, model {info['model']})"
        if this_machine() == "aarch64":  # Only x86 has families, so the file is an emulator's host's.
            return f"aarch64 emulated by {name}"
    return f"{level} subset of {name}" if (level := os.environ.get(LIMIT_VARIABLE)) else name


def limit_to(level: str) -> None:
    """From now on, this process and its children show no feature beyond a level of x86-64."""
    if missing := [name for name in of_level(level) if name not in here()]:
        raise InputError(f"This CPU cannot stand for {level}: it lacks {', '.join(missing)}.")
    os.environ[LIMIT_VARIABLE] = level
    here.cache_clear()


def of_level(level: str) -> list[str]:
    if level not in X86_LEVELS:
        raise unknown_name("level", level, X86_LEVELS)
    return " ".join(list(X86_LEVELS.values())[: list(X86_LEVELS).index(level) + 1]).split()


def of_llvm(machine: str, llvm_features: Collection[str]) -> tuple[str, ...]:
    return tuple(
        sorted(name for name, each in FEATURES.get(machine, {}).items() if each.llvm in llvm_features)
    )


def of_macros(machine: str, macros: Collection[str], intrinsics: bool) -> tuple[str, ...]:
    """From the macros that a C compiler defines."""
    table = known(machine) if intrinsics else FEATURES.get(machine, {})
    spelt = {
        name: f"__{each.llvm.upper().replace('.', '_').replace('-', '_')}__" for name, each in table.items()
    }
    return tuple(sorted(name for name in table if _MACROS.get(name, spelt[name]) in macros))


def llvm_names(machine: str, features: Iterable[str]) -> list[str]:
    """Of those among `features` that a compiler may use."""
    wanted = set(features)
    return [each.llvm for name, each in FEATURES.get(machine, {}).items() if name in wanted]


def generic_cpu(machine: str, features: Collection[str]) -> str | None:
    """The most capable CPU name that implies only these features. None for an unknown architecture."""
    if machine != "x86_64":
        return "generic" if machine in FEATURES else None
    return list(itertools.takewhile(lambda level: set(of_level(level)) <= set(features), X86_LEVELS))[-1]


def corrections(machine: str, implied: Collection[str], features: Collection[str]) -> list[str]:
    """The -mattr list that turns what a model's name implies, in LLVM's words, into `features`."""
    table = FEATURES.get(machine, {}) if features else {}
    added = [f"+{each.llvm}" for name, each in table.items() if name in features and each.llvm not in implied]
    # Removals go last, since adding a feature also adds those that it builds on.
    return added + [
        f"-{each.llvm}" for name, each in table.items() if name not in features and each.llvm in implied
    ]
