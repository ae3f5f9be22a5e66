"""Scoring several fusion methods, and precomputed results, on the same input sequence."""

from __future__ import annotations

import logging
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from rtfuse.config.operator import PictureConfig
from rtfuse.errors import InputError
from rtfuse.evaluate.inputs import FusionSample
from rtfuse.evaluate.metrics import METRICS, compute_flicker, score
from rtfuse.evaluate.people import Mask, PersonLabels
from rtfuse.evaluate.visibility import (
    KEPT_CONTRAST,
    PERSON_METRICS,
    SKY_CHANGE,
    PersonScores,
    measure_kept_contrast,
    measure_people,
    measure_sky_change,
    summarize_people,
)
from rtfuse.frame import FusionInputs, Image8
from rtfuse.imaging.colour import to_grey
from rtfuse.processing.fusion import fuse_frame
from rtfuse.processing.rendering import render_image
from rtfuse.protocols import FusionMethod
from rtfuse.runtime.thread_budget import get_thread_budget

_DEFAULT_PICTURE_CONFIG = PictureConfig()

log = logging.getLogger(__name__)

FLICKER = "flicker"
LOWER_IS_BETTER = frozenset({"Nabf", FLICKER, SKY_CHANGE, "person_clipped", "person_halo"})
"""The metrics whose best value is the one nearest to zero."""
_VISIBILITY_METRICS = (KEPT_CONTRAST, SKY_CHANGE, *PERSON_METRICS)


@dataclass(frozen=True, slots=True, eq=False)
class SceneResult:
    """One scene's fusion inputs, and each candidate's fused image."""

    scene: str
    inputs: FusionInputs
    results: Mapping[str, Image8]

    @property
    def secondary_sources(self) -> dict[str, Image8]:
        """The thermal and DoLP inputs that are present, by modality."""
        by_modality = {"thermal": self.inputs.thermal, "dolp": self.inputs.dolp}
        return {name: image for name, image in by_modality.items() if image is not None}

    def list_entries(self, candidate: str) -> dict[str, Image8]:
        """Map each of `candidate`'s report entries to the non-base source that it is scored against.

        The metrics take two sources, so a three-way result has one entry for thermal and one for DoLP.
        """
        sources = self.secondary_sources
        return {
            f"{candidate} ({name})" if len(sources) > 1 else candidate: image
            for name, image in sources.items()
        }


@dataclass(slots=True)
class EntryScores:
    """One report entry's scores by scene, the mean grey level of each fused frame, and each person's scores.

    A scene lacks a metric that does not apply to it, such as `sky_change` without a sky.
    """

    scenes: dict[str, dict[str, float]] = field(default_factory=dict)
    mean_levels: list[float] = field(default_factory=list)
    people: list[PersonScores] = field(default_factory=list)

    def compute_mean(self, metric: str) -> float | None:
        if metric == FLICKER:
            return compute_flicker(self.mean_levels)
        if metric in PERSON_METRICS:
            return summarize_people(self.people).get(metric)
        values = [scores[metric] for scores in self.scenes.values() if metric in scores]
        return float(np.mean(values)) if values else None


@dataclass(frozen=True, slots=True)
class Comparison:
    metrics: Sequence[str]
    entries: Mapping[str, EntryScores]

    def compute_means(self) -> dict[str, dict[str, float]]:
        return {
            name: {m: mean for m in self.metrics if (mean := entry_scores.compute_mean(m)) is not None}
            for name, entry_scores in self.entries.items()
        }


def select_metrics(names: str | None, is_sequence: bool, has_labels: bool = False) -> list[str]:
    """Parse the comma-separated, case-insensitive `names`. None selects every applicable metric."""
    if names is None:
        return [*METRICS, *[FLICKER] * is_sequence, KEPT_CONTRAST, SKY_CHANGE, *PERSON_METRICS * has_labels]
    canonical_names = {metric.casefold(): metric for metric in (*METRICS, FLICKER, *_VISIBILITY_METRICS)}
    requested = names.casefold().replace("-", "_").replace(",", " ").split()
    if not requested or any(name not in canonical_names for name in requested):
        raise InputError(f"cannot score {names!r}; choose from {', '.join(canonical_names.values())}")
    if FLICKER in requested and not is_sequence:
        raise InputError(
            "flicker needs video; give videos, or --sequence for directories of consecutive frames"
        )
    if not has_labels and (person_metrics := [name for name in requested if name in PERSON_METRICS]):
        raise InputError(f"{person_metrics[0]} needs to know where the people are; give --labels")
    return [canonical_names[name] for name in dict.fromkeys(requested)]


def iter_scene_results(
    samples: Iterable[FusionSample], methods: Mapping[str, FusionMethod], is_sequence: bool
) -> Iterator[SceneResult]:
    """Fuse each of `samples` with every method, and yield those images with the sample's precomputed ones."""
    for name, frame, inputs, precomputed in samples:
        if not is_sequence:
            for method in methods.values():
                method.reset()
        fused = {
            candidate: render_image(fuse_frame(frame, method), _DEFAULT_PICTURE_CONFIG)
            for candidate, method in methods.items()
        }
        yield SceneResult(name, inputs, {**fused, **precomputed})


def _score_entry(
    inputs: FusionInputs, source: Image8, fused: Image8, masks: Sequence[Mask], metrics: Sequence[str]
) -> tuple[dict[str, float], list[PersonScores]]:
    """Return one scene's `metrics` against the base and `source`, and the scores of the people in `masks`."""
    base, people = inputs.base, []
    scores: dict[str, float | None] = dict(
        score(source, to_grey(base), to_grey(fused), [metric for metric in metrics if metric in METRICS])
    )
    if KEPT_CONTRAST in metrics:
        scores[KEPT_CONTRAST] = measure_kept_contrast(base, fused)
    if source is inputs.thermal:
        scores[SKY_CHANGE] = measure_sky_change(source, base, fused) if SKY_CHANGE in metrics else None
        people = measure_people(source, base, fused, masks)
        scores |= summarize_people(people)
    return {metric: value for metric in metrics if (value := scores.get(metric)) is not None}, people


def score_results(
    scene_results: Iterable[SceneResult], metrics: Sequence[str], labels: PersonLabels | None = None
) -> Comparison:
    """Compute `metrics` on a thread pool, while the calling thread reads and fuses the next scenes."""
    scores_by_entry: dict[str, EntryScores] = defaultdict(EntryScores)
    pending: deque[tuple[str, str, Future[tuple[dict[str, float], list[PersonScores]]]]] = deque()

    def collect_scores(max_pending: int) -> None:
        while len(pending) > max_pending:
            entry, scene, future = pending.popleft()
            try:
                scores_by_entry[entry].scenes[scene], people = future.result()
            except InputError as error:
                raise InputError(f"{entry}, scene {scene}: {error}") from error
            scores_by_entry[entry].people += people

    with ThreadPoolExecutor(get_thread_budget()) as executor:
        for scene_result in scene_results:
            scene, inputs = scene_result.scene, scene_result.inputs
            masks = labels.get_masks(scene, inputs.thermal) if labels and inputs.thermal is not None else []
            for candidate, result in scene_result.results.items():
                for entry, source in scene_result.list_entries(candidate).items():
                    scores_by_entry[entry].mean_levels.append(float(to_grey(result).mean()))
                    future = executor.submit(_score_entry, inputs, source, result, masks, metrics)
                    pending.append((entry, scene, future))
            collect_scores(max_pending=2 * get_thread_budget())
        collect_scores(max_pending=0)
    if FLICKER in metrics and any(
        len(entry_scores.mean_levels) < 2 for entry_scores in scores_by_entry.values()
    ):
        raise InputError("flicker needs at least two frames; leave it out of --metrics")
    entries = scores_by_entry.values()
    if labels and not any(entry_scores.people for entry_scores in entries):
        log.warning("the labels give no person in any thermal image; their names must be the images' stems")
    applicable = [m for m in metrics if any(scores.compute_mean(m) is not None for scores in entries)]
    return Comparison(applicable, dict(scores_by_entry))
