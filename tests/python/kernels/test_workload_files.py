import codecs

import pytest

from rig import EXAMPLES, Rig, write
from tunefarm import InputError, load_task

FILE = (EXAMPLES / "double.py").read_text()
SOURCE = (EXAMPLES / "double.c").read_text()


@pytest.fixture(scope="module")
def rig():
    with Rig() as rig:
        yield rig


@pytest.mark.parametrize("name", ["double", "matmul_c", "distances_numpy"])
def test_the_examples_are_right_at_an_awkward_size(rig, name):
    task = load_task(EXAMPLES / f"{name}.py", sizes={"n": 75})
    assert set(rig.causes(task, [task.baseline, *task.space.sample(3, seed=1)])) == {"right"}


@pytest.mark.parametrize(
    ("old", "new", "line_with", "words"),
    [
        ("n=4096):", "n=4096)", "def inputs", "SyntaxError"),
        ("import numpy as np", "import nmupy as np", "nmupy", "Install that package"),
        ("rng.random", "rng.\0random", "\0", "NUL character"),
        ("rng.random", "rng.rnadom", "rnadom", "AttributeError"),
        ("np.int32(n)]", "'n']", "def inputs", "Argument 2 is a str"),
        ("np.int32(n)]", "np.complex64(n)]", "Workload(", "no scalar of type complex64"),
        ("np.int32(n)]", "np.float16(1)]", "Workload(", "no scalar of type float16"),
        ('c["TILE"] > 8', 'c["TIEL"] > 8', "TIEL", "spelling"),
        ('c["TILE"] > 8', "False", "where=", "refuses every"),
        ('{"TILE": [8, 16, 32]}', '{"TILE": 8}', "Space(", "write [8]"),
        ('{"TILE": [8, 16, 32]}', '{"TILE": [16], "a b": [1]}', "Workload(", "C identifier"),
        ("[2 * x]", "[2 * x[1:]]", "reference=", "shape (4095,)"),
        ("[2 * x]", "[x, x]", "reference=", "one for each"),
        ("[2 * x]", "None", "reference=", "must return a list"),
        ("x, y, n:", "x:", "reference=", "TypeError"),
        ("outputs=[1]", "outputs=[2]", "Workload(", "must name arrays"),
        ("outputs=[1]", "outputs=1", "Workload(", "such as [1]"),
        ("outputs=[1]", "rtol='tight'", "Workload(", "rtol= takes a number"),
        ('"double.c"', '"missing.c"', "Workload(", "no file"),
        ("import numpy as np", "raise SystemExit", "SystemExit", "__main__"),
    ],
)
def test_a_mistake_has_its_file_line_and_fix(rig, tmp_path, old, new, line_with, words):
    write(tmp_path / "double.c", SOURCE)
    assert old in FILE
    path = write(tmp_path / "w.py", text := FILE.replace(old, new))
    line = next(number for number, each in enumerate(text.splitlines(), 1) if line_with in each)
    with pytest.raises(InputError) as caught:
        load_task(path)
    assert str(caught.value).startswith(f"{path}:{line}: ") and words in str(caught.value)


@pytest.mark.parametrize(
    ("text", "words"),
    [("", "defines nothing"), ("import os; os.abort()", "SIGABRT"), ("while True: pass", "endless loop")],
)
def test_a_file_that_gives_no_workload(rig, tmp_path, text, words):
    with pytest.raises(InputError, match=words):
        load_task(write(tmp_path / "w.py", text), timeout=0.5 if "while" in text else 60)


def test_mistyped_names_get_suggestions(rig):
    with pytest.raises(InputError, match="Did you mean 'matmul'"):
        load_task("matmull")
    with pytest.raises(InputError, match="Unknown size 'm'"):
        load_task(EXAMPLES / "double.py", sizes={"m": 1})
    with pytest.raises(InputError, match="whole number"):
        load_task(EXAMPLES / "double.py", sizes={"n": 1.5})


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("\n", "\r").encode(),
    ],
    ids=["bom-crlf", "utf-16", "cr"],
)
def test_files_as_editors_save_them_in_a_folder_with_spaces(rig, tmp_path, saved):
    files = {"w.py": FILE, "double.c": '/* é */\n#include "my body.h"\n', "my body.h": SOURCE}
    clean, odd = tmp_path / "clean", tmp_path / "it's $my folder"
    odd.mkdir()
    for name, text in files.items():
        write(clean / name, text)
        (odd / name).write_bytes(saved(text))
    task = load_task(odd / "w.py")
    assert task.info.key == load_task(clean / "w.py").info.key
    assert rig.causes(task, [task.baseline]) == ["right"]


def test_a_python_kernel_with_a_sibling_module_and_a_declared_encoding(rig, tmp_path):
    helper = write(tmp_path / "my_helper.py", "def small(c): return c['k'] < 3\ndef twice(x): return 2 * x\n")
    text = """# coding: latin-1
import my_helper
from tunefarm import PythonKernel, Space, Workload
assert len("é") == 1
workload = Workload("w", PythonKernel(lambda k: my_helper.twice), Space({"k": [1, 2, 3]}, my_helper.small),
                    inputs=lambda rng: [rng.random(4)], reference=lambda x: [x + x])
"""
    (tmp_path / "w.py").write_bytes(text.replace("\n", "\r\n").encode("latin-1"))
    task = load_task(tmp_path / "w.py")
    assert rig.causes(task) == ["right", "right"]
    write(helper, helper.read_text().replace("2 * x", "x + x + 0"))
    assert load_task(tmp_path / "w.py").info.key != task.info.key


def test_the_key_follows_sizes_source_and_coldness_and_a_task_keeps_its_snapshot(rig, tmp_path):
    path, source = write(tmp_path / "w.py", FILE), write(tmp_path / "double.c", SOURCE)
    task = load_task(path)
    others = [load_task(path, sizes={"n": 8}), load_task(path, cold=True)]
    write(source, SOURCE.replace("2 *", "3 *"))
    others.append(load_task(path))
    assert len({each.info.key for each in [task, *others]}) == 4
    assert rig.causes(task, [task.baseline]) + rig.causes(others[-1], [task.baseline]) == [
        "right",
        "mismatch",
    ]
