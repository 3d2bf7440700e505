"""The operator tests of the installed onnx package, each compiled to a library and run.

A test counts if its tensors hold plain numbers and onnxruntime passes it. Integer inputs that decide shapes
or axes become constants. A test is right, refused or wrong; the model's own check, which would refuse a wrong
one, is left out. All of them take about ten minutes.
"""

import argparse
import random
import re
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

from tunefarm import InputError
from tunefarm.kernels.tir.building import complete_target
from tunefarm.kernels.toolchain import Toolchain
from tunefarm.models.building import ModelBuilder
from tunefarm.models.importing import imported
from tunefarm.models.loaded import load_model
from tunefarm.models.onnx_operators.table import TYPES
from tunefarm.models.passes.pipeline import optimised
from tunefarm.models.sources import source_of
from tunefarm.shipping.networks import interface_of

LEAST_RIGHT = 0.92
SHAPE_LIKE = re.compile(
    r"(.*_)?(shape|axes|axis|starts?|ends|steps?|pads|sizes?|split|repeats|limit|delta|depth|length|count|bins|rate)"
    r"|[kK]|x_shape|frame_step"
)


def array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def tensors(case):
    """The inputs by name, and the outputs."""
    graph, (inputs, outputs) = case.model.graph, case.data_sets[0]
    return {each.name: array(value) for each, value in zip(graph.input, inputs, strict=True)}, list(
        map(array, outputs)
    )


def agree(got, expected, case):
    """Within the test's own tolerance, or what rounding leaves of a value that should be 0."""
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return False
    if "float" not in got.dtype.name:
        return np.array_equal(got, expected)
    got, wanted = got.astype(float), expected.astype(float)
    rounding = {2: 2**-7 if "bfloat" in expected.dtype.name else 2**-10}.get(expected.itemsize, 2**-20)
    floor = rounding * np.abs(wanted).max(where=np.isfinite(wanted), initial=0)
    return np.allclose(got, wanted, max(case.rtol, 2 * rounding), max(case.atol, floor), equal_nan=True)


def counts(case):
    ends = [*case.model.graph.input, *case.model.graph.output]
    kinds = [each.type.tensor_type.elem_type for each in ends]
    if not all(kind and onnx.helper.tensor_dtype_to_np_dtype(kind).name in TYPES for kind in kinds):
        return False
    inputs, outputs = tensors(case)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        answers = onnxruntime.InferenceSession(case.model.SerializeToString(), options).run(None, inputs)
    except Exception:
        return False
    return all(agree(got, expected, case) for got, expected in zip(answers, outputs, strict=True))


def chosen(count=None, seed=0, pattern=""):
    with warnings.catch_warnings(action="ignore"):
        cases = sorted(load_model_tests(kind="node"), key=lambda case: case.name)
    for case in cases:
        case.model = case.model or onnx.load(Path(case.model_dir, "model.onnx"))
        case.data_sets = case.data_sets or [stored(Path(case.model_dir, "test_data_set_0"))]
    random.Random(seed).shuffle(cases)
    found = (case for case in cases if re.search(pattern, case.name) and counts(case))
    return [case for _, case in zip(range(count or len(cases)), found, strict=False)]


def stored(folder):
    """Older releases of onnx keep their tests in files."""
    return [
        [onnx.TensorProto.FromString(n.read_bytes()) for n in sorted(folder.glob(f"{side}_*"))]
        for side in ("input", "output")
    ]


def prepared(case, path):
    """Writes the model, and gives the inputs that are left."""
    model, (inputs, _) = onnx.ModelProto.FromString(case.model.SerializeToString()), tensors(case)
    is_all_shapes = re.search("window|constantofshape|tile", case.name)
    for name, value in list(inputs.items()):
        if value.dtype.kind == "i" and value.ndim < 2 and (is_all_shapes or SHAPE_LIKE.fullmatch(name)):
            model.graph.initializer.append(numpy_helper.from_array(inputs.pop(name), name))
    onnx.save(model, path)
    return inputs


def verdict(case, builder, folder):
    inputs = prepared(case, path := folder / "model.onnx")
    try:
        model = imported(source_of(path, inputs, {}, folder))
    except InputError as error:
        return "refused", " ".join(str(error).splitlines()[1:-1] or [str(error)]).strip()
    graph = optimised(model.graph)
    builder.build(graph, interface_of(graph, model.output_names, {}), {}, library := folder / "model.so")
    try:
        answers = load_model(library)(inputs)
    except InputError as error:
        return "refused", str(error)
    is_right = all(agree(*pair, case) for pair in zip(answers, tensors(case)[1], strict=True))
    return "right" if is_right else "wrong", ""


def verdicts(cases):
    target = complete_target({"kind": "llvm", "num-cores": 1})
    with tempfile.TemporaryDirectory() as folder:
        builder = ModelBuilder(target, Toolchain().compiler(target), Path(folder))
        for case in cases:
            try:
                yield case.name, *verdict(case, builder, Path(folder))
            except Exception as error:
                yield case.name, "failed", f"{type(error).__name__}: {str(error).strip()[-300:]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", type=int, help="Run only so many, chosen by the seed.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--match", default="", help="Run only tests whose names match this expression.")
    options, tally = parser.parse_args(), Counter()
    for name, outcome, reason in verdicts(chosen(options.sample, options.seed, options.match)):
        tally[outcome] += 1
        if outcome != "right":
            print(f"{outcome}: {name} {reason}", flush=True)
    share = tally["right"] / tally.total()
    print(f"onnx {onnx.__version__}: {tally.total()} tests, {share:.1%} right; {dict(tally)}")
    return bool(tally["wrong"] or share < LEAST_RIGHT)


if __name__ == "__main__":
    sys.exit(main())
