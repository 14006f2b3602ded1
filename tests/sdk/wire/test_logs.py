import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvres.wire import codec, limits
from nvres.wire.logs import last_lines, line_of
from nvres.wire.nodes import Exited


@pytest.mark.parametrize(
    ("data", "shown"),
    [
        (b"\x1b[1;31merror\x1b[0m: no\r", "error: no"),
        (b"\r 10%|#\r 90%|#########\r\x1b[K", " 90%|#########"),
        (b"\x1b]0;a title\x07\x1b]8;;http://x\x1b\\link\x1b(B", "link"),
        (b"a\tb \xff \x00\x07\xc2\x9b\x1b", "a       b \ufffd ????"),
        ("模型 [bold]".encode(), "模型 [bold]"),
    ],
)
def test_a_line_is_what_a_terminal_would_show_in_the_end(data, shown):
    assert line_of(data) == shown


def test_the_last_lines_are_the_newest_that_fit():
    numbered = b"".join(b"%d\n" % n for n in range(100))
    assert last_lines(numbered) == tuple(map(str, range(60, 100)))
    long = last_lines(b"".join(b"%d%s!\n" % (n, b"x" * 9000) for n in range(50)))
    assert long[-1].startswith("49x") and long[-1].endswith("x!")
    assert 3000 < sum(map(len, long)) <= limits.LAST_LINES_CHARS
    assert last_lines(b"") == last_lines(b"\n\x1b[0m\n") == ()


@given(st.binary(), st.integers(1, 3000))
def test_any_output_can_be_sent_and_moves_no_cursor(data, times):
    packet = codec.Packet(Exited(1, last_lines=(lines := last_lines(data * times))))
    assert codec.decode_packet(codec.encode(packet)) == packet
    assert not set("".join(lines)) & set("\x1b\r\n\x9b\x07\x08")
