"""The published methods: solver speed, cost per pair, and quality.

python -m benchmarks.published solvers                    the solvers against their NumPy references
python -m benchmarks.published cost METHOD [--size W H]   time and peak memory for one pair
python -m benchmarks.published thermal [METHOD ...]       scores on the thermal and visible test pairs
python -m benchmarks.published polar                      scores on the polarization test pairs
"""

import argparse
import resource
import time
from functools import partial

import cv2
import numpy as np

import rtfuse
from benchmarks import published_reference
from benchmarks.harness import print_report
from benchmarks.irvis_pairs import load_pairs, score_pairs
from benchmarks.polar_pairs import load_polar_pairs
from rtfuse.drivers.simulated.scene import SimulatedScene
from rtfuse.evaluate.timing import keep_allocator_warm, measure_medians_ms
from rtfuse.imaging.colour import to_grey
from rtfuse.imaging.gain import ThermalGain
from rtfuse.methods.common import lowrank
from rtfuse.methods.latlrr_gan.method import NOISE_WEIGHT
from rtfuse.methods.nsst_pcnn import pcnn, shearlet
from rtfuse.methods.registry import VGG_METHODS
from rtfuse.methods.rpca_latlrr import projection

THERMAL_METHODS = ("latlrr-gan", "attention-gan", "rpca-latlrr", "nsst-pcnn", "generator", "blend")
POLAR_METHODS = ("polar-net", "generator", "blend")
PAIR_STRIDES = {"tno": 1, "roadscene": 3, "msrs": 3}


def open_fuser(method):
    return rtfuse.Fuser(method, "cpu", vgg="vgg16" if method in VGG_METHODS else None)


def render_pair(size_wh):
    """Return a simulated pair. Noise gives it full rank, on which the low-rank solver's cost depends."""
    thermal = ThermalGain().apply(SimulatedScene("thermal", size_wh).render(1.0))
    visible = to_grey(SimulatedScene("visible", size_wh).render(1.0))
    noise = np.random.default_rng(0).integers(0, 6, visible.shape, np.uint8)
    return thermal, cv2.add(visible, noise)


def time_solver(solver, make_arguments, size_wh):
    """Time `solver` against the function of the same name in `published_reference`."""
    arguments = make_arguments(render_pair(size_wh)[1].astype(np.float32) / 255)
    reference = getattr(published_reference, solver.__name__)
    calls = {"rtfuse_ms": partial(solver, *arguments), "numpy_ms": partial(reference, *arguments)}
    medians_ms = measure_medians_ms(calls, seconds=0.25)
    speed_up = round(medians_ms["numpy_ms"] / medians_ms["rtfuse_ms"], 1)
    return {"size": size_wh, **medians_ms, "speed_up": speed_up}


def make_low_rank_arguments(plane):
    return plane, NOISE_WEIGHT


def make_projection_arguments(plane):
    return plane, projection.learn_projection(projection.compute_patch_scatter(plane), 1), 1


def make_pcnn_arguments(plane):
    band = np.abs(next(shearlet.split_directions(shearlet.split_scales(plane, 1)[1][0][None], 16))[0])
    stimulus = band / band.max()
    return stimulus, pcnn.estimate_parameters(stimulus, float(stimulus.std()))


def time_solvers():
    keep_allocator_warm()
    cases = (
        (lowrank.solve_latent_low_rank, make_low_rank_arguments, [(96, 80), (192, 160)]),
        (projection.extract_base, make_projection_arguments, [(256, 256), (640, 512)]),
        (pcnn.count_firings, make_pcnn_arguments, [(256, 256), (640, 512)]),
    )
    return {
        solver.__name__: [time_solver(solver, make_arguments, size_wh) for size_wh in sizes]
        for solver, make_arguments, sizes in cases
    }


def measure_cost(method, size):
    """Return the time and peak memory for one pair. The peak is per process, so one method runs."""
    thermal, visible = render_pair(tuple(size))
    with open_fuser(method) as fuser:
        fuser(thermal=thermal[:64, :64], visible=visible[:64, :64])  # compiles the kernels
        wall_s, cpu_s = time.perf_counter(), time.process_time()
        fuser(thermal=thermal, visible=visible)
        return {
            "method": method,
            "size": size,
            "wall_s": round(time.perf_counter() - wall_s, 2),
            "cpu_s": round(time.process_time() - cpu_s, 2),
            "peak_gb": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, 2),
        }


def score_method(method, modality, pairs_by_dataset):
    """Return the mean scores of `method` on each dataset of (`modality`, base) pairs, fused as stills."""
    with open_fuser(method) as fuser:

        def fuse_still(secondary, base):
            fuser.reset()
            return fuser(visible=base, **{modality: secondary})

        return {dataset: score_pairs(fuse_still, pairs) for dataset, pairs in pairs_by_dataset.items()}


def score_thermal_methods(methods):
    pairs = {dataset: load_pairs(dataset)[::stride] for dataset, stride in PAIR_STRIDES.items()}
    return {method: score_method(method, "thermal", pairs) for method in methods}


def score_polar_methods():
    pairs = {"ten test pairs": [pair[::-1] for pair in load_polar_pairs().values()]}
    return {method: score_method(method, "dolp", pairs) for method in POLAR_METHODS}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    commands.add_parser("solvers").set_defaults(command=time_solvers)
    cost = commands.add_parser("cost")
    cost.add_argument("method")
    cost.add_argument("--size", type=int, nargs=2, default=(640, 512), metavar=("W", "H"))
    cost.set_defaults(command=measure_cost)
    thermal = commands.add_parser("thermal")
    thermal.add_argument("methods", nargs="*", default=THERMAL_METHODS)
    thermal.set_defaults(command=score_thermal_methods)
    commands.add_parser("polar").set_defaults(command=score_polar_methods)
    options = vars(parser.parse_args())
    print_report(options.pop("command")(**options))


if __name__ == "__main__":
    main()
