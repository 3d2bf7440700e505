"""Building a hand-written kernel from its log alone, with none of its workload's Python."""

import base64
import pickle
from pathlib import Path
from typing import Any

import msgspec

from tunefarm.checking.arguments import Argument
from tunefarm.kernels.c import GIVEN_FLAGS, CKernel
from tunefarm.kernels.cuda import CudaKernel
from tunefarm.kernels.opencl import OpenCLKernel
from tunefarm.kernels.python import PythonKernel
from tunefarm.kernels.spec import BuildSpec, CandidateOrder, Source
from tunefarm.kernels.workload import Kernel, Workload
from tunefarm.records.code import code_in, knobs_of
from tunefarm.records.lines import Trial, WorkloadInfo
from tunefarm.records.naming import label
from tunefarm.support.errors import InputError


def recorded_arguments(info: WorkloadInfo) -> tuple[Argument, ...]:
    return msgspec.convert(info.kernel.get("arguments", ()), tuple[Argument, ...])


def recorded_order(info: WorkloadInfo, trial: Trial) -> CandidateOrder:
    code = code_in(trial.recipe)
    try:
        kernel = _kernel(info, trial.recipe, code is not None)
    except (KeyError, TypeError, ValueError, ImportError, pickle.UnpicklingError):
        where = f"{info.source}, which is not there" if info.source else "another user's program"
        raise InputError(f"{label(info)!r} came from {where}. Name its file with --workload-file.") from None
    files = {name: text.encode("latin-1") for name, text in info.kernel["sources"].items()}
    source = Source.of(Workload(info.name, kernel, inputs=list))
    spec = BuildSpec(
        source=source, sizes=info.sizes, target=info.target, arguments=recorded_arguments(info), files=files
    )
    return CandidateOrder(spec, trial.recipe.get("knobs") or knobs_of(trial.config), None, code, trial.name)


def _kernel(info: WorkloadInfo, recipe: dict[str, Any], has_code: bool) -> Kernel:
    record = info.kernel
    if info.kind == "python":
        make: Any = (
            list if has_code and "make" not in record else pickle.loads(base64.b64decode(record["make"]))
        )
        return PythonKernel(make)
    if info.kind == "command":
        raise KeyError("The log does not hold a program's files.")
    named = (record["path"], record["function"])
    options = {"flags": record["flags"], "home": Path(record["home"])}
    if info.kind == "cuda":
        return CudaKernel(*named, grid=recipe["grid"], block=recipe["block"], **options)
    if info.kind == "opencl":
        return OpenCLKernel(
            *named, global_size=recipe["global_size"], local_size=recipe["local_size"] or None, **options
        )
    options["flags"] = recipe.get(GIVEN_FLAGS, record["flags"])
    paths = [record["path"], *record.get("others", ())]
    return CKernel(paths, record["function"], compiler=record["compiler"], **options)
