"""Building for devices that are not this CPU: AArch64, run under qemu, and CUDA."""

import platform
import shutil
import struct
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

from rig import EXAMPLES, Rig, write
from tunefarm import LocalBuilder, MeasureInput, SetupError, load_task
from tunefarm.device.linking import link_here
from tunefarm.kernels.cuda import find_nvcc
from tunefarm.tvm_api.runtime import NATIVE

CROSS, QEMU = shutil.which("aarch64-linux-gnu-gcc"), shutil.which("qemu-aarch64")
needs_qemu = pytest.mark.skipif(
    not (CROSS and QEMU) or platform.machine() == "aarch64",
    reason="needs aarch64-linux-gnu-gcc and qemu-aarch64, on another architecture",
)
needs_nvcc = pytest.mark.skipif(not find_nvcc(), reason="nvcc is not installed")
HAS_GPU = (
    bool(shutil.which("nvidia-smi"))
    and not subprocess.run(["nvidia-smi", "-L"], capture_output=True).returncode
)
without_gpu = pytest.mark.skipif(HAS_GPU, reason="this machine has a GPU")
ARM = "llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a72"
N = 24
FATBIN_MAGIC = bytes.fromhex("50ed55ba")

PRELUDE = """
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include "tunefarm_abi.h"
typedef int Entry(void *, TunefarmValue *, int32_t, TunefarmValue *);
static void *library;
static Entry *entry(char *path, char *name) {
  if (!(library = dlopen(path, RTLD_LAZY))) fputs(dlerror(), stderr), exit(9);
  return (Entry *)dlsym(library, name);
}
#define INT(value) {TUNEFARM_INT, 0, {(int64_t)(value)}}
"""
# Reads A and B, calls the library as TVM's runtime would, and writes C.
MATMUL_DRIVER = """
static void *allocate(int a, int b, uint64_t bytes) { return aligned_alloc(64, bytes + 63 & -64); }
static int release(void) { return 0; }
static int launch(int (*task)(int, void *, void *), void *data) {
  struct { void *sync; int32_t tasks; } group = {0, 1};
  return task(0, &group, data);
}
static void provide(char *name, void *function) {
  void **slot = dlsym(library, name);
  if (slot) *slot = function;
}
int main(int count, char **words) {
  static _Alignas(64) float data[3][N * N];
  int64_t shape[] = {N, N}, strides[] = {N, 1};
  TunefarmTensor tensors[3];
  TunefarmValue values[4] = {[3] = INT(N)}, result = {0};
  for (int i = 0; i < 3; i++) {
    tensors[i] = (TunefarmTensor){data[i], 1, 0, 2, 2, 32, 1, shape, strides, 0};
    values[i] = (TunefarmValue){TUNEFARM_DLTENSOR, 0, {.pointer = tensors + i}};
  }
  Entry *call = entry(words[1], "__tvm_ffi_main");
  provide("__TVMBackendAllocWorkspace", allocate), provide("__TVMBackendFreeWorkspace", release);
  provide("__TVMBackendParallelLaunch", launch);
  if (fread(data, sizeof data[0], 2, stdin) != 2 || call(0, values, atoi(words[2]), &result)) return 1;
  return fwrite(data[2], sizeof data[2], 1, stdout) != 1;
}
"""
# Times three calls that add to a buffer, which is restored and evicted before each.
TIMER_DRIVER = """
static _Alignas(4096) char buffer[10000], initial[10000] = {5};
static int calls;
int TVMFFIFunctionCall(void *function, TunefarmValue *values, int32_t count, TunefarmValue *result) {
  calls++, buffer[0]++;
  return 0;
}
int main(int count, char **words) {
  uint64_t chore[] = {(uintptr_t)buffer, sizeof buffer, (uintptr_t)initial, 1};
  TunefarmValue values[] = {INT(chore), INT(1), INT(3), INT(0)}, result;
  int failed = entry(words[1], "__tvm_ffi_time_calls")(0, values, 4, &result);
  printf("%d %d %d", calls, buffer[0], result.as.real > 0);
  return failed;
}
"""


@pytest.fixture(scope="module")
def rig():
    with Rig(with_tvm=True) as rig:
        yield rig


def under_qemu(folder, driver, *arguments, data=b""):
    source = write(folder / "driver.c", PRELUDE + driver)
    subprocess.run(
        [CROSS, f"-DN={N}", f"-I{NATIVE}", "-rdynamic", source, "-o", folder / "driver", "-ldl"], check=True
    )
    command = [QEMU, "-L", "/usr/aarch64-linux-gnu", folder / "driver", *arguments]
    return subprocess.run(command, input=data, stdout=subprocess.PIPE, check=True, timeout=60).stdout


def assert_right_under_qemu(folder, task, library):
    a, b, c = task.problem.arguments[:3]
    count = str(len(task.problem.arguments))
    got = under_qemu(
        folder, MATMUL_DRIVER, library, count, data=task.blobs[a.initial] + task.blobs[b.initial]
    )
    np.testing.assert_allclose(
        np.frombuffer(got, "f"), np.frombuffer(task.blobs[c.expected], "f"), c.rtol, c.atol
    )


def first_built(builder, task, count=2):
    builds = builder.build([MeasureInput(task, config) for config in task.space.sample(count, seed=2)])
    assert any(build.filename for build in builds), [build.error_msg + build.output for build in builds]
    return next(build.filename for build in builds if build.filename)


@needs_qemu
@pytest.mark.parametrize("workload", ["matmul", EXAMPLES / "matmul_c.py"], ids=["tir", "c"])
def test_linked_by_the_cross_toolchain(rig, tmp_path, workload):
    task = load_task(workload, sizes={"n": N}, target=ARM)
    assert_right_under_qemu(tmp_path, task, first_built(rig.builder, task))
    with pytest.raises(SetupError, match="built for aarch64"):
        rig.measure(task, [task.baseline])


@needs_qemu
def test_shipped_unlinked_and_linked_by_the_device(rig, tmp_path, monkeypatch):
    task = load_task("matmul", sizes={"n": N}, target=ARM)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path))
        with LocalBuilder() as builder:
            artifact = shutil.copy(first_built(builder, task), tmp_path)
    assert tarfile.is_tarfile(artifact)
    monkeypatch.setenv("CC", CROSS)
    assert_right_under_qemu(tmp_path, task, link_here(Path(artifact)))


@needs_qemu
def test_c_shipped_as_objects_and_linked_by_the_device(rig, tmp_path, monkeypatch):
    def archive(output, objects):
        subprocess.run(["tar", "cPf", output, *objects], check=True)

    archive.output_format = "tar"
    task = load_task(EXAMPLES / "matmul_c.py", sizes={"n": N}, target=ARM)
    with LocalBuilder(build_func=archive) as builder:
        artifact = shutil.copy(first_built(builder, task, 1), tmp_path)
    monkeypatch.setenv("CC", CROSS)
    assert_right_under_qemu(tmp_path, task, link_here(Path(artifact)))


@needs_qemu
def test_ndk_uses_the_compiler_that_its_variable_names(rig, tmp_path, monkeypatch):
    task = load_task("matmul", sizes={"n": N}, target=ARM)
    monkeypatch.delenv("TVM_NDK_CC", raising=False)
    with LocalBuilder(build_func="ndk") as builder, pytest.raises(SetupError, match="TVM_NDK_CC"):
        first_built(builder, task)
    wrapper = write(tmp_path / "ndk cc", f'#!/bin/sh\necho "$@" >> "$0.log"\nexec {CROSS} "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("TVM_NDK_CC", str(wrapper))
    with LocalBuilder(build_func="ndk") as builder:
        assert_right_under_qemu(tmp_path, task, first_built(builder, task))
    assert "-shared" in (tmp_path / "ndk cc.log").read_text()


@needs_qemu
def test_the_timer_evicts_on_aarch64(tmp_path):
    build = [CROSS, "-O2", "-Wall", "-Werror", "-fPIC", NATIVE / "timer.c"]
    assert b"civac" in subprocess.check_output([*build, "-S", "-o", "-"])
    subprocess.run([*build, "-shared", "-o", tmp_path / "timer.so"], check=True)
    assert under_qemu(tmp_path, TIMER_DRIVER, tmp_path / "timer.so") == b"3 6 1"


def first_valid(rig, task):
    for config in task.space.sample(200, seed=1):  # Most of a generated GPU space is refused, quickly.
        (build,) = rig.builder.build([candidate := MeasureInput(task, config)])
        if build.cause != "invalid_config":
            break
    assert build.filename, build.error_msg + build.output
    return candidate, build


CUDA_WORKLOADS = pytest.mark.parametrize(
    "workload", [EXAMPLES / "saxpy_cuda.py", "matmul"], ids=["cuda", "tir"]
)


@needs_nvcc
@without_gpu
@CUDA_WORKLOADS
def test_cuda_builds_with_no_gpu_and_running_says_why_it_cannot(rig, workload):
    task = load_task(workload, sizes={"n": 64}, target="cuda -arch=sm_80")
    candidate, build = first_valid(rig, task)
    artifact = Path(build.filename).read_bytes()
    assert FATBIN_MAGIC in artifact  # A binary, which a device with no nvcc can load.
    with pytest.raises(SetupError, match=r"No GPU.*--tracker"):
        rig.runner.run([candidate], [build])


@needs_nvcc
@without_gpu
def test_tvms_loader_hands_the_cuda_runtime_a_binary(rig):
    # Stands in for the loader in TVM's CUDA runtime, which cannot be opened without a driver.
    script = """
import sys
from tunefarm.tvm_api.runtime import ffi
def show(record):
    sys.stdout.buffer.write(record)
    sys.stdout.flush()
    return ffi().system_lib()
ffi().register_global_func("ffi.Module.load_from_bytes.cuda", show)
ffi().load_module(sys.argv[1])["main"]
"""
    task = load_task("matmul", sizes={"n": 64}, target="cuda -arch=sm_80")
    record = subprocess.check_output([sys.executable, "-c", script, first_valid(rig, task)[1].filename])
    assert record.startswith(struct.pack("<Q", 5) + b"cubin") and b"main_kernel" in record
    code_at = record.index(FATBIN_MAGIC)
    assert record[code_at - 8 : code_at] == struct.pack("<Q", len(record) - code_at)


@without_gpu
def test_with_no_gpu_the_architecture_must_be_named(rig):
    with pytest.raises(SetupError, match="-arch=sm_80"):
        load_task(EXAMPLES / "saxpy_cuda.py")


@needs_nvcc
def test_a_cuda_candidates_faults(rig, tmp_path):
    task = load_task(EXAMPLES / "saxpy_cuda.py", sizes={"n": 64}, target="cuda -arch=sm_80")
    assert rig.causes(task, [{"THREADS": 2048, "ITEMS": 1}]) == ["invalid_config"]
    source = write(tmp_path / "saxpy_cuda.cu", "__global__ void saxpy(float a) { a = (; }")
    workload = write(tmp_path / "saxpy_cuda.py", (EXAMPLES / "saxpy_cuda.py").read_text())
    task = load_task(workload, sizes={"n": 64}, target="cuda -arch=sm_80")
    (result,) = rig.measure(task, [{"THREADS": 32, "ITEMS": 1}])
    assert result.cause == "compile_error" and result.error_msg.startswith(str(source))
