"""A build that fails for the machine's sake is made again, and never recorded."""

import pytest

from rig import Rig, write
from tunefarm import CKernel, LocalBuilder, MeasureInput, SetupError, Space, Workload, load_task
from tunefarm.support import surroundings

# It fails, in words that nobody has seen, once for each line of the file `faults`.
COMPILER = """
#!/bin/sh
cd "$(dirname "$0")"
echo >> calls
if [ -s faults ]; then sed -i 1d faults; echo "error: the moon is in the way" >&2; exit 1; fi
cd "$OLDPWD" && exec cc "$@"
"""


@pytest.fixture(scope="module", autouse=True)
def fork_servers():
    with Rig():
        yield


@pytest.fixture
def build(tmp_path):
    (compiler := write(tmp_path / "cc", COMPILER)).chmod(0o755)
    source = write(tmp_path / "k.c", "int room[K < 0 ? -1 : 1];\nvoid run(double *y) { y[0] = K; }\n")
    kernel = CKernel(source, compiler=str(compiler))
    task = load_task(Workload("k", kernel, Space({"K": range(4)}), inputs=lambda rng: [rng.random(1)]))
    with LocalBuilder(n_parallel=1, cache_dir=tmp_path) as builder:

        def build(*values):
            return [each.cause for each in builder.build([MeasureInput(task, {"K": k}) for k in values])]

        assert build(0) == [None]
        yield build


@pytest.mark.parametrize("faults", [1, 3])
def test_a_passing_fault_costs_no_candidate(build, tmp_path, faults):
    write(tmp_path / "faults", "x\n" * faults)
    assert build(1, -1, 2) == [None, "compile_error", None]


def test_a_lasting_fault_is_raised_with_its_cause(build, tmp_path, monkeypatch):
    monkeypatch.setattr(surroundings, "LASTING_SECONDS", 0)
    write(tmp_path / "faults", "x\n" * 100)
    with pytest.raises(SetupError, match=r"the moon is in the way.*No candidate was blamed"):
        build(1)
