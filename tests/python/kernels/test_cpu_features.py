"""The default target comes from the features that a machine reports. None of this depends on the host."""

import platform

import pytest

from tunefarm import CKernel, Log, Session, SetupError, Workload, load_task, tune
from tunefarm.protocol.requests import Description
from tunefarm.support import cpu
from tunefarm.tvm_api import compiler, targets

X86, ARM = "x86_64-linux-gnu", "aarch64-linux-gnu"
HASWELL = "pni ssse3 sse4_1 sse4_2 popcnt movbe abm bmi1 bmi2 avx avx2 fma f16c"
ICELAKE = (
    f"{HASWELL} adx gfni avx512f avx512cd avx512dq avx512bw avx512vl avx512ifma avx512vbmi avx512_vbmi2 "
    "avx512_vnni avx512_bitalg avx512_vpopcntdq"
)
NEOVERSE = "atomics asimdhp asimdrdm lrcpc asimddp"
MACHINES = {
    "nothing hidden": (X86, "haswell", HASWELL, None),
    "bf16 and AMX hidden": (X86, "emeraldrapids", f"{ICELAKE} avx_vnni avx512_fp16", ["-avx512bf16"]),
    "all of AVX-512 hidden": (X86, "znver4", f"{HASWELL} adx sse4a gfni", ...),
    "an older name than its features": (X86, "haswell", ICELAKE, ...),
    "a model that LLVM does not know": (X86, "generic", f"{ICELAKE} avx512_bf16", ...),
    "AArch64": (ARM, "neoverse-n1", NEOVERSE, None),
    "AArch64 with SVE hidden": (ARM, "neoverse-v2", f"{NEOVERSE} asimdfhm fcma i8mm bf16", ["-sve", "-sve2"]),
    "an unknown AArch64": (ARM, "generic", NEOVERSE, ...),
}


@pytest.mark.parametrize(("triple", "model", "flags", "changes"), MACHINES.values(), ids=MACHINES)
def test_the_target_has_just_the_reported_features(triple, model, flags, changes):
    reported = [*flags.split(), "fpu", "hypervisor"]
    target = compiler.fitted_to({"kind": "llvm", "mtriple": triple, "mcpu": model}, reported)
    assert compiler.cpu_features(target) == tuple(sorted(flags.split()))
    assert changes is ... or target.get("mattr") == changes


x86_only = pytest.mark.skipif(platform.machine() != "x86_64", reason="It names x86 CPUs")


@x86_only
@pytest.mark.skipif("xop" in cpu.here(), reason="This CPU can run the named target")
def test_a_named_cpu_that_this_machine_is_not_is_refused(tmp_path):
    (tmp_path / "k.c").write_text("void run(void) {}")
    plain = Workload("k", CKernel(tmp_path / "k.c"), inputs=lambda rng: [])
    for workload, sizes in (("matmul", {"n": 8}), (plain, {})):
        with pytest.raises(SetupError, match="xop, which"):
            tune(workload, sizes=sizes, target="llvm -mcpu=bdver2", trials=1, strategy="random")


@x86_only
def test_a_log_of_the_bare_model_name_resumes(tmp_path):
    task, log = load_task("matmul", sizes={"n": 8}), Log(tmp_path / "old.jsonl")
    earlier = load_task(
        "matmul", sizes={"n": 8}, target={"kind": "llvm", "mcpu": task.info.target["mcpu"]}
    ).info
    assert earlier.key == (task.former_key or task.info.key)
    log.write(earlier)
    with Session(task, log) as session:
        assert session.info.key == earlier.key and session.info.target == task.info.target


def device_of(triple, flags):
    named = {"machine": triple.split("-")[0], "cpu_features": (*flags.split(), "fpu")}
    return Description(host="board", cpu="", cores=(), tvm="", fingerprint="", **named)


@pytest.fixture
def on_icelake(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(cpu, "here", ICELAKE.split)


@pytest.mark.parametrize(
    ("triple", "flags", "cpu"),
    [
        (X86, "pni", "x86-64"),
        (X86, "pni ssse3 sse4_1 sse4_2 popcnt avx", "x86-64-v2"),
        (X86, HASWELL, "x86-64-v3"),
        (X86, ICELAKE.replace(" avx512_vnni", ""), "x86-64-v4"),
        (ARM, NEOVERSE, "generic"),
    ],
)
def test_a_device_that_cannot_run_our_code_gets_its_own_target(on_icelake, triple, flags, cpu):
    target, for_c = (targets.default_for(kind, device_of(triple, flags)) for kind in ("llvm", "c"))
    assert target["mcpu"] == for_c["mcpu"] == cpu
    assert targets.machine_of(target) == targets.machine_of(for_c) == triple.split("-")[0]
    assert compiler.cpu_features(compiler.checked_target({**target, "mtriple": triple})) == tuple(
        sorted(flags.split())
    )


@pytest.mark.parametrize(
    ("kind", "device"),
    [
        ("llvm", None),
        ("llvm", device_of(X86, f"{ICELAKE} avx512_bf16")),
        ("llvm", device_of("riscv64", "")),
        ("cuda", device_of(X86, HASWELL)),
    ],
)
def test_the_default_target_stays_otherwise(on_icelake, kind, device):
    assert targets.default_for(kind, device) == {"kind": kind}


@x86_only
def test_a_task_is_loaded_for_the_device_unless_a_target_is_named(tmp_path):
    (tmp_path / "k.c").write_text("void run(void) {}")
    old, plain = device_of(X86, "pni"), Workload("k", CKernel(tmp_path / "k.c"), inputs=lambda rng: [])
    assert load_task("matmul", sizes={"n": 8}, device=old).problem.cpu_features == ("pni",)
    assert load_task(plain, device=old).info.target["mcpu"] == "x86-64"
    assert load_task(plain, target="c -mcpu=haswell", device=old).info.target["mcpu"] == "haswell"
