import json
import random
from contextlib import suppress
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvres.wire import codec, limits
from nvres.wire.codec import Packet, WireError
from nvres.wire.restarts import Fault
from nvres.wire.telemetry import Pulse
from nvres.wire.text import clip, name_ranks, plain
from tests.support.messages import damaged, describe_wire, random_packet


def test_any_message_comes_back_as_it_was_sent_and_any_damage_is_a_wire_error():
    chance, refused = random.Random(0), 0
    for _ in range(3000):
        frame = codec.encode(random_packet(chance))
        assert codec.encode(codec.decode_packet(frame)) == frame
        try:
            codec.decode_packet(damaged(frame, chance))
        except WireError:
            refused += 1
    assert refused > 1500


@given(st.binary())
def test_arbitrary_bytes_raise_nothing_but_wire_errors(data):
    for decode in (codec.decode_packet, codec.decode_answer):
        with suppress(WireError):
            assert isinstance(decode(b"\x02" + data), msgspec.Struct)


def test_fields_from_the_future_are_passed_over():
    body = {"type": "Fault", "generation": 3, "cause": "hang", "summary": "x", "later": [1]}
    frame = b"\x02" + msgspec.msgpack.encode([body, 7, 6, 7, 2, 1, "later"])
    assert codec.decode_packet(frame) == Packet(Fault(3, "hang", "x"), 7, 6, 7, 2, 1)


@pytest.mark.parametrize(
    ("frame", "complaint"),
    [
        (b"\x01anything", "wire version 1.*install the same nvres"),
        (b"", "wire version none"),
        (codec.encode(Packet(Pulse(-1))), "generation|>= 0"),
        (codec.encode(Packet(Pulse(0, idle=float("nan")))), "idle"),
        (codec.encode(Packet(Pulse(0, section="x" * (limits.NAME_CHARS + 1)))), "length"),
        (b"\x02\x91\x82\xa4type\xa5Pulse\xa1x" + b"\x91" * 100_000, "malformed"),
        (b"\x02\x91\xdf\xff\xff\xff\xff", "malformed"),
    ],
    ids=range(7),
)
def test_refusals_say_why(frame, complaint):
    with pytest.raises(WireError, match=complaint):
        codec.decode_packet(frame)


@given(st.text(st.characters(), max_size=60), st.integers(5, 40))
def test_clipped_text_can_be_sent_and_plain_text_moves_no_cursor(text, limit):
    assert len(clip(text + "\udc80", limit).encode().decode()) <= limit
    assert not set(plain(text + "\x1b\r\n\x9b")) & set("\x1b\r\n\x9b\x07\x08")


def test_ranks_are_named_in_runs():
    assert name_ranks([2]) == "rank 2"
    assert name_ranks([7, 0, 1, 2, 3]) == "ranks 0-3, 7"
    assert name_ranks(list(range(0, 20, 2)), most_runs=2) == "ranks 0, 2 and 8 more"


def test_nothing_of_version_1_is_renamed_or_removed():
    """Class names are tags on the wire, and journals hold these structs too."""
    released = json.loads(Path(__file__).with_name("version-1.json").read_text())
    now = describe_wire()
    assert {name: now.get(name, [])[: len(fields)] for name, fields in released.items()} == released
