import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunefarm.farm import wire
from tunefarm.farm.address import parse_address, tracker_address
from tunefarm.support.errors import InputError


@given(st.lists(st.integers(-5, 5) | st.text(max_size=8), max_size=4))
def test_a_frame_is_read_only_once_it_is_whole(message):
    data = wire.frame(message)
    assert all(wire.unframe(data[:cut], 0, 1000) == (None, 0) for cut in range(len(data)))
    assert wire.unframe(data + data, len(data), 1000) == (message, 2 * len(data))


@given(st.binary(max_size=30))
def test_garbage_raises_nothing_but_a_protocol_error(body):
    with contextlib.suppress(wire.ProtocolError):
        assert wire.unframe(wire.INT32.pack(len(body)) + body, 0, 1000)[1] == len(body) + 4
    with contextlib.suppress(wire.ProtocolError):
        assert " " not in wire.parse_client_greeting(b"client:" + body)[0]


@pytest.mark.parametrize(
    ("text", "seconds"), [("", None), (" -timeout=2.5", 2.5), (" -timeout=0", None), (" -timeout=nan", None)]
)
def test_a_greeting_may_carry_a_timeout(text, seconds):
    assert wire.parse_client_greeting(f"client:a:b{text}".encode()) == ("a:b", seconds)


@pytest.mark.parametrize("key", ["", "two words", "tab\t", "x" * 201])
def test_keys_that_the_handshake_cannot_carry_are_refused(key):
    with pytest.raises(InputError, match="cannot be a device key"):
        wire.check_key(key)


def test_addresses():
    assert parse_address(" board-1.lab:9190 ") == ("board-1.lab", 9190)
    assert parse_address("[::1]:1") == ("::1", 1)
    for text in ["host", ":1", "host:", "host:0", "host:70000", "::1:9", "http://host:1", "a..b:1", "h:²"]:
        with pytest.raises(InputError, match="HOST:PORT"):
            parse_address(text)


def test_the_environment_fills_in_the_tracker(monkeypatch):
    assert tracker_address() == ("127.0.0.1", 9190)
    monkeypatch.setenv("TVM_TRACKER_HOST", "farm")
    monkeypatch.setenv("TVM_TRACKER_PORT", "7")
    assert (tracker_address(), tracker_address("other", 8)) == (("farm", 7), ("other", 8))
    monkeypatch.setenv("TVM_TRACKER_PORT", "seven")
    with pytest.raises(InputError, match="TVM_TRACKER_PORT"):
        tracker_address()
