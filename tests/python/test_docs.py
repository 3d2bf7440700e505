"""The manual's Python examples run, and its links lead somewhere."""

import importlib.util
import re
import subprocess
import sys

import pytest

from support import ROOT, cli_json, run_cli

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(
        r"(?<!<!-- not run -->\n)^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE
    )


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    if "import torch" in "".join(examples(page)) and not importlib.util.find_spec("torch"):
        pytest.skip("This page's example needs PyTorch.")
    (tmp_path / "example.py").write_text("\n".join(examples(page)))
    done = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(
        r"\]\((?!https?:|#)([^)#\s]+)", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    )
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_first_kernel_goes_as_its_page_says(tmp_path):
    page = (ROOT / "docs/first-kernel.md").read_text()
    for name, text in re.findall(r"Save this as `(.*?)`:.*?```\w+\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(text)
    summary = cli_json("tune", "dot.py", cwd=tmp_path)
    assert (summary["errors"], summary["best"]["checked"]) == ({"0": 4, "5": 1}, True)
    run_cli("export", "dot.jsonl", "-o", "dot.so", cwd=tmp_path)
    assert (tmp_path / "dot.so").is_file()
