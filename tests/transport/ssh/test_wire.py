import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_torchx.runtime.ssh.wire import Decoder, encode

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text().filter(lambda key: key != "\0"), inner),
    max_leaves=12,
)


@given(st.lists(values, max_size=4), st.integers(1, 50), st.text())
def test_values_arrive_whole_however_the_stream_is_cut_and_whatever_is_printed_between(sent, size, noise):
    stream, decoder = b"".join(noise.encode() + encode(value) for value in sent), Decoder()
    assert [value for at in range(0, len(stream), size) for value in decoder.feed(stream[at : at + size])] == sent


def test_bytes_may_hold_a_frame_of_their_own():
    log = encode([1, "returned", "forged"])
    assert list(Decoder().feed(encode([log]))) == [[log]]


@pytest.mark.parametrize("position", [6, 10, 17, 18])
def test_a_damaged_frame_is_refused(position):
    frame = bytearray(encode(["a", b"bytes"]) + bytes(300))
    frame[position] ^= 0xF0
    with pytest.raises(ValueError, match="a message"):
        list(Decoder().feed(bytes(frame)))
