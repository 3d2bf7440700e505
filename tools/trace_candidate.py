"""Lists the source files that one C candidate crosses, by tracing the calls in every process.

The candidate is submitted to a session that is under way, and followed until its trial is in the log.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

# Every Python that starts with this on its path notes each file of ours that it calls while the flag is set.
TRACER = """
import mmap, os, sys, threading
folder = os.environ["TRACE_FOLDER"]
with open(folder + "/flag", "r+b") as file:
    flag = mmap.mmap(file.fileno(), 1)
seen = set()

def note(frame, event, _):
    if flag[0] and event == "call" and (name := frame.f_code.co_filename) not in seen:
        seen.add(name)
        with open(folder + "/files", "a") as files:
            print(name, file=files)

sys.setprofile(note)
threading.setprofile(note)
"""
SESSION = """
import numpy as np, sitecustomize, time
from tunefarm import CKernel, Session, Space, Workload
open("k.c", "w").write('''void run(const float *x, float *y) {
  for (volatile int r = 0; r < PASSES; r++) for (int i = 0; i < 4096; i++) y[i] = 2 * x[i]; }''')
inputs = lambda rng: [rng.random(4096, "float32"), np.empty(4096, "float32")]
workload = Workload("k", CKernel("k.c"), Space({"PASSES": [100, 300, 130]}), inputs,
                    reference=lambda x, y: [2 * x])
with Session(workload, log="k.jsonl") as session:
    session.measure({"PASSES": 100}), session.measure({"PASSES": 300})
    time.sleep(1)
    sitecustomize.flag[0] = 1
    result = session.measure({"PASSES": 130}).result
    sitecustomize.flag[0] = 0
    assert result.checked, result
"""


def main():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sitecustomize.py").write_text(TRACER)
        Path(folder, "flag").write_bytes(b"\0")
        path = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        variables = {"TRACE_FOLDER": folder, "TUNEFARM_CACHE_DIR": folder, "PYTHONPATH": path}
        subprocess.run([sys.executable, "-c", SESSION], cwd=folder, env=os.environ | variables, check=True)
        names = Path(folder, "files").read_text().splitlines()
    ours = sorted({name.rpartition("/tunefarm/")[2] for name in names if "/tunefarm/" in name})
    print(*ours, f"{len(ours)} files", sep="\n")


if __name__ == "__main__":
    main()
