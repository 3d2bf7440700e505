"""A tuning problem in the Auto-Tuning Association's T1 format, as a Workload.

Its expressions never reach eval.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from tunefarm.kernels.cuda import CudaKernel
from tunefarm.kernels.expressions import Expression
from tunefarm.kernels.opencl import OpenCLKernel
from tunefarm.kernels.space import Space
from tunefarm.kernels.workload import Kernel, Workload
from tunefarm.support.errors import InputError, unknown_name
from tunefarm.support.mistakes import LocatedError

MAX_ARGUMENT_BYTES = 8 << 30
_DEFAULT_THRESHOLD = 1e-4  # KTT's.
_TYPE = re.compile(r"(bool|u?int(?:8|16|32|64))|(half|float|double)(2|4|8|16)?")
_FLOATS = {"half": "float16", "float": "float32", "double": "float64"}
_KNOB_TYPES = {"int": int, "uint": int, "float": (int, float), "bool": int, "string": str}

Formula = int | str


class _Part(msgspec.Struct, rename="pascal", kw_only=True):
    """Keys that it does not name are for other tools."""


class _Parameter(_Part, kw_only=True):
    name: str
    type: Literal["int", "uint", "float", "bool", "string"]
    values: str | list[Any]


class _Condition(_Part):
    expression: str


class _Space(_Part):
    tuning_parameters: list[_Parameter]
    conditions: list[_Condition] = []


class _Extents(_Part, forbid_unknown_fields=True):
    x: Formula
    y: Formula = 1
    z: Formula = 1


class _Contents(_Part):
    name: str = ""
    fill_type: Literal["Constant", "Random", "Generator", "BinaryRaw"] = "Constant"
    fill_value: int | float | bool | None = None
    data_source: str = ""
    random_seed: Annotated[int, msgspec.Meta(ge=0)] | None = None


class _Argument(_Contents, kw_only=True):
    type: str
    memory_type: Literal["Scalar", "Vector"]
    size: Formula | None = None
    access_type: Literal["ReadOnly", "WriteOnly", "ReadWrite"] | None = None
    mem_type: str = ""  # Kernel Tuner's.


class _Reference(_Contents, kw_only=True):
    target_name: str
    validation_method: Literal[
        "AbsoluteDifference", "SideBySideComparison", "SideBySideRelativeComparison"
    ] = "SideBySideComparison"
    validation_threshold: float = _DEFAULT_THRESHOLD


class _Kernel(_Part):
    language: Literal["OpenCL", "CUDA"]
    kernel_name: str
    kernel_file: str
    global_size: _Extents
    local_size: _Extents
    global_size_type: Literal["OpenCL", "CUDA", "Vulkan"] | None = None
    compiler_options: list[str] = []
    shared_memory: int = 0
    arguments: list[_Argument] = []
    reference_arguments: list[_Reference] = []
    # Kernel Tuner launches by these, and the benchmark hub's GlobalSize does not agree with them.
    problem_size: list[int] | int | None = None
    grid_div_x: list[str] | None = None
    grid_div_y: list[str] | None = None
    grid_div_z: list[str] | None = None


class _Budget(_Part):
    type: Literal["TuningDuration", "ConfigurationCount", "ConfigurationFraction"]
    budget_value: Annotated[float, msgspec.Meta(gt=0)]


class _Problem(_Part):
    configuration_space: _Space
    kernel_specification: _Kernel
    budget: list[_Budget] = []


def workload_of(path: str, text: str) -> Workload:
    problem = _parsed(path, text)
    try:
        return _workload(problem, Path(path).parent)
    except (InputError, ArithmeticError) as error:
        raise LocatedError(f"{path}: {error}") from None


def budget_of(path: str, text: str, configurations: int) -> tuple[int | None, float | None]:
    """Trials and seconds."""
    given = {each.type: each.budget_value for each in _parsed(path, text).budget}
    counts = [given.get("ConfigurationCount"), given.get("ConfigurationFraction", 0) * configurations]
    return min(map(math.ceil, filter(None, counts)), default=None), given.get("TuningDuration")


def _parsed(path: str, text: str) -> _Problem:
    try:
        return msgspec.json.decode(text, type=_Problem)
    except (msgspec.DecodeError, RecursionError) as error:
        place = re.search(r"\(byte (\d+)\)", str(error))
        line = ":{}".format(text.encode()[: int(place[1])].count(b"\n") + 1) if place else ""
        raise LocatedError(
            f"{path}{line}: This is not a T1 problem that tunefarm can tune: {error}. "
            "Mend it, or write a workload file."
        ) from None


def _workload(problem: _Problem, folder: Path) -> Workload:
    spec, knobs = problem.kernel_specification, dict[str, Sequence[Any]]()
    for parameter in problem.configuration_space.tuning_parameters:
        if knobs.setdefault(parameter.name, values := _values(parameter)) is not values:
            raise InputError(f"The parameter {parameter.name!r} is given twice. Keep one.")
    sizes = {"ProblemSize": np.atleast_1d(spec.problem_size).tolist()} if spec.problem_size else {}
    conditions = [each.expression for each in problem.configuration_space.conditions]
    if spec.shared_memory or (spec.language == "CUDA" and any(each.mem_type for each in spec.arguments)):
        raise InputError(
            "SharedMemory and CUDA's constant memory cannot be set from outside the kernel. "
            "Declare the one inside it, and pass the other as an ordinary argument."
        )
    # In a Size, a knob's name stands for the list of its values.
    makers = [_maker(each, each, knobs | sizes, folder) for each in spec.arguments]
    vectors = {at: each for at, each in enumerate(spec.arguments) if each.memory_type == "Vector"}
    written = [at for at, each in vectors.items() if each.access_type != "ReadOnly"]
    is_declared = written and all(each.access_type for each in vectors.values())
    options: dict[str, Any] = {"outputs": written if is_declared else None}
    if spec.reference_arguments:
        options = _stated_answers(spec, makers, knobs | sizes, folder)

    def inputs(rng: np.random.Generator) -> list[Any]:
        return [
            make(np.random.default_rng(at) if spec.reference_arguments else rng)
            for at, make in enumerate(makers)
        ]

    space = Space(knobs, conditions)
    return Workload(
        spec.kernel_name,
        _kernel(spec, knobs, sizes, folder),
        lambda: space.for_sizes(sizes),
        inputs,
        **options,
    )


def _values(parameter: _Parameter) -> Sequence[Any]:
    values = parameter.values
    if isinstance(values, str):
        values = _expression(values, ("true", "false"))({"true": True, "false": False})
    kind: Any = _KNOB_TYPES[parameter.type]
    if not (isinstance(values, list | range) and all(isinstance(each, kind) for each in values)):
        raise InputError(
            f"The Values of {parameter.name!r} are not a list of {parameter.type}: {values!r:.80}."
        )
    return values


def _expression(formula: Formula, known: Any) -> Expression:
    expression = Expression(str(formula))
    if unknown := sorted(expression.names.difference(known)):
        raise InputError(f"{expression}: {unknown_name('name', unknown[0], known)}")
    return expression


def _kernel(spec: _Kernel, knobs: Mapping[str, Any], sizes: dict[str, Any], folder: Path) -> Kernel:
    names, divisors = [*knobs, *sizes], [spec.grid_div_x, spec.grid_div_y, spec.grid_div_z]
    local = [_expression(each, names) for each in msgspec.structs.astuple(spec.local_size)]
    is_divided = bool(sizes) and any(each is not None for each in divisors)
    if is_divided:
        whole = [Expression(str(each)) for each in [*sizes["ProblemSize"], 1, 1][:3]]
        per_group = [
            [_expression(each, names) for each in given] if given else [own]
            for given, own in zip(divisors, local, strict=True)
        ]
    else:
        whole = [_expression(each, names) for each in msgspec.structs.astuple(spec.global_size)]
        counts_items = (spec.global_size_type or spec.language) == "OpenCL"
        per_group = [[own] if counts_items else [] for own in local]

    def group(**knobs: Any) -> list[int]:
        return [int(each(knobs | sizes)) for each in local]

    def groups(**knobs: Any) -> list[int]:
        values = knobs | sizes
        return [
            math.ceil(int(extent(values)) / math.prod(each(values) for each in parts))
            for extent, parts in zip(whole, per_group, strict=True)
        ]

    def items(**knobs: Any) -> list[int]:
        if not is_divided and counts_items:  # Rounding these up would run a kernel beyond its data.
            return [int(each(knobs | sizes)) for each in whole]
        return [count * size for count, size in zip(groups(**knobs), group(**knobs), strict=True)]

    places = [folder / spec.kernel_file, folder.parent / spec.kernel_file]  # Where Kernel Tuner looks.
    path, flags = next(filter(Path.is_file, places), places[0]), spec.compiler_options
    if spec.language == "CUDA":
        return CudaKernel(path, spec.kernel_name, grid=groups, block=group, flags=flags, home=folder)
    flags = [
        each for each in flags if not each.startswith("-std=c++")
    ]  # Published problems have it, and OpenCL has not.
    return OpenCLKernel(path, spec.kernel_name, global_size=items, local_size=group, flags=flags, home=folder)


def _maker(
    argument: _Argument, contents: _Contents, names: Mapping[str, Any], folder: Path
) -> Callable[[np.random.Generator], Any]:
    """What makes a value with the type and size of `argument`."""
    called = f"The argument {contents.name!r}"
    if not (match := _TYPE.fullmatch(argument.type)) or (match[3] and argument.memory_type == "Scalar"):
        raise InputError(
            f"{called} has the type {argument.type!r}. Use a plain type, such as float or int32."
        )
    dtype, value = np.dtype(match[1] or _FLOATS[match[2]]), contents.fill_value
    if value is None and contents.fill_type == "Constant" and argument.access_type != "WriteOnly":
        raise InputError(f"{called} needs a FillValue, or another FillType.")
    if dtype.kind != "f" and value is not None and value != int(value):
        raise InputError(f"{called} is of type {argument.type}, and cannot hold {value}.")
    fill = dtype.type(value or 0) if dtype.kind == "f" else dtype.type(int(value or 0))
    is_scalar = argument.memory_type == "Scalar"
    size = 1 if is_scalar else argument.size and _expression(argument.size, names)(names)
    if (
        not isinstance(size, int | float)
        or size != int(size)
        or not 0 < size * dtype.itemsize <= MAX_ARGUMENT_BYTES
    ):
        raise InputError(
            f"{called} needs a Size: a whole number above 0, for at most {MAX_ARGUMENT_BYTES >> 30} GiB."
        )
    count = int(size) * int(match[3] or 1)

    def make(rng: np.random.Generator) -> Any:
        array: NDArray[Any] = np.full(count, fill)
        if contents.fill_type == "Random" and not (is_scalar and value is not None):
            rng = rng if contents.random_seed is None else np.random.default_rng(contents.random_seed)
            array[:] = rng.random(count) * (value or (1 if dtype.kind == "f" else 2))
        elif contents.fill_type == "Generator":
            element = _expression(contents.data_source, ["i"])
            numbers = np.broadcast_to(element.on_columns({"i": np.arange(count, dtype=np.float64)}), count)
            array[:] = [element({"i": i}) for i in range(count)] if np.isnan(numbers).any() else numbers
        elif contents.fill_type == "BinaryRaw":
            file = folder / contents.data_source
            if not file.is_file() or file.stat().st_size != array.nbytes:
                raise InputError(f"{called} needs a file {file} of {array.nbytes:,} bytes.")
            array = np.fromfile(file, dtype)
        return array[0] if is_scalar else array

    return make


def _stated_answers(
    spec: _Kernel,
    makers: Sequence[Callable[[np.random.Generator], Any]],
    names: Mapping[str, Any],
    folder: Path,
) -> dict[str, Any]:
    """A Workload's options.

    The file's answers hold for its own inputs alone, so the reference refuses others.
    """
    vectors = {each.name: at for at, each in enumerate(spec.arguments) if each.memory_type == "Vector"}
    answers = {}
    for each in spec.reference_arguments:
        if each.target_name not in vectors:
            raise unknown_name("TargetName", each.target_name, vectors)
        answers[vectors[each.target_name]] = _maker(
            spec.arguments[vectors[each.target_name]], each, names, folder
        )
    for at, argument in enumerate(spec.arguments):
        if (
            argument.memory_type == "Vector"
            and argument.access_type in ("WriteOnly", "ReadWrite")
            and at not in answers
        ):
            raise InputError(
                f"The output {argument.name!r} has no reference. Give one for every output, or for none."
            )
    read = [at for at, each in enumerate(spec.arguments) if each.access_type != "WriteOnly"]

    def reference(*given: Any) -> list[Any]:
        if not all(np.array_equal(given[at], makers[at](np.random.default_rng(at))) for at in read):
            raise ValueError("the problem's ReferenceArguments are for its own inputs")
        return [make(np.random.default_rng(0)) for make in answers.values()]

    strictest = min(spec.reference_arguments, key=lambda each: each.validation_threshold)
    tolerance = "rtol" if "Relative" in strictest.validation_method else "atol"
    return {
        "outputs": list(answers),
        "inplace": [at for at in answers if at in read],
        "reference": reference,
        tolerance: strictest.validation_threshold,
    }
