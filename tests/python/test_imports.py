import ast
import re
import subprocess
import sys
import tomllib

import grimp
import pytest

import tunefarm
from support import ROOT


@pytest.mark.parametrize(
    "code",
    [
        "import tunefarm",
        "from tunefarm import Log, PopenPoolExecutor, TirKernel, Workload, tune",
        "from tunefarm.cli.app import build_app; build_app()",
        "import tunefarm.farm.tracker.service",
    ],
)
def test_heavy_packages_stay_unloaded(code):
    report = "import sys; print({'tvm', 'tvm_ffi', 'xgboost', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", f"{code}; {report}"], text=True) == "set()\n"


def test_every_public_name_resolves():
    assert all(getattr(tunefarm, name) is not None for name in tunefarm.__all__)


def test_no_string_imports_what_the_linter_would_refuse():
    """A module named in a string, as for a worker to preload, must be one that could be imported there."""
    graph = grimp.build_graph("tunefarm", cache_dir=None)
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    layers = [name.strip("()") for name in contracts[0]["layers"]]
    named = set()
    for path in (ROOT / "python").glob("tunefarm/*/**/*.py"):
        module = ".".join(path.relative_to(ROOT / "python").with_suffix("").parts).removesuffix(".__init__")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                words = [node.value, *re.findall(r"from (tunefarm[\w.]+) import", node.value)]
                named |= {(module, word) for word in words if "." in word and word in graph.modules}
    assert ("tunefarm.runner.rpc.link", "tunefarm.runner.rpc.preload") in named
    assert [
        (module, other)
        for module, other in sorted(named)
        if layers.index(other.split(".")[1]) < layers.index(module.split(".")[1])
        or graph.chain_exists(other, module)
    ] == []
