"""Linking compiled kernels behind an entry point, into a library that stands alone."""

import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tunefarm.kernels.workload import Objects
from tunefarm.shipping import entry
from tunefarm.shipping.constants import Packs, with_packing
from tunefarm.shipping.entry import Launch
from tunefarm.shipping.interface import Interface
from tunefarm.support.errors import InputError
from tunefarm.support.tools import Command, companion, run_tool
from tunefarm.tvm_api import runtime
from tunefarm.tvm_api.entry_point import SCALARS

NATIVE = Path(__file__).with_name("native")
PACKED = "__tvm_ffi_main"
_OURS = re.compile(
    r"__TVMBackend(AllocWorkspace|FreeWorkspace|Parallel\w+)|TVMFFIErrorSetRaisedFromCStrParts|__tvm_set_\w+"
)
Choice = tuple[str, Objects]  # A C condition on `level` and `sizes`, and the code to run where it holds.


def link(
    name: str,
    interface: Interface,
    launch: Launch,
    folder: Path,
    compiler: Command,
    inputs: Sequence[object] = (),
    exported: Sequence[str] = (),
    linker: Command = (),
) -> Path:
    """`inputs` are the objects and options of the link. Only the entry point and `exported` are visible."""
    (folder / "entry.c").write_text(entry.source(name, interface, launch))
    headers = (f"-I{NATIVE}", f"-I{runtime.NATIVE}")
    run_tool(compiler, "-c", "-O2", "-fPIC", "-w", *headers, "entry.c", "-o", "shipped_entry.o", cwd=folder)
    public = [
        "tunefarm_*",
        PACKED,
        "__tvm_ffi__*",
        "__tvm_ffi_tunefarm_*",
        f"{name}_run",
        f"{name}_error",
        *[f"{name}_pack"] * bool(interface.constants),
        *exported,
    ]
    (folder / "symbols").write_text(f"{{ global: {'; '.join(public)}; local: *; }};")
    hiding = [] if launch.needs_tvm else ["-Xlinker", "--version-script=symbols", "-Xlinker", "-Bsymbolic"]
    libraries = ["-lm", "-lpthread"]
    run_tool(
        linker or compiler,
        "-shared",
        *hiding,
        "-o",
        "shipped.so",
        "shipped_entry.o",
        *inputs,
        *libraries,
        cwd=folder,
    )
    return folder / "shipped.so"


def link_kernels(
    name: str,
    interface: Interface,
    launch: Launch,
    choices: Sequence[Choice],
    folder: Path,
    compiler: Command,
    packs: Packs = (),
) -> Path:
    """The first choice whose condition holds is called.

    A lone C function stays visible under its own name.
    """
    kernels = list(dict.fromkeys(each for _, each in choices))
    first = kernels[0]
    keeps_name = len(kernels) == 1 and first.symbol != PACKED
    if keeps_name and first.symbol in (f"{name}_run", f"{name}_error"):
        raise InputError(
            f"The kernel's function is called {first.symbol}, as the library's own is. Choose another name."
        )
    symbols = _symbols(compiler, [path for each in kernels for path in each.files])
    needs_tvm = launch.device_type != "cpu" or any(
        "tvm" in each.lower() and not _OURS.fullmatch(each) for each in symbols.keys() - {PACKED}
    )
    inputs: list[object] = list(first.files)
    if not keeps_name:
        inputs = [
            _renamed(compiler, each, f"shipped_kernel{at}", folder, len(kernels) > 1)
            for at, each in enumerate(kernels)
        ]
    types = ["void *" if each.shape is not None else SCALARS[each.dtype] for each in interface.parameters]
    passed = ", ".join(
        f"arguments[{at}]" if "*" in kind else f"*({kind} *)arguments[{at}]" for at, kind in enumerate(types)
    )
    declarations, calls = [], []
    for at, each in enumerate(kernels):
        if each.symbol == PACKED:
            declarations.append(f"PackedFunction shipped_kernel{at};")
            calls.append(f"return call_packed(shipped_kernel{at}, sizes, extents, arguments);")
        else:  # Under another name in C, so that the user's may be any at all.
            label = f' __asm__("{each.symbol}")' * keeps_name
            declarations.append(f"void shipped_kernel{at}({', '.join(types) or 'void'}){label};")
            calls.append(f"return shipped_kernel{at}({passed}), 0;")
    options = [word for each in dict.fromkeys(each.link_options for each in kernels) for word in each]
    has_state = any(kind in "bBdDCVu" for kind in symbols.values()) or any(
        each.links_libraries for each in kernels
    )
    launch = replace(
        launch,
        declarations="\n".join(declarations),
        body=" ".join(
            [
                *(f"if ({when}) {calls[kernels.index(each)]}" for when, each in choices),
                "return KERNEL_FAILED;",
            ]
        ),
        takes_turns=first.symbol != PACKED and has_state,
        uses_openmp=any(each.startswith("GOMP_") for each in symbols),
        needs_tvm=needs_tvm,
    )
    if interface.constants:
        launch = with_packing(name, launch, interface, packs, "shipped_kernel0")
    return link(
        name,
        interface,
        launch,
        folder,
        compiler,
        [*inputs, *options],
        [first.symbol] * keeps_name,
        first.linker,
    )


def _symbols(compiler: Command, objects: Sequence[Path]) -> dict[str, str]:
    """Each with nm's letter for its kind."""
    lines = run_tool(companion(compiler, "nm"), "-P", *objects).decode(errors="replace").splitlines()
    return {
        words[0]: words[1] for words in map(str.split, lines) if len(words) > 1 and not words[0].endswith(":")
    }


def _renamed(compiler: Command, objects: Objects, symbol: str, folder: Path, isolate: bool) -> Path:
    """One object whose function is `symbol`. With `isolate`, its other names cannot meet another kernel's."""
    joined = folder / f"{symbol}.o"
    if len(objects.files) == 1 and objects.symbol == PACKED:
        shutil.copyfile(objects.files[0], joined)
    else:
        lto = (
            ["-flinker-output=nolto-rel", *objects.link_options]
            if "-flto" in " ".join(objects.link_options)
            else []
        )
        run_tool(
            compiler, "-r", "-nostdlib", *lto, "-Wl,--force-group-allocation", "-o", joined, *objects.files
        )
    hiding = ["--wildcard", "-G", symbol, "-G", "__TVMBackend*"] * isolate
    run_tool(companion(compiler, "objcopy"), "--redefine-sym", f"{objects.symbol}={symbol}", *hiding, joined)
    return joined
