import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtfuse.errors import InputError
from rtfuse.imaging.packed import unpack12
from tests.support.polar_sensor import pack12


@pytest.mark.parametrize(("packing", "content"), [("12p", "BC3A12"), ("12Packed", "AB3C12")])
def test_bit_order_matches_the_standards(packing, content):
    assert unpack12(bytes.fromhex(content), (2, 1), packing).tolist() == [[0xABC, 0x123]]


@given(
    st.integers(1, 99), st.integers(1, 7), st.sampled_from(["12p", "12Packed"]), st.none() | st.integers(0, 9)
)
def test_any_size_and_padding_round_trips(width, height, packing, padding):
    pixels = np.random.default_rng(width).integers(0, 4096, (height, width), np.uint16)
    content, stride = pack12(pixels, packing), None
    if padding is not None:
        rows = [pack12(row, packing) for row in pixels]
        content, stride = (b"\xff" * padding).join(rows), len(rows[0]) + padding
    out = np.empty_like(pixels)
    assert unpack12(content, (width, height), packing, stride_bytes=stride, out=out) is out
    assert np.array_equal(out, pixels)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stride_bytes": 7}, "takes 13 bytes but there are 12"),
        ({"stride_bytes": 5}, "take 6 bytes"),
        ({"out": np.empty((2, 8), np.uint16)[:, ::2]}, "contiguous"),
        ({"out": np.empty((2, 4), np.uint8)}, "uint16"),
    ],
)
def test_short_buffer_or_invalid_out_is_rejected(options, message):
    with pytest.raises(InputError, match=message):
        unpack12(bytes(12), (4, 2), "12p", **options)


@given(st.binary(max_size=60), st.tuples(*[st.integers(1, 6)] * 2), st.none() | st.integers(-9, 20))
def test_any_bytes_give_12_bit_counts_or_input_error(content, size_wh, stride):
    guarded = np.frombuffer(bytes(len(content)) + b"\xff" * 200, np.uint8)[: len(content)]
    try:
        pixels = unpack12(content, size_wh, "12p", stride_bytes=stride)
    except InputError:
        return
    assert pixels.shape == size_wh[::-1] and pixels.max() < 4096
    assert not unpack12(guarded, size_wh, "12p", stride_bytes=stride).any()  # nothing past the end is read
