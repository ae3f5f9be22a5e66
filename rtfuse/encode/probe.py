"""The subprocess of `selection.probe_encoder`: encodes a few frames and verifies them by decoding."""

from __future__ import annotations

import sys
from fractions import Fraction

import av
import numpy as np

from rtfuse.config.outputs import EncoderConfig
from rtfuse.encode.selection import open_codec
from rtfuse.encode.yuv import YuvConverter
from rtfuse.errors import RtfuseError

_SIZE_WH = (1280, 1024)
_FRAME_COUNT = 24


def verify_encoder(config: EncoderConfig) -> None:
    codec, converter = open_codec(config, _SIZE_WH, Fraction(30)), YuvConverter(_SIZE_WH)
    ramp = np.tile(np.linspace(0, 200, _SIZE_WH[0]).astype(np.uint8), (_SIZE_WH[1], 1))
    packets = []
    for index in range(_FRAME_COUNT):
        packets += codec.encode(
            converter.convert_image(ramp + np.uint8(index)), index, keyframe=index in (0, 12)
        )
    codec.close()
    if sum(packet.keyframe for packet in packets) < 2:
        raise RtfuseError("it ignores keyframe requests")
    decoder = av.CodecContext.create("h264", "r")
    decoder.thread_count = 1
    frames = [frame for packet in packets for frame in decoder.decode(av.Packet(packet.data))]
    if decoder.has_b_frames:
        raise RtfuseError("it reorders frames; turn B-frames off")
    if not frames or np.abs(frames[0].to_ndarray()[: _SIZE_WH[1]] - (ramp * (219 / 255) + 16)).mean() > 4:
        raise RtfuseError("its decoded images differ from the input")


if __name__ == "__main__":
    try:
        verify_encoder(EncoderConfig.model_validate_json(sys.stdin.buffer.read()))
    except av.FFmpegError as error:
        sys.exit(f"FFmpeg cannot use it ({error.strerror})")
    except av.codec.codec.UnknownCodecError:
        sys.exit("this build of PyAV lacks it")
    except RtfuseError as error:
        sys.exit(str(error))
