"""Finding an OpenCL kernel's data races with Oclgrind, a simulator, where the device cannot show them."""

import math
import re
import shutil
from pathlib import Path

import msgspec
import numpy as np

from tunefarm.checking.arguments import Argument
from tunefarm.checking.check import wrong_answer
from tunefarm.device.arena import Arena
from tunefarm.device.drivers.base import Placed
from tunefarm.device.drivers.opencl import OpenCLDriver
from tunefarm.pool import Environment, RemoteError, Scratch, StatefulWorker, TaskTimeout, WorkerDied
from tunefarm.protocol.opencl_program import FORMAT, OpenCLProgram
from tunefarm.protocol.requests import LOAD_SECONDS, Problem, Program
from tunefarm.records.status import Cause

_EVERY_GROUP_ITEMS = 4096  # A larger launch has only its first and last groups simulated.
_LOCAL_MEMORY = re.compile(r"\b(__)?local\b")
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_FINDING = re.compile(r"^(.*(?:data race|divergence detected).*?)(?: at (\w+ memory) .*)?$", re.MULTILINE)
_LINE = re.compile(r"At line (\d+) .*:\n\s*(.*)")
_LIMITS = ("--local-mem-size", str(64 << 20), "--max-wgsize", "8192", "--global-mem-size", str(1 << 40))


def seek_races(artifact: bytes, arena: Arena) -> str:
    """Raises CandidateFailure for a race.

    Gives a doubt if local memory is used and it cannot be simulated.
    """
    program, trouble = OpenCLProgram.read(artifact), "it is not installed (apt install oclgrind)"
    if oclgrind := shutil.which("oclgrind"):
        with Scratch() as scratch:
            trouble = _simulated(oclgrind, program, arena, scratch.path)
            report = log.read_text(errors="replace") if (log := scratch.path / "log").exists() else ""
        if finding := _FINDING.search(report):
            lines = " and ".join(
                f"line {number} ({text})" for number, text in dict(_LINE.findall(report)[:2]).items()
            )
            where = f" in {finding[2]}" * bool(finding[2]) + f", at {lines}" * bool(lines)
            raise wrong_answer(
                Cause.DATA_RACE, f"Oclgrind reports: {finding[1]}{where}. A GPU would show it."
            )
    if trouble and _LOCAL_MEMORY.search(_COMMENT.sub("", program.source)):
        return f"It uses local memory, whose races only Oclgrind shows on a CPU, and {trouble}."
    return ""


def _simulated(oclgrind: str, program: OpenCLProgram, arena: Arena, folder: Path) -> str:
    """What kept the simulation from its end, if anything."""
    contents = {index: buffer.data.tobytes() for index, buffer in arena.buffers.items()}
    (folder / "job").write_bytes(msgspec.msgpack.encode((program, arena.problem.arguments, contents)))
    is_large = any(math.prod(each.global_size) > _EVERY_GROUP_ITEMS for each in program.launches)
    command = [oclgrind, "--data-races", "--max-errors", "2", "--log", str(folder / "log"), *_LIMITS]
    environment = Environment(env={"TUNEFARM_OPENCL_DEVICE": "0"}, threads=1)
    with StatefulWorker(
        environment, timeout=LOAD_SECONDS, command_prefix=command + ["--quick"] * is_large
    ) as worker:
        try:
            worker.import_module(__name__, "oclgrind")
            worker.call("oclgrind.simulate", str(folder / "job"))
        except (RemoteError, TaskTimeout, WorkerDied) as error:
            return f"it could not run this kernel ({str(error).splitlines()[0].rstrip('.')})"
    return ""


def simulate(path: str) -> None:
    """Runs under Oclgrind, which stands in for every OpenCL driver."""
    job = tuple[OpenCLProgram, tuple[Argument, ...], dict[int, bytes]]
    program, arguments, contents = msgspec.msgpack.decode(Path(path).read_bytes(), type=job)
    driver = OpenCLDriver(0, 0)
    driver.open()
    placed = [Placed(each) for each in arguments]
    for index, each in enumerate(arguments):
        if each.role == "alias":
            placed[index] = placed[each.same_as]
        elif index in contents:
            placed[index] = Placed(each, driver.allocate(len(contents[index]) or 1), 0, len(contents[index]))
            driver.upload(placed[index].memory, np.frombuffer(contents[index] or b"\0", np.uint8))
    problem = Problem(key="", arguments=arguments)
    driver.load(msgspec.json.encode(program), Program(blob="", format=FORMAT), problem, placed).time_calls(
        1, None
    )
