import csv
import json
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

import rtfuse
from rtfuse.cli import app
from rtfuse.encode.video_file import write_video
from rtfuse.errors import InputError
from rtfuse.evaluate.metrics import METRICS, score
from rtfuse.formats.images import read_image, write_image
from tests.support.synthetic_inputs import make_texture, to_cli_options, write_input_directories


def run_evaluate(inputs, *options):
    arguments = ["evaluate", *to_cli_options(inputs), *map(str, options)]
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def evaluate_to_json(tmp_path, inputs, *options):
    run_evaluate(inputs, *options, "--json", tmp_path / "scores.json")
    return json.loads((tmp_path / "scores.json").read_text())


def test_method_scores_equal_scores_of_its_output_directory(cli, tmp_path):
    inputs = write_input_directories(tmp_path)
    thermal, visible = (read_image(directory / "b.png") for directory in inputs.values())
    cli("fuse", *to_cli_options(inputs), "--method", "pyramid", "-o", tmp_path / "fused")
    scores = evaluate_to_json(tmp_path, inputs, "--method", "pyramid", "--results", tmp_path / "fused")

    assert scores["fused"] == scores["pyramid"]
    fused = rtfuse.fuse(thermal=thermal, visible=visible, method="pyramid")
    assert scores["fused"]["scenes"]["b"].items() > score(thermal, visible, fused).items()
    assert scores["fused"]["mean"]["SD"] == pytest.approx(
        np.mean([scene_scores["SD"] for scene_scores in scores["fused"]["scenes"].values()])
    )
    assert list(scores["fused"]["mean"]) == [*METRICS, "kept_contrast"]


def test_table_marks_best_value_with_star(tmp_path):
    table = run_evaluate(
        write_input_directories(tmp_path),
        "--method",
        "blend",
        "--method",
        "pyramid",
        "--metrics",
        "ms-ssim, NABF",
    )
    header, ms_ssim, nabf, scenes = (line.split() for line in table.splitlines())
    assert (header, scenes) == (["blend", "pyramid"], ["scenes", "3", "3"])
    assert [cell.endswith("*") for cell in ms_ssim + nabf] == [False, False, True, False, True, False]


def test_candidates_are_scored_on_common_scenes_only(tmp_path):
    inputs = write_input_directories(tmp_path)
    write_input_directories(tmp_path, ["external"], names=["a", "c"])
    scores = evaluate_to_json(tmp_path, inputs, "--method", "blend", "--results", tmp_path / "external")
    assert list(scores["blend"]["scenes"]) == list(scores["external"]["scenes"]) == ["a", "c"]


def test_corrupt_image_skips_only_its_scene(tmp_path):
    inputs = write_input_directories(tmp_path)
    (inputs["thermal"] / "b.png").write_bytes(b"junk")
    with pytest.raises(InputError, match="1 of 3 failed"):
        evaluate_to_json(tmp_path, inputs, "--method", "blend")
    assert list(json.loads((tmp_path / "scores.json").read_text())["blend"]["scenes"]) == ["a", "c"]
    with pytest.raises(InputError, match=r"b\.png is corrupt"):
        run_evaluate({name: directory / "b.png" for name, directory in inputs.items()})


def test_report_never_overwrites_an_input(tmp_path):
    inputs = {name: directory / "a.png" for name, directory in write_input_directories(tmp_path).items()}
    with pytest.raises(InputError, match="would replace"):
        run_evaluate(inputs, "--csv", inputs["thermal"], "--overwrite")


def test_results_with_equal_names_get_distinct_labels(tmp_path):
    inputs = write_input_directories(tmp_path)
    copies = [shutil.copytree(inputs[kind], tmp_path / f"by {kind}" / "blend") for kind in inputs]
    options = [part for path in (*copies, inputs["thermal"]) for part in ("--results", path)]
    assert list(evaluate_to_json(tmp_path, inputs, "--method", "blend", *options)) == [
        "blend",
        *map(str, copies),
        "thermal",
    ]


def test_three_way_results_are_scored_against_each_modality(tmp_path):
    inputs = write_input_directories(tmp_path, ["thermal", "visible", "dolp"])
    scores = evaluate_to_json(tmp_path, inputs, "--results", inputs["dolp"], "--metrics", "SSIM")
    assert scores["dolp (dolp)"]["mean"]["SSIM"] > scores["dolp (thermal)"]["mean"]["SSIM"] + 0.3


def test_sequence_option_scores_flicker(tmp_path):
    inputs = write_input_directories(tmp_path, names=["1", "2", "10"])
    for name, level in {"1": 100, "2": 104, "10": 102}.items():
        write_image(tmp_path / f"out/{name}.png", np.full((64, 80), level, np.uint8))
    scores = evaluate_to_json(tmp_path, inputs, "--results", tmp_path / "out", "--sequence")
    assert scores["out"]["mean"]["flicker"] == 3


def test_videos_are_scored_frame_by_frame_with_flicker(tmp_path):
    inputs = {kind: tmp_path / f"{kind}.mp4" for kind in ("thermal", "visible")}
    for seed, path in enumerate(inputs.values()):
        with write_video(path, 30) as video:
            for index in range(4):
                video.write(make_texture(seed) // 2 + 20 * (index % 2))
    scores = evaluate_to_json(tmp_path, inputs, "--method", "blend")["blend"]
    assert len(scores["scenes"]) == 4
    assert scores["mean"]["flicker"] == pytest.approx(20, abs=2)


def test_scene_names_are_escaped_in_csv_and_html(tmp_path):
    names = ["=1+1", 'a,"<img onerror=x>é']
    inputs = write_input_directories(tmp_path, names=names)
    run_evaluate(inputs, "--method", "blend", "--csv", tmp_path / "s.csv", "--html", tmp_path / "s.html")
    with (tmp_path / "s.csv").open(encoding="utf-8", newline="") as file:
        assert {row["scene"] for row in csv.DictReader(file)} == {"", "'=1+1", names[1]}
    page = (tmp_path / "s.html").read_text(encoding="utf-8")
    assert page.count("<img") == page.count("data:image/jpeg") == 2 * 3
    assert "&lt;img onerror" in page


def test_existing_report_requires_overwrite_option(tmp_path):
    inputs, path = write_input_directories(tmp_path), tmp_path / "scores.csv"
    path.write_text("existing")
    with pytest.raises(InputError, match="--overwrite"):
        run_evaluate(inputs, "--method", "blend", "--csv", path)
    assert path.read_text() == "existing"
    run_evaluate(inputs, "--method", "blend", "--csv", path, "--overwrite")
    assert path.read_text().startswith("candidate,scene,EN")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--metrics", "PSNR"], "choose from EN"),
        (["--metrics", "flicker"], "needs video"),
        (["--method", "magic"], "unknown method"),
        (["--model", "thermal"], "not a model"),
        (["--results", "small"], "small, scene a: .*80x64.*60x50"),
        (["--results", "nowhere"], "does not exist"),
        (["--csv", "x", "--json", "x"], "one file"),
    ],
)
def test_invalid_options_raise_input_error(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    write_input_directories(tmp_path, ["small"], shape=(50, 60))
    with pytest.raises(InputError, match=message):
        run_evaluate(write_input_directories(tmp_path), *options)
