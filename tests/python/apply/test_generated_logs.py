"""A log of generated programs rebuilds in any later release, whatever its generators then give."""

import json
import platform

import numpy as np
import pytest

from support import ROOT
from tunefarm import Log
from tunefarm.apply.rebuild import Rebuilder
from tunefarm.kernels.toolchain import Toolchain
from tunefarm.support.errors import InvalidConfig
from tunefarm.tvm_api.modules import tvm

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the sample is for x86-64")
SAMPLE = ROOT / "tests/python/samples/log-v2-generated.jsonl"


def changed(folder, change):
    lines = [json.loads(line) for line in SAMPLE.read_text().splitlines()]
    for line in lines:
        if line["type"] == "trial":
            change(line)
    (folder / "log.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder / "log.jsonl"


def built(log):

    (info,) = Log(log).workloads()
    return Rebuilder(info).order(Log(log).best().trial).plan(Toolchain()).make(log.parent)


def test_the_stored_program_is_built_even_if_its_knobs_are_gone(tmp_path):

    library = built(changed(tmp_path, lambda trial: trial["config"].update(generator=0, forgotten=3)))
    x = np.random.default_rng(0).standard_normal((4, 20)).astype("float32")
    y = tvm.runtime.tensor(np.zeros_like(x))
    tvm.runtime.load_module(str(library))["main"](tvm.runtime.tensor(x), y)
    np.testing.assert_allclose(y.numpy(), np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)


def test_knobs_that_now_give_another_program_are_refused(tmp_path):
    log = changed(tmp_path, lambda trial: trial.update(recipe={"generated": "1"}))
    with pytest.raises(InvalidConfig, match="another program"):
        built(log)
