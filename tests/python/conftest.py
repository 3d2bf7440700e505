"""Keeps each test session apart from the user's cache and locks, and checks that tests clean up."""

import os
import shutil
import signal
import tempfile

import psutil
import pytest
from hypothesis import settings

# A shell starts background jobs with SIGINT ignored, which the programs that tests interrupt would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")

CHROMIUM_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
]


def pytest_configure(config):
    # These two write their caches during collection, before any fixture runs.
    caches = tempfile.TemporaryDirectory(prefix="test-caches-")
    config.add_cleanup(caches.cleanup)
    for variable in ("MPLCONFIGDIR", "HYPOTHESIS_STORAGE_DIRECTORY"):
        os.environ[variable] = os.path.join(caches.name, variable.lower())


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for variable in ("TUNEFARM_CACHE_DIR", "TUNEFARM_LOCK_DIR", "TMPDIR"):
            patch.setenv(variable, str(tmp_path_factory.mktemp(variable.lower())))
        for variable in ("TVM_TRACKER_HOST", "TVM_TRACKER_PORT", "TVM_TRACKER_KEY"):
            patch.delenv(variable, raising=False)
        patch.setenv("TUNEFARM_STORE", "off")  # No test learns from another.
        patch.setattr(tempfile, "tempdir", None)
        yield


@pytest.fixture(scope="module", autouse=True)
def nothing_left_behind(private_folders):
    """Fails a test module that leaves a process or one of our temporary folders."""
    yield
    _, alive = psutil.wait_procs(psutil.Process().children(recursive=True), timeout=5)
    left = [process.cmdline() for process in alive if process.status() != psutil.STATUS_ZOMBIE]
    assert not [command for command in left if "resource_tracker" not in " ".join(command)]
    assert not [name for name in os.listdir(os.environ["TMPDIR"]) if name.startswith("tunefarm")]


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("Chromium is not on PATH")
    home = str(tmp_path_factory.mktemp("browser"))
    env = os.environ | dict.fromkeys(("XDG_CONFIG_HOME", "XDG_CACHE_HOME"), home)
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS, env=env)
        yield browser
        browser.close()
