from rig import EXAMPLES, write
from support import cli_json, run_cli


def test_the_report_as_json():
    report = cli_json("check", EXAMPLES / "double.py", "--size", "n=64")
    assert (report["workload"], report["sizes"], report["checked"]) == ("double", {"n": 64}, True)
    assert [argument["role"] for argument in report["arguments"]] == ["input", "output", "scalar"]
    assert 0 < report["arguments"][1]["rtol"] < 1e-4
    assert (report["space"]["combinations"], report["space"]["admitted"]) == (3, 2)


def test_a_huge_unchecked_workload_as_text(tmp_path):
    text = """
        from tunefarm import PythonKernel, Space, Workload
        print("noise")
        workload = Workload("w\\x1b[2J", PythonKernel(print), Space({"k": range(10**12)}), lambda rng: [1])
    """
    shown = run_cli("check", write(tmp_path / "w.py", text)).stdout
    assert "of 1,000,000,000,000 combinations" in shown and "no reference=" in shown
    assert "\x1b" not in shown and "noise" not in shown


def test_a_mistake_exits_with_2(tmp_path):
    path = write(tmp_path / "w.py", "import numpy\nnumpi.ones(3)\n")
    message = run_cli("check", path, expect=2).stderr
    assert f"{path}:2: " in message and "Define or import" in message
