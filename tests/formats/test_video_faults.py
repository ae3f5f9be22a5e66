"""Telling a truncated or corrupt video from a whole one."""

import subprocess

import pytest

from rtfuse.formats.video import VideoReader
from tests.support.requirements import require_program

VARIABLE_RATE = "-vf select=lt(mod(n\\,30)\\,7) -vsync vfr"
OPTIONS_BY_NAME = {
    "mjpeg.avi": "-an -c:v mjpeg",
    "audio.avi": "-c:v mpeg4",
    "dropped.avi": f"-an -c:v mjpeg {VARIABLE_RATE}",
    "unseekable.avi": "-an -c:v mjpeg -seekable 0",
    "variable.mp4": f"-movflags faststart {VARIABLE_RATE}",
    "edit_list.mp4": "-an -movflags faststart -output_ts_offset -0.7",
    "fragmented.mp4": "-an -g 15 -movflags frag_keyframe+empty_moov",
    "variable.mkv": VARIABLE_RATE,
    "live.mkv": "-an -c:v mjpeg -live 1",
    "variable.ts": f"-an -c:v libx264 {VARIABLE_RATE}",
    "prefixed.m2ts": "-an",
}


@pytest.fixture(scope="module")
def video_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("videos")
    inputs = "-v error -f lavfi -i testsrc2=160x120:r=30:d=2 -f lavfi -i anullsrc=r=32000:d=3"
    outputs = [f"{options} {name}" for name, options in OPTIONS_BY_NAME.items()]
    subprocess.run(
        [require_program("ffmpeg"), *" ".join([inputs, *outputs]).split()], cwd=directory, check=True
    )
    return directory


def read_fault(path, content):
    path.write_bytes(content)
    video = VideoReader(path)
    assert list(video)
    return video.fault


@pytest.mark.parametrize("name", OPTIONS_BY_NAME)
def test_only_a_truncated_or_corrupt_file_has_a_fault(video_directory, tmp_path, name):
    content, path = (video_directory / name).read_bytes(), tmp_path / name
    start, end = len(content) * 7 // 10 | 1, len(content) * 8 // 10
    assert read_fault(path, content) is None
    assert name in read_fault(path, content[:start])
    assert name in read_fault(path, content[:start] + bytes(end - start) + content[end:])


def test_avi_cut_between_two_frames_is_truncated(video_directory, tmp_path):
    content = (video_directory / "mjpeg.avi").read_bytes()
    fault = read_fault(tmp_path / "cut.avi", content[: content.index(b"00dc", len(content) // 2)])
    assert "truncated after" in fault and "of the 2.00 s" in fault
