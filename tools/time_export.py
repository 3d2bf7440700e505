"""Prints the seconds that a call of an exported library takes, in a program that knows only TVM."""

import json
import sys
from pathlib import Path

import numpy as np
import tvm


def seconds_per_call(library: str) -> float:
    described = json.loads(Path(f"{library}.json").read_text())
    rng = np.random.default_rng(0)
    tensors = [
        tvm.runtime.tensor(rng.uniform(0, 4, each["shape"]).astype(each["dtype"]))
        for each in described["arguments"]
    ]
    module = tvm.runtime.load_module(library)
    evaluate = module.time_evaluator(described["entry"], tvm.cpu(), number=1, repeat=75, min_repeat_ms=1)
    return float(evaluate(*tensors).median)


if __name__ == "__main__":
    print(seconds_per_call(sys.argv[1]))
