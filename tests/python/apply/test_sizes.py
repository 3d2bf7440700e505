"""Several sizes in one command and one log."""

import numpy as np
import pytest

from rig import EXAMPLES
from support import cli_json
from tunefarm import InputError, load_best
from tunefarm.support.options import parse_size_lists, parse_sizes


def test_a_comma_starts_another_value_or_another_name():
    assert parse_size_lists(["n=33, 70,dtype=float32", "m=2"]) == {
        "n": [33, 70],
        "dtype": ["float32"],
        "m": [2],
    }
    for wrong in (["33"], ["n=1,"], ["n=1", "2"], ["=1"], ["n=1,2"]):
        with pytest.raises(InputError, match="NAME=VALUE"):
            parse_sizes(wrong)


def test_load_best_picks_the_kernel_by_shape(tmp_path):
    summary = cli_json("tune", EXAMPLES / "double.py", "--size", "n=33,70", cwd=tmp_path)
    assert [each["sizes"] for each in summary["results"] if each["best"]] == [{"n": 33}, {"n": 70}]
    double = load_best(tmp_path / "double.jsonl")
    for n in (70, 33):
        x, y = np.arange(n, dtype="float32"), np.empty(n, "float32")
        double(x, y, n)
        assert (y == 2 * x).all()
    with pytest.raises(InputError, match=r"(?s)no kernel for .*float32\[5\].*double n=33"):
        double(x[:5], y[:5], 5)
