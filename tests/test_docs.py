"""The manual's examples run, its rig files load and its links resolve.

A block whose first line is a comment that begins "Needs" says there why it cannot be run.
"""

import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path

import pytest
import tomlkit

import rtfuse
from rtfuse.config import load_rig
from rtfuse.drivers.simulated.scene import SimulatedScene
from rtfuse.encode.video_file import write_video
from rtfuse.formats.images import write_image
from rtfuse.imaging.gain import ThermalGain
from tests.support.netns import enter_private_network
from tests.support.rigs import SMALL_CAMERAS, start_rtfuse, write_rig

CHECKOUT = Path(__file__).resolve().parents[1]
PAGES = sorted([*CHECKOUT.glob("*.md"), *CHECKOUT.glob("[!.]*/*.md")])
SIZE = (400, 320)
NON_RIG_TOML_PATTERN = re.compile(r"^(\[project|\[\[data|steps =)", re.MULTILINE)


def iter_code_blocks(*languages):
    for page in PAGES:
        matches = re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
        for number, (language, text) in enumerate(matches, 1):
            if language in languages and not text.startswith("# Needs"):
                yield pytest.param(language, text, id=f"{page.relative_to(CHECKOUT)}-{number}")


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """The files that the examples name."""
    directory = tmp_path_factory.mktemp("samples")
    scenes = {"ir": SimulatedScene("thermal", SIZE), "vis": SimulatedScene("visible", SIZE)}
    for name, scene in scenes.items():
        images = [scene.render(time_s) for time_s in range(6)]
        images = [ThermalGain().apply(image) for image in images] if name == "ir" else images
        write_image(directory / f"{name}.png", images[0])
        with write_video(directory / f"{name}.mp4", Fraction(30)) as video:
            for index, image in enumerate(images):
                write_image(directory / f"{name}/{index}.png", image)
                video.write(image)
    for name in ("mosaic.png", "mosaics/1.png", "mosaics/2.png"):
        write_image(directory / name, SimulatedScene("polar", (640, 512)).render(0))
    (directory / "clip.raw").write_bytes(bytes(range(256)) * (2 * 2448 * 2048 * 3 // 2 // 256))
    with rtfuse.open_rig(write_rig(directory, record={"dir": "recordings", "raw": True})) as rig:
        next(frame for frame in rig if frame.sequence > 8)
    write_rig(directory)
    return directory


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("language, text", list(iter_code_blocks("sh", "python")))
def test_examples_run(samples, tmp_path, language, text):
    assert "sudo" not in text
    directory = shutil.copytree(samples, tmp_path / "work")
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    command = ["bash", "-ec", text] if language == "sh" else [sys.executable, "-c", text]
    with enter_private_network(), ExitStack() as stack:
        if "127.0.0.1" in text:
            stack.enter_context(start_rtfuse("run", write_rig(tmp_path, rtsp={}, monitor={}), server_count=2))
        result = subprocess.run(
            command, cwd=directory, env=environment, capture_output=True, text=True, check=False
        )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "language, text",
    [block for block in iter_code_blocks("toml") if not NON_RIG_TOML_PATTERN.search(block.values[1])],
)
def test_rig_file_examples_load(tmp_path, language, text):
    sections = tomlkit.parse(text).unwrap()
    cameras = {**SMALL_CAMERAS, **sections.pop("cameras", {})}
    assert load_rig(write_rig(tmp_path, cameras, **sections)).model_fields_set == {"cameras", *sections}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(CHECKOUT)))
def test_link_targets_exist(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


def test_the_tests_named_for_field_reports_exist():
    test_references = re.findall(r"`([\w/]+\.py)::(\w+)`", (CHECKOUT / "docs/field-reports.md").read_text())
    assert len(test_references) >= 25
    assert [
        name
        for path, name in test_references
        if f"def {name}(" not in (CHECKOUT / "tests" / path).read_text()
    ] == []
