"""The control build, which runs in a worker. Whatever stops it is no candidate's fault."""

import tempfile
import uuid
from pathlib import Path

from tunefarm.builder.cache import ArtifactCache
from tunefarm.builder.worker import Order
from tunefarm.kernels.toolchain import Toolchain, run_tool
from tunefarm.support.machine import c_compiler
from tunefarm.support.surroundings import explained

# A tool that has filled the disk removes what it wrote, which may leave room for a smaller build.
_BALLAST_BYTES = 2 << 20


def build_control(known_good: Order | None, toolchain: Toolchain, cache: ArtifactCache) -> str | None:
    """What went wrong, if anything. Until a candidate has been built, a small C function stands in."""
    try:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (artifact := folder / "ballast.o").write_bytes(bytes(_BALLAST_BYTES))
            if known_good is not None:
                artifact = known_good.plan(toolchain).make(folder)
            elif compiler := c_compiler():
                (folder / "control.c").write_text("int control(int x) { return x + 1; }\n")
                run_tool(compiler, "-O2", "-shared", "-fPIC", "-o", "control.so", "control.c", cwd=folder)
                artifact = folder / "control.so"
            cache.add(f"control-{uuid.uuid4().hex}", artifact).unlink(missing_ok=True)
    except Exception as error:
        return explained(error)
    return None
