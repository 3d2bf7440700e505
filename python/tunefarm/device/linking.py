"""Linking on the device, for artifacts that the host could not link."""

import tarfile
import tempfile
from pathlib import Path

from tunefarm.support.errors import SetupError
from tunefarm.support.machine import c_compiler
from tunefarm.support.tools import CompileError, run_tool


def link_here(artifact: Path) -> Path:
    """Links an object file, or a tar of them, into `<artifact>.so` with this machine's compiler."""
    compiler = c_compiler()
    if not compiler:
        raise SetupError(
            "The device has no C compiler to link with. Install one there, or link on the host with "
            "--cross-compiler."
        )
    library = artifact.with_name(artifact.name + ".so")
    with tempfile.TemporaryDirectory(dir=artifact.parent) as folder:
        objects = [artifact]
        if artifact.suffix == ".tar":
            objects = []
            with tarfile.open(artifact) as archive:
                for number, member in enumerate(archive):
                    if (content := archive.extractfile(member) if member.isfile() else None) is not None:
                        objects.append(Path(folder, f"{number}{Path(member.name).suffix}"))
                        objects[-1].write_bytes(content.read())
        try:
            run_tool(compiler, "-shared", "-fPIC", "-Wl,-Bsymbolic", "-o", library, *objects, "-lm")
        except CompileError as error:
            raise RuntimeError(f"Linking on the device failed: {error.output.strip()}") from None
    return library
