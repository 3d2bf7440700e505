"""A model's library in the user's hands: from Python, C and TVM, in threads, forks and on older CPUs."""

import gc
import os
import runpy
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from support import ROOT
from tunefarm import InputError, load_model, tune_model
from tunefarm.models.onnx_runtime import under_onnxruntime
from tunefarm.support import cpu
from tunefarm.tvm_api.relax_graph import relax, tvm

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
Graph = runpy.run_path(str(ROOT / "configs/models/write_models.py"))["Graph"]
SAMPLES = ROOT / "tests/python/samples"
pytestmark = pytest.mark.usefixtures("warm_compiler")
on_x86 = pytest.mark.skipif(cpu.this_machine() != "x86_64", reason="it needs an x86-64 CPU")


def tokens(batch, length, last=None):
    ids = np.random.default_rng(length).integers(0, 50, (batch, length))
    ids[-1, -1] = ids[-1, -1] if last is None else last
    return [ids, np.ones_like(ids), np.zeros_like(ids)]


def tuned(folder, **options):
    """It has MiniLM's inputs and output."""
    graph, names = Graph(), ("input_ids", "attention_mask", "token_type_ids")
    words, kinds = (
        graph.node("Gather", graph.weight(n, 24, fan_in=1), names[at]) for n, at in ((50, 0), (2, 2))
    )
    mask = graph.node("Unsqueeze", graph.node("Cast", names[1], to=1), graph.constant([2], "int64"))
    shape = ["batch_size", "sequence_length"]
    model = graph.model(
        graph.node("Mul", graph.dense(graph.node("Add", words, kinds), 24, 384), mask), *shape, 384
    )
    del model.graph.input[:]
    model.graph.input.extend(onnx.helper.make_tensor_value_info(name, 7, shape) for name in names)
    onnx.save(model, path := folder / "minilm.onnx")
    sizes = {"batch_size": range(1, 4), "sequence_length": range(1, 41)}
    tune_model(path, sizes=sizes, trials=0, output=folder / "minilm.so", **options)
    return folder / "minilm.so"


@pytest.fixture(scope="module")
def library(tmp_path_factory, warm_compiler):
    return tuned(tmp_path_factory.mktemp("shipped"), threads=2)


@pytest.fixture(scope="module")
def reference(library):
    return under_onnxruntime(str(library.with_suffix(".onnx")))


def embedded(library, sentences, *emulator):
    source, program = ROOT / "configs/models/embed.c", library.with_name("embed")
    subprocess.run(
        ["cc", "-Wall", "-Werror", f"-I{library.parent}", source, library, "-lpthread", "-o", program],
        check=True,
    )
    text = "".join(f"{' '.join(map(str, each))}\n" for each in sentences)
    return subprocess.run([*emulator, program, "4"], input=text, text=True, capture_output=True)


def assert_embeds(library, reference, *emulator):
    calls = [tokens(1, length) for length in range(1, 41)]
    done = embedded(library, [ids[0] for ids, *_ in calls], *emulator)
    assert done.returncode == 0, done.stderr
    expected = [reference(*each)[0][0].mean(0) for each in calls]
    np.testing.assert_allclose(np.loadtxt(done.stdout.splitlines()), expected, atol=1e-4)


def test_a_c_program_needs_only_the_library(library, reference):
    assert_embeds(library, reference)
    needed = subprocess.run(["readelf", "-d", library], text=True, capture_output=True, check=True).stdout
    names = {line.partition("[")[2].partition(".")[0] for line in needed.splitlines() if "NEEDED" in line}
    assert {each for each in names if not each.startswith("ld-")} <= {"libc", "libm", "libpthread"}
    assert "sequence_length=1..40" in embedded(library, [[1] * 41]).stderr
    assert embedded(library, [[50]]).returncode == 1


@on_x86
@pytest.mark.skipif(
    not shutil.which("qemu-x86_64") or "avx" not in cpu.here(), reason="it needs qemu-user and AVX"
)
def test_an_older_cpu_gets_an_error_or_its_own_code(library, reference, tmp_path):
    emulator = "qemu-x86_64", "-cpu", "Nehalem"
    refused = embedded(library, [[1]], *emulator)
    assert (refused.returncode, "This CPU lacks a" in refused.stderr) == (1, True)
    assert_embeds(portable := tuned(tmp_path, portable=True), reference, *emulator)
    assert_embeds(portable, reference)


def test_threads_share_a_model_and_arrays_lie_anywhere(library, reference):
    model, calls = load_model(library), [tokens(1 + n % 3, 1 + n) for n in range(40)]
    assert model.sizes == {"batch_size": range(1, 4), "sequence_length": range(1, 41)}
    assert model.inputs["input_ids"] == ("int64", ("batch_size", "sequence_length"))
    calls[7][0] = np.asfortranarray(calls[7][0])
    calls[9][0] = np.append(0, calls[9][0])[1:].reshape(1, 10)
    with ThreadPoolExecutor(4) as pool:
        for got, inputs in zip(pool.map(lambda each: model(*each), calls * 5), calls * 5, strict=True):
            np.testing.assert_allclose(got[0], reference(*inputs)[0], atol=1e-5)


def test_tvms_virtual_machine_runs_it(library, reference):
    module, inputs = tvm.runtime.load_module(str(library)), tokens(2, 7)
    tensors, (expected,) = list(map(tvm.runtime.tensor, inputs)), reference(*inputs)
    main = relax.VirtualMachine(module, tvm.cpu())["main"]
    np.testing.assert_allclose(main(*tensors).numpy(), expected, atol=1e-5)
    np.testing.assert_allclose(load_model(library)(*tensors)[0], expected, atol=1e-5)  # Through DLPack.
    with pytest.raises(RuntimeError, match=r"batch_size=1\.\.3"):
        main(*map(tvm.runtime.tensor, tokens(4, 7)))


def test_wrong_calls_are_named(library):
    model = load_model(library)
    with pytest.raises(InputError, match=r"outside the range.*sequence_length=1\.\.40"):
        model(*tokens(1, 41))
    with pytest.raises(InputError, match=r"'attention_mask' must be.*\[1, 5\] here, not int64\[1, 6\]"):
        model(tokens(1, 5)[0], *tokens(1, 6)[1:])
    with pytest.raises(InputError, match="ind"):
        model(*tokens(1, 5, last=50))
    assert np.array_equal(model(*tokens(1, 5, last=-1))[0], model(*tokens(1, 5, last=49))[0])


def test_a_forked_child_has_a_model_that_works(library):
    code = """if True:
        import multiprocessing, sys, numpy as np, tunefarm
        model, inputs = tunefarm.load_model(sys.argv[1]), np.ones((3, 3, 40), "int64")
        (before,) = model(*inputs)
        compare = lambda: sys.exit((model(*inputs)[0] != before).any().item())
        child = multiprocessing.get_context("fork").Process(target=compare)
        child.start()
        child.join()
        assert child.exitcode == 0 and "tvm_ffi" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", code, library], check=True, timeout=60)


def test_a_dropped_model_leaves_nothing(library):
    def held():
        gc.collect()
        return Path("/proc/self/maps").read_text().count("tunefarm-library"), len(os.listdir("/proc/self/fd"))

    before, model = held(), load_model(library)
    model(*tokens(3, 40))
    assert held() > before
    del model
    assert held() == before


def test_a_damaged_file_is_refused(library, tmp_path):
    whole = library.read_bytes()
    for data in (b"", whole[:100], whole[: len(whole) // 2], whole[:9000] + b"damage" + whole[9006:]):
        (tmp_path / "bad.so").write_bytes(data)
        with pytest.raises(InputError, match="is damaged"):
            load_model(tmp_path / "bad.so")


def test_only_force_replaces_another_file(library, tmp_path):
    options = {"sizes": {"batch_size": 1, "sequence_length": 2}, "trials": 0, "output": tmp_path / "mine.so"}
    options["output"].write_text("the only copy")
    with pytest.raises(InputError, match="already exists"):
        tune_model(library.with_suffix(".onnx"), **options)
    assert options["output"].read_text() == "the only copy"
    tune_model(library.with_suffix(".onnx"), force=True, **options)
    assert "int mine_run(const int64_t *input_ids, " in (tmp_path / "mine.h").read_text()


@on_x86
@pytest.mark.parametrize("name", ["model-library-v1.so", "model-library-v2.so"])
def test_stored_libraries_open(name):
    code = """if True:
        import sys, numpy as np, tunefarm
        model = tunefarm.load_model(sys.argv[1])
        assert model.inputs == {"x": ("float32", (4, 2))}
        assert model(x=np.ones((4, 2), "float32"))[0].tolist() == [[4, 6]] * 4
    """
    subprocess.run([sys.executable, "-c", code, SAMPLES / name], check=True, timeout=60)
