"""Settings files, through a command that only shows what it was given."""

from typing import Annotated

import pytest
import typer

from tunefarm.cli.options import ConfigOption, JsonOption
from tunefarm.support.errors import InputError
from tunefarm.support.options import parse_sizes


@pytest.fixture
def given(tmp_path):
    app = typer.Typer()
    app.callback()(lambda: None)

    @app.command()
    def check(
        run_timeout: Annotated[float, typer.Option(min=0)] = 10,
        size: list[str] | None = None,
        as_json: JsonOption = False,
        config: ConfigOption = None,
    ):
        return run_timeout, parse_sizes(size), as_json

    def run(text, *flags, encoding="utf-8"):
        (tmp_path / "job.toml").write_bytes(text.encode(encoding))
        arguments = ["check", *flags, "--config", str(tmp_path / "job.toml")]
        return app(arguments, prog_name="tunefarm", standalone_mode=False)

    return run


def test_flags_beat_the_commands_table_which_beats_the_top(given):
    text = "version = 1\nrun-timeout = 1\njson = true\n[check]\nrun-timeout = 2\n[doctor]\nkey = 'k'\n"
    assert given(text) == (2, {}, True)
    assert given(text, "--run-timeout", "3")[0] == 3


@pytest.mark.parametrize(
    "sizes", ['size = {n = 8, dtype = "int8"}', 'size = ["n=8", "dtype=int8"]', 'size = "n=8, dtype=int8"']
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_every_spelling_and_encoding(given, sizes, encoding):
    assert given(f"\r\nrun_timeout = '2'\r\n{sizes}\r\n", encoding=encoding) == (
        2,
        {"n": 8, "dtype": "int8"},
        False,
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("run-timout = 1", "Did you mean 'run-timeout'"),
        ("[chek]\nrun-timeout = 1", "Unknown table 'chek'. Did you mean 'check'"),
        ("[sizes]\nn = 1", "Did you mean 'size'"),
        ("run-timeout = 'soon'", "job.toml: run-timeout = 'soon'"),
        ("run-timeout = -1", "job.toml: run-timeout"),
        ("run-timeout = [1]", "one value"),
        ("version = 2", "settings version 2"),
        ("\nrun-timeout: 1", "line 2"),
        ("size = 'n'", "NAME=VALUE"),
        pytest.param("a = " + "[" * 5000, "nests too deeply", id="deep"),
        pytest.param("#" * (2 << 20), "larger than the limit", id="large"),
    ],
)
def test_mistakes(given, text, words):
    with pytest.raises(InputError, match=words):
        given(text)
