"""What every candidate needs of a machine, tried with no candidate. Whatever stops it is the machine's."""

import mmap
import os
import tempfile
import threading
from pathlib import Path

from tunefarm.device.arena import Arena
from tunefarm.device.callers import Caller
from tunefarm.device.forked import ForkedSubject
from tunefarm.device.linking import link_here
from tunefarm.protocol.requests import Control
from tunefarm.records.failures import CandidateFailure
from tunefarm.support import surroundings
from tunefarm.support.surroundings import MachineFault

_LEAST_FILE_BYTES = 64 << 10
_WORKING_BYTES = 64 << 20  # Address space that a kernel may fairly expect beside its arguments.


def try_folder(folder: Path, size: int = 0) -> None:
    """Writes a file and maps it as code, as loading a library does. Raises OSError."""
    with tempfile.TemporaryFile(dir=folder) as file:
        file.write(bytes(max(size, _LEAST_FILE_BYTES)))
        file.flush()
        mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_EXEC).close()


def try_process(request: Control, arena: Arena, folder: Path) -> None:
    """Goes through a candidate's steps in a process like a candidate's. Raises MachineFault."""
    if request.needs_memory and surroundings.memory_is_taken():
        raise MachineFault(surroundings.MEMORY_TAKEN)
    subject = ForkedSubject(lambda: _StandIn(request, folder), arena, request.timing)
    try:
        subject.call()
    except CandidateFailure as failure:
        raise MachineFault(surroundings.explained(failure)) from None
    finally:
        subject.close()


class _StandIn(Caller):
    """A Caller whose loading needs what a kernel does, and whose calls do nothing."""

    def __init__(self, request: Control, folder: Path) -> None:
        try_folder(folder, request.artifact_bytes)
        if request.format in ("o", "tar"):
            (source := folder / f"{os.getpid()}.c").write_text("int control;\n")
            link_here(source)
        mmap.mmap(-1, _WORKING_BYTES, mmap.MAP_PRIVATE).close()
        together = threading.Barrier(request.problem.threads)
        for _ in range(request.problem.threads - 1):
            threading.Thread(target=together.wait, daemon=True).start()
        together.wait()

    def first_call(self) -> float:
        return 0.0

    def time_calls(self, calls: int) -> float:
        return 0.0
