"""The instructions that a target may use, against those that a machine reports.

A CPU's model name implies features, but a hypervisor may hide some, and LLVM may not know the model.
"""

import itertools
from collections.abc import Collection, Iterable

# LLVM's name and /proc/cpuinfo's, for each feature that a compiler may use without being asked to.
_X86_ALIKE = "ssse3 sse4a popcnt movbe bmi2 adx avx avx2 fma fma4 xop f16c gfni"
_AVX512_ALIKE = "avx512f avx512cd avx512dq avx512bw avx512vl avx512ifma avx512vbmi"
_AVX512_UNDERSCORED = "vbmi2 vnni bitalg vpopcntdq bf16 fp16"
_REPORTED_NAMES = {
    "x86_64": {
        **{name: name for name in f"{_X86_ALIKE} {_AVX512_ALIKE}".split()},
        **{f"avx512{name}": f"avx512_{name}" for name in _AVX512_UNDERSCORED.split()},
        "sse3": "pni",
        "sse4.1": "sse4_1",
        "sse4.2": "sse4_2",
        "bmi": "bmi1",
        "lzcnt": "abm",
        "avxvnni": "avx_vnni",
    },
    "aarch64": {
        **{name: name for name in ("sve", "sve2", "i8mm", "bf16")},
        "dotprod": "asimddp",
        "fullfp16": "asimdhp",
        "fp16fml": "asimdfhm",
        "rdm": "asimdrdm",
        "lse": "atomics",
        "rcpc": "lrcpc",
        "complxnum": "fcma",
    },
}
# What each of x86-64's levels adds to the one before. GCC and LLVM both know them by these names.
_X86_LEVELS = {
    "x86-64-v2": "pni ssse3 sse4_1 sse4_2 popcnt",
    "x86-64-v3": "avx avx2 bmi1 bmi2 f16c fma abm movbe",
    "x86-64-v4": "avx512f avx512bw avx512cd avx512dq avx512vl",
}
_ARM_MACROS = {"__ARM_FEATURE_SVE": "sve", "__ARM_FEATURE_SVE2": "sve2", "__ARM_FEATURE_DOTPROD": "asimddp"}


def as_reported(machine: str, llvm_features: Iterable[str]) -> tuple[str, ...]:
    """The features that a device must report, as /proc/cpuinfo spells them."""
    names = _REPORTED_NAMES.get(machine, {})
    return tuple(sorted(names[feature] for feature in llvm_features if feature in names))


def of_macros(macros: Collection[str]) -> tuple[str, ...]:
    """The same, from the macros that a C compiler defines for a CPU."""
    x86 = {f"__{name.upper().replace('.', '_')}__": flag for name, flag in _REPORTED_NAMES["x86_64"].items()}
    return tuple(sorted(flag for macro, flag in (x86 | _ARM_MACROS).items() if macro in macros))


def usable(machine: str, reported: Collection[str]) -> list[str]:
    """LLVM's names for the features, among those reported, that a compiler may use."""
    return [name for name, flag in _REPORTED_NAMES.get(machine, {}).items() if flag in reported]


def generic_cpu(machine: str, reported: Collection[str]) -> str | None:
    """The most capable CPU name that implies only reported features. None for an unknown architecture."""
    if machine != "x86_64":
        return "generic" if machine in _REPORTED_NAMES else None
    reached = itertools.takewhile(lambda level: set(_X86_LEVELS[level].split()) <= set(reported), _X86_LEVELS)
    return ["x86-64", *reached][-1]


def corrections(machine: str, implied: Collection[str], reported: Collection[str]) -> list[str]:
    """The -mattr list that turns the features `implied` by a model's name into those `reported`."""
    names = _REPORTED_NAMES.get(machine, {}) if reported else {}
    added = [f"+{name}" for name, flag in names.items() if flag in reported and name not in implied]
    # Removals go last, since adding a feature also adds those that it builds on.
    return added + [f"-{name}" for name, flag in names.items() if flag not in reported and name in implied]
