"""Odd streams, paths, users and settings each give a run or a refusal in one line."""

import os
import pwd
import subprocess

import pytest

from rig import EXAMPLES, write
from support import TUNEFARM
from tunefarm import InputError, Log
from tunefarm.cli import doctor
from tunefarm.support import machine
from tunefarm.support.errors import SetupError
from tunefarm.support.text import read_toml


def test_a_run_survives_a_full_stderr_and_an_undecodable_cache_path(tmp_path):
    cache = {"TUNEFARM_CACHE_DIR": os.fsdecode(bytes(tmp_path) + b"/caf\xe9")}
    command = [*TUNEFARM, "tune", EXAMPLES / "double.py", "--strategy", "grid", "--log", tmp_path / "a.jsonl"]
    with open("/dev/full", "w") as full:
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=full, env=os.environ | cache)
    assert done.returncode == 0 and Log(tmp_path / "a.jsonl").best().confirmed


@pytest.mark.parametrize(
    "text", ["version=" + "9" * 5000, ".".join("a" * 30000) + "=1"], ids=["number", "key"]
)
def test_outsize_toml_is_refused(tmp_path, text):
    with pytest.raises(InputError, match=r"t\.toml"):
        read_toml(write(tmp_path / "t.toml", text))


def test_a_user_with_no_home_is_told_what_to_set(monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME", "TUNEFARM_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    with pytest.raises(SetupError, match="Set TUNEFARM_CACHE_DIR"):
        machine.cache_folder()


def test_the_doctor_reports_an_xgboost_that_cannot_be_imported(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(write(tmp_path / "xgboost.py", "raise ImportError('broken')").parent)
    with pytest.raises(SetupError, match=r"broken.*pip install"):
        doctor._xgboost()
