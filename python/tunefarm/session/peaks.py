"""A kind of CPU's arithmetic and memory peaks: measured once, by an ordinary call on the device, and kept."""

import contextlib
from pathlib import Path

import msgspec
import numpy as np

from tunefarm.checking.arguments import Argument
from tunefarm.pool import Scratch
from tunefarm.protocol.job import Job
from tunefarm.protocol.requests import Description, Problem
from tunefarm.records.failures import CandidateFailure
from tunefarm.records.lines import Peaks, WorkloadInfo, digest, fingerprint
from tunefarm.records.roofline import bound_of, can_be_bounded
from tunefarm.session.pipeline import Pipeline
from tunefarm.support import cpu, machine
from tunefarm.support.errors import TunefarmError
from tunefarm.support.files import whole_file
from tunefarm.support.surroundings import MachineFault
from tunefarm.support.tools import CompileError, run_tool
from tunefarm.tvm_api.runtime import NATIVE
from tunefarm.tvm_api.targets import device_type_of

_SOURCES = (NATIVE / "tunefarm_abi.h", Path(__file__).with_suffix(".c"))
_ARITHMETIC = ("float32", "float64", "int8")  # In the order of peaks.c.
_SIZES = [1 << power for power in range(14, 27)]  # From within the first cache to beyond most last ones.
_FLAGS = {
    **{name: f"-m{name.replace('_', '')}" for name in ("avx", "avx2", "fma", "avx512f", "avx512bw")},
    "avx512_vnni": "-mavx512vnni",
    "avx_vnni": "-mavxvnni",
    "asimddp": "-march=armv8.2-a+dotprod",
}


def with_peaks(pipeline: Pipeline, info: WorkloadInfo, best_seconds: float | None = None) -> WorkloadInfo:
    """`info` with its device's peaks, which go into the log too. As it was, if they are of no use or unknown.

    Peaks that `best_seconds` beats may have been measured on a busy device, and are measured again.
    """
    if not can_be_bounded(info) or device_type_of(info.target) != "cpu":
        return info
    if info.peaks and not _is_beaten(info, best_seconds):
        return info
    device, threads = pipeline.runner.device("cpu"), int(info.target.get("num-cores") or 1)
    if device is None or device.machine not in cpu.FEATURES:
        return info
    source = b"".join(each.read_bytes() for each in _SOURCES)
    name = fingerprint(pipeline.runner.key, device.model, device.cpu_features, threads, digest(source))
    path = machine.cache_folder() / f"peaks-{name}.json"
    with contextlib.suppress(OSError, msgspec.DecodeError):
        info = msgspec.structs.replace(info, peaks=msgspec.json.decode(path.read_bytes(), type=Peaks))
    if info.peaks is None or _is_beaten(info, best_seconds):
        # The winner stands without them, as on a host that has no compiler for the device.
        with contextlib.suppress(TunefarmError, CompileError, CandidateFailure, MachineFault, OSError):
            peaks = _measured(pipeline, device, threads, source)
            info = msgspec.structs.replace(info, peaks=_higher(peaks, info.peaks or peaks))
            with whole_file(path) as file:
                file.write(msgspec.json.encode(info.peaks))
    if info.peaks:
        pipeline.journal.describe(info)
    return info


def _is_beaten(info: WorkloadInfo, seconds: float | None) -> bool:
    return bool(seconds and (bound := bound_of(info)) and bound.seconds > seconds)


def _higher(new: Peaks, old: Peaks) -> Peaks:
    """Noise only ever lowers a rate."""
    earlier = dict(old.bytes_per_second)
    return Peaks(
        {kind: max(rate, old.flops_per_second.get(kind, 0)) for kind, rate in new.flops_per_second.items()},
        [(size, max(rate, earlier.get(size, 0))) for size, rate in new.bytes_per_second],
    )


def _measured(pipeline: Pipeline, device: Description, threads: int, source: bytes) -> Peaks:
    sizes, zeros = np.array(_SIZES, "int64"), np.zeros(len(_ARITHMETIC) + len(_SIZES))
    blobs = {digest(each.tobytes()): each.tobytes() for each in (sizes, zeros)}
    arguments = (
        *(Argument(role="scalar", dtype="int64", value=each) for each in (threads, len(sizes))),
        Argument(role="input", dtype="int64", shape=sizes.shape, initial=digest(sizes.tobytes())),
        Argument(role="inout", dtype="float64", shape=zeros.shape, initial=digest(zeros.tobytes())),
    )
    problem = Problem(key="peaks", arguments=arguments, threads=threads, machine=device.machine)
    if not (compiler := pipeline.builder.toolchain.compiler({"mtriple": device.machine})):
        raise CompileError("There is no compiler for the device.")
    flags = [flag for name, flag in _FLAGS.items() if name in device.cpu_features]
    with Scratch() as scratch:
        (scratch.path / "peaks.c").write_bytes(source)
        options = ("-O2", "-ffp-contract=fast", "-shared", "-fPIC", "-pthread", "-pipe", *flags)
        run_tool(compiler, *options, "-o", "peaks.so", "peaks.c", cwd=scratch.path)
        job = Job.of(problem, blobs, scratch.path / "peaks.so")
    with pipeline.timing() as runner:
        rates = [float(f"{each:.4g}") for each in np.frombuffer(runner.call(job).changed[3])]
    return Peaks(dict(zip(_ARITHMETIC, rates, strict=False)), list(zip(_SIZES, rates[3:], strict=True)))
