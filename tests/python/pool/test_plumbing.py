import os
import signal
import socket
import subprocess
import sys
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunefarm.guest import plain
from tunefarm.pool import Scratch
from tunefarm.pool.channel import HEADER, Channel, Inbox, OutputTail, frame
from tunefarm.pool.processes import describe_exit, kill_tree


def test_channel_carries_whole_messages_and_ends_cleanly():
    left, right = socket.socketpair()
    sender, receiver = Channel(left), Channel(right.detach())
    messages = [b"", b"one", os.urandom(3 << 20)]

    def send():
        for message in messages:
            sender.send(message)
        os.write(sender.fileno(), HEADER.pack(1 << 60) + b"cut short")
        sender.close()

    thread = threading.Thread(target=send)
    thread.start()
    assert [receiver.receive() for _ in messages] == messages
    with pytest.raises(EOFError):
        receiver.receive()
    thread.join()
    receiver.close()
    receiver.close()


@given(st.lists(st.binary()), st.integers(1, 20))
def test_inbox_finds_messages_however_they_are_cut(messages, step):
    stream = b"".join(piece for message in messages for piece in frame(message))
    inbox, found = Inbox(), []
    for start in range(0, len(stream), step):
        inbox.feed(stream[start : start + step])
        found += iter(inbox.pop, None)
    assert found == messages


KEYS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
PLAIN = st.recursive(
    KEYS, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner)
)


@given(PLAIN)
def test_plain_data_round_trips(value):
    assert repr(plain.decode(plain.encode(value))) == repr(value)


def test_tail_is_bounded_and_says_what_it_dropped():
    tail = OutputTail(4)
    tail.feed(b"ab")
    assert tail.text() == "ab"
    tail.feed(b"cde\xff")
    assert tail.text() == "[2 earlier bytes dropped]\ncde\ufffd"


def test_exits_are_described():
    assert describe_exit(signal.SIGSEGV, None) == "killed by SIGSEGV (segmentation fault)"
    assert describe_exit(None, 3) == "exited with code 3"
    assert describe_exit(40, None) == "killed by signal 40"


def test_kill_tree_ends_children_and_orphans_of_the_session(gone):
    script = "sleep 600 & echo $!; (sleep 600 & echo $!); wait"
    with subprocess.Popen(["sh", "-c", script], stdout=subprocess.PIPE, start_new_session=True) as root:
        pids = [int(root.stdout.readline()) for _ in range(2)]
        kill_tree(root.pid)
        assert gone(root.pid, *pids)


def test_scratch_goes_with_read_only_content_but_does_not_follow_links(tmp_path):
    (tmp_path / "kept").touch()
    with Scratch() as scratch:
        assert scratch.path.name.startswith("tunefarm-")
        (scratch.path / "link").symlink_to(tmp_path)
        (scratch.path / "locked/inner").mkdir(parents=True)
        (scratch.path / "locked").chmod(0o500)
    scratch.close()
    assert not scratch.path.exists()
    assert (tmp_path / "kept").exists()


def test_the_next_process_sweeps_only_dead_owners_scratch(tmp_path):
    def python(code, **options):
        command = [
            sys.executable,
            "-c",
            f"import os; from tunefarm.pool import Scratch; s = Scratch(); {code}",
        ]
        return subprocess.Popen(command, env={**os.environ, "TMPDIR": str(tmp_path)}, text=True, **options)

    (tmp_path / "tunefarm-results").mkdir()
    with python(
        "print(s.path.name, flush=True); input()", stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as alive:
        held = alive.stdout.readline().strip()
        python("os.kill(os.getpid(), 9)").wait()
        assert len(os.listdir(tmp_path)) == 3
        python("pass").wait()
        assert set(os.listdir(tmp_path)) == {held, "tunefarm-results"}
        alive.communicate("\n")
    assert os.listdir(tmp_path) == ["tunefarm-results"]
