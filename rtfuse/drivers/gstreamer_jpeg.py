"""Detecting truncated JPEGs in a GStreamer pipeline, whose decoders silently fill them with grey."""

from __future__ import annotations

from rtfuse.formats.decoding import decode_jpeg

_START_OF_IMAGE, _START_OF_SCAN, _END_OF_IMAGE = b"\xff\xd8", b"\xff\xda", b"\xff\xd9"


class TruncatedJpegFilter:
    """Judges the buffers that enter one JPEG decoder, on the pipeline's thread."""

    def __init__(self) -> None:
        self.dropped_count = 0
        self._has_split_images = False

    def accept_buffer(self, data: bytes) -> bool:
        """Return False if `data` is a truncated JPEG. A stream whose images span buffers is not judged."""
        self._has_split_images |= not data.startswith(_START_OF_IMAGE)
        if self._has_split_images or data.rfind(_END_OF_IMAGE) > data.rfind(_START_OF_SCAN):
            return True
        try:
            decode_jpeg(data + _END_OF_IMAGE, grey=True)  # some cameras omit only the marker
        except (ValueError, KeyError):
            self.dropped_count += 1
            return False
        return True
