"""A device that has only what configs/farm/device-requirements.txt brings."""

import configparser
import importlib.metadata
import sys
from pathlib import Path

from packaging.requirements import Requirement

from bare_jobs import deep_check, measure_jobs
from drill_kit import CRASH, GOOD, build_jobs
from farm.peers import HOST, program, states, until
from support import ROOT
from tunefarm import RPCRunner

LINES = (ROOT / "configs/farm/device-requirements.txt").read_text().splitlines()[1:]


def installed_files(name):
    """The top-level files and folders of a distribution, and of all that it requires."""
    distribution = importlib.metadata.distribution(name)
    found = {Path(distribution.locate_file(file.parts[0])) for file in distribution.files}
    for needed in map(Requirement, distribution.requires or ()):
        if needed.marker is None or needed.marker.evaluate({"extra": ""}):
            found |= installed_files(needed.name)
    return {path for path in found if path.name not in ("..", "__pycache__")}


def test_its_versions_are_those_of_the_full_install():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    assert set(LINES) < set(setup["options"]["install_requires"].splitlines())


def test_it_measures_and_checks(port, tmp_path):
    (packages := tmp_path / "packages").mkdir()
    for path in set().union(*(installed_files(Requirement(line).name) for line in LINES)):
        (packages / path.name).symlink_to(path)
    assert not any((packages / name).exists() for name in ("xgboost", "matplotlib", "scipy", "dask"))
    paths = [str(packages), str(ROOT / "python")]
    start = f"import sys; sys.path[:0] = {paths}; from tunefarm.cli.launch import main; main()"
    options = ["--tracker", f"{HOST}:{port}", "--key", "light", "--port", 0, "--json", "--silent"]
    jobs = build_jobs(tmp_path)
    with program([sys.executable, "-I", "-S", "-c", start, "device", *options]):
        until(lambda: states(port) == ["free"])
        with RPCRunner("light", HOST, port) as runner:
            results = measure_jobs(runner, [jobs[GOOD], jobs[CRASH]])
            assert deep_check(runner, jobs[GOOD]).seal
    assert results[0].checked and results[1].cause == "signal"
