import csv
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from safetensors.numpy import load_file
from typer.testing import CliRunner

from rtfuse.cli import app
from rtfuse.config.recipe import load_recipe
from rtfuse.errors import InputError, RtfuseError
from rtfuse.formats.images import write_image
from rtfuse.formats.model_card import CHECKPOINT_FILE, WEIGHTS_FILE, read_card
from rtfuse.train.methods import TASKS
from tests.support.netns import enter_private_network
from tests.support.synthetic_inputs import make_texture, to_cli_options, write_input_directories
from tests.support.toy_task import TASK_ENTRY

RECIPE = """
method = "toy"
layers = ["thermal"]
steps = 12
batch = 1
crop_px = 32
learning_rate = 0.05
validations = 3

[[data]]
name = "textures"
thermal = "thermal"
visible = "visible"
credit = "synthetic"
licence = "CC0"
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(TASKS, "toy", TASK_ENTRY["toy"])
    write_input_directories(tmp_path)
    Path("toy.toml").write_text(RECIPE)


def run_train(options):
    CliRunner().invoke(app, ["train", *options.split()], catch_exceptions=False)


def read_weights(directory):
    return Path(directory, WEIGHTS_FILE).read_bytes()


def run_until_interrupted(options, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(RtfuseError, match=r"step 7 of 12.*--resume"):
        patch.setenv("TOY_SIGNAL", "step 6 rank 0")
        run_train(options)


def test_model_directory_has_card_curve_and_reproducible_recipe():
    run_train("--recipe toy.toml -o first")
    assert sorted(path.name for path in Path("first").iterdir()) == [
        *("card.json", "curve.csv", "curve.svg", "model.onnx", "recipe.toml", "weights.safetensors")
    ]
    card = read_card(Path("first"), "toy")
    assert [(data.name, data.scenes, data.licence) for data in card.data] == [("textures", 2, "CC0")]
    curve = list(csv.DictReader(Path("first/curve.csv").read_text().splitlines()))
    assert [point["step"] for point in curve] == ["0", "4", "8", "12"]
    assert card.scores["validation"]["error"] == pytest.approx(float(curve[-1]["error"]), abs=1e-4)
    assert float(curve[-1]["error"]) < float(curve[0]["error"])
    assert len(ElementTree.parse("first/curve.svg").findall(".//{*}polyline")) == 2

    run_train("--recipe first -o again")
    run_train("--recipe first --seed 1 -o other")
    assert read_weights("again") == read_weights("first") != read_weights("other")


@pytest.mark.parametrize("stage", ["", "--adversarial-steps 8"])
@pytest.mark.parametrize("repeat_options", [False, True])
def test_an_interrupted_run_resumes_to_the_same_bytes(monkeypatch, stage, repeat_options):
    options = f"--recipe toy.toml {stage}"
    run_train(f"{options} -o uninterrupted")
    run_until_interrupted(f"{options} -o resumed", monkeypatch)
    assert load_file(Path("resumed", CHECKPOINT_FILE))
    with pytest.raises(InputError, match="still in training"):
        read_card(Path("resumed"))

    run_train(f"{options if repeat_options else ''} -o resumed --resume")
    assert read_weights("resumed") == read_weights("uninterrupted")
    assert Path("resumed/curve.csv").read_text() == Path("uninterrupted/curve.csv").read_text()


def test_the_adversarial_stage_acts_on_the_last_steps_only():
    run_train("--recipe toy.toml -o plain")
    run_train("--recipe toy.toml --adversarial-steps 4 -o adversarial")
    plain, adversarial = (
        Path(name, "curve.csv").read_text().splitlines() for name in ("plain", "adversarial")
    )
    assert plain[:-1] == adversarial[:-1]
    assert read_weights("plain") != read_weights("adversarial")


def test_resume_warns_on_changed_data_and_rejects_changed_options(monkeypatch, caplog):
    run_until_interrupted("--recipe toy.toml -o model", monkeypatch)
    with pytest.raises(InputError, match="other options"):
        run_train("--recipe toy.toml --steps 13 -o model --resume")
    with pytest.raises(InputError, match="unfinished run; pass --resume"):
        run_train("--recipe toy.toml -o model")
    write_image(Path("thermal/a.png"), make_texture(99))
    run_train("-o model --resume")
    assert "has changed" in caplog.text


def test_corrupt_checkpoint_raises_input_error(monkeypatch):
    run_until_interrupted("--recipe toy.toml -o model", monkeypatch)
    os.truncate(Path("model", CHECKPOINT_FILE), 100)
    with pytest.raises(InputError, match="corrupt"):
        run_train("-o model --resume")


def test_a_model_stays_usable_until_its_replacement_is_finished(monkeypatch):
    run_train("--recipe toy.toml -o model")
    before = read_weights("model")
    with pytest.raises(InputError, match="--overwrite"):
        run_train("--recipe toy.toml --seed 1 -o model")
    run_until_interrupted("--recipe toy.toml --seed 1 -o model --overwrite", monkeypatch)
    assert read_card(Path("model")) and read_weights("model") == before
    assert load_recipe(Path("model/recipe.toml")).seed == 0


def test_fine_tuning_starts_from_the_model_and_credits_its_data(tmp_path):
    run_train("--recipe toy.toml -o parent")
    input_options = " ".join(to_cli_options(write_input_directories(Path("own"))))
    run_train(f"--fine-tune parent {input_options} --learning-rate 1e-6 -o child")
    parent, child = (load_file(Path(name, WEIGHTS_FILE)) for name in ("parent", "child"))
    np.testing.assert_allclose(child["0.weight"], parent["0.weight"], atol=1e-4)
    assert [data.name for data in read_card(Path("child")).data] == ["own footage", "textures"]
    assert load_recipe(Path("child/recipe.toml")).start_from == tmp_path / "parent"


def test_diverging_run_stops_and_writes_no_model():
    with pytest.raises(RtfuseError, match="lower the learning rate"):
        run_train("--recipe toy.toml --learning-rate 1e30 -o model")
    assert not Path("model", WEIGHTS_FILE).exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "nothing to train on"),
        ("--resume", "no unfinished run"),
        ("--thermal thermal", "give thermal and visible"),
        ("--thermal thermal --visible visible --method pyramid", "not a method that can be trained"),
        ("--thermal thermal --visible visible --method polar-net", "does not fuse thermal"),
        ("--thermal thermal --visible visible --fine-tune visible", "not a model"),
        ("--recipe toy.toml --s0 thermal --dolp visible", "which the training data lacks"),
        ("--recipe toy.toml --method generator", "is for toy"),
        ("--recipe toy.toml --steps 0", "steps = 0"),
        ("--recipe toy.toml --adversarial-steps 13", "longer than all 12 steps"),
        ("--recipe toy.toml --data nowhere", "needs thermal.*--data"),
        ("--recipe toy.toml --thermal thermal/a.png --visible visible/a.png", "at least two"),
        ("--recipe nothing", "no recipe nothing.*polar-net"),
    ],
)
def test_invalid_options_raise_input_error(options, message):
    with pytest.raises(InputError, match=message):
        run_train(f"{options} -o model")


def test_two_ranks_average_stop_together_and_resume_without_a_shared_disk():
    def run_torchrun(options, **environment):
        launcher = "torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
        command = f"-m {launcher} -m tests.support.toy_task train -o rank{{rank}} {options}"
        environment |= {"PYTHONPATH": str(Path(__file__).parents[2]), "GLOO_SOCKET_IFNAME": "lo"}
        with enter_private_network():
            return subprocess.run(
                [sys.executable, *command.split()],
                env=os.environ | environment,
                capture_output=True,
                text=True,
                check=False,
            )

    stopped = run_torchrun("--recipe toy.toml", TOY_SIGNAL="step 6 rank 1")
    assert "stopped at step 7" in stopped.stderr
    finished = run_torchrun("--resume")
    assert finished.returncode == 0, finished.stderr

    def draw_first_random(step, rank):
        rng = np.random.default_rng([0, step, rank])
        rng.integers(2**63)  # torch's seed
        return rng.random()

    drift = sum((draw_first_random(step, 0) + draw_first_random(step, 1)) / 2 for step in range(12))
    assert load_file(Path("rank0", WEIGHTS_FILE))["drift.0"] == pytest.approx(drift, rel=1e-5)
    assert read_card(Path("rank0")).trained_on.startswith("2 ×")
    assert not Path("rank1").exists()
