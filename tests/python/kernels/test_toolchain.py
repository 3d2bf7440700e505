import shutil
import sys

import pytest

from tunefarm import SetupError
from tunefarm.kernels.toolchain import CompileError, run_tool


@pytest.mark.parametrize(
    ("free", "message", "expected"),
    [(1 << 30, "#error No space left on device", CompileError), (0, "Kein Platz", SetupError)],
)
def test_a_full_disk_is_told_by_the_disk_and_not_by_the_message(monkeypatch, free, message, expected):
    usage = shutil.disk_usage("/")._replace(free=free)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(expected, match=message):
        run_tool(sys.executable, "-c", "import sys; sys.exit(sys.argv[1])", message)
