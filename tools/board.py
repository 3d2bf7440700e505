"""An emulated AArch64 board on loopback: a real `tunefarm device` under qemu-user. Its times mean nothing.

Installing needs Debian's apt, no privileges, and nothing from outside Python's standard library.
"""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[1]
BOARD = PROJECT / ".board"
ROOT, PACKAGES, INSTALLED = BOARD / "root", BOARD / "packages", BOARD / "installed"
KEY, CPU = "a72", "cortex-a72"
EMULATOR, COMPILER = "qemu-aarch64", "aarch64-linux-gnu-gcc"
NEEDS = "sudo apt-get install qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross"


def has_programs():
    return all(map(shutil.which, (EMULATOR, COMPILER)))


def install():
    if not (shutil.which("apt-get") and has_programs()):
        sys.exit(f"The board needs Debian 12 or later, and: {NEEDS}")
    shutil.rmtree(BOARD, ignore_errors=True)
    BOARD.mkdir()
    _unpack_debian("python3", "libstdc++6", "libgomp1")
    version = (ROOT / "usr/bin/python3").resolve().name.removeprefix("python")
    wheels = ["--only-binary=:all:", f"--python-version={version}"]
    wheels += [f"--platform={name}_aarch64" for name in ("manylinux_2_28", "manylinux2014")]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", PACKAGES]
    pip.append("--no-warn-conflicts")  # With this machine's packages, which the board never sees.
    subprocess.run([*pip, *wheels, "-r", PROJECT / "configs/farm/device-requirements.txt"], check=True)
    INSTALLED.touch()


def _unpack_debian(*packages):
    """With apt's state in a folder of our own, so that this machine's packages stay as they are."""
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o755)  # Run by root, apt downloads as another user.
        for each in ("lists", "archives"):
            (folder / each / "partial").mkdir(parents=True)
        (folder / "status").touch()
        settings = {
            "Dir::State": folder,
            "Dir::State::status": folder / "status",
            "Dir::Cache": folder,
            "APT::Architecture": "arm64",
            "APT::Architectures": "arm64",
            "Acquire::Languages": "none",
            "Debug::NoLocking": "true",
        }
        apt = ["apt-get", "-qq", *(f"--option={key}={value}" for key, value in settings.items())]
        subprocess.run([*apt, "update"], check=False)  # A source without arm64 does not matter.
        subprocess.run([*apt, "install", "--download-only", "--no-install-recommends", *packages], check=True)
        for archive in (folder / "archives").glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", archive, ROOT], check=True)
    if not (ROOT / "lib").exists():  # Debian 13 keeps everything under /usr.
        (ROOT / "lib").symlink_to("usr/lib")


def python(*arguments):
    """The command that runs the board's Python."""
    variables = {
        "PYTHONHOME": ROOT / "usr",
        "PYTHONPATH": f"{PACKAGES}{os.pathsep}{PROJECT / 'python'}",
        "PYTHONPYCACHEPREFIX": BOARD / "bytecode",
        "PYTHONDONTWRITEBYTECODE": "",
        "TUNEFARM_CACHE_DIR": BOARD / "cache",
        "CC": COMPILER,  # An emulated process can run this machine's programs.
    }
    emulator = [EMULATOR, "-cpu", CPU, "-L", ROOT]
    settings = (f"{name}={value}" for name, value in variables.items())
    return ["env", *settings, *map(str, [*emulator, ROOT / "usr/bin/python3", "-s", "-P", *arguments])]


@contextlib.contextmanager
def serving(command):
    """A server, from its first line until the block ends. Gives the process and that line."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            if not (line := server.stdout.readline()):
                sys.exit("A server did not start; its reason is above.")
            yield server, line
        finally:
            server.terminate()


def device(tracker):
    options = ["--tracker", tracker, "--key", KEY, "--port", "0", "--drain-timeout", "1"]
    return serving(python("-m", "tunefarm", "device", *options, "--silent", "--json"))


def start(port, tracker):
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        if not tracker:
            tracker = f"127.0.0.1:{port}"
            own = [sys.executable, "-m", "tunefarm", "tracker", "--port", str(port), "--silent", "--json"]
            stack.enter_context(serving(own))
        board, _ = stack.enter_context(device(tracker))
        print("The board is up, until Ctrl-C. Its times are an emulator's, and mean nothing. Try:")
        print(f"  tunefarm tune matmul --size n=64 --trials 8 --tracker {tracker} --key {KEY}", flush=True)
        sys.exit(board.wait())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["install", "start"])
    parser.add_argument("--port", type=int, default=9190, help="of the tracker that it starts")
    parser.add_argument("--tracker", metavar="HOST:PORT", help="join this tracker instead")
    options = parser.parse_args()
    if options.action == "install":
        install()
    else:
        start(options.port, options.tracker)


if __name__ == "__main__":
    main()
