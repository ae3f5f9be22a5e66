"""The soak's memory figure finds a 5 MB leak of any kind, and is not moved by the heap's free pages."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks.live_memory import MAX_GROWTH_MB, compute_growth_mb

LEAK_SCRIPT = """
import gc, json, mmap, random
from rtfuse.runtime.memory import use_single_arena
use_single_arena()
from benchmarks.live_memory import compute_growth_mb, measure_live_mb

def map_pages(size_bytes, flags):
    pages = mmap.mmap(-1, size_bytes, flags)
    pages.write(bytes(size_bytes))
    return pages

allocators = {
    "none": lambda size_bytes: None,
    "malloc": lambda size_bytes: b"x" * size_bytes,
    "objects": lambda size_bytes: [random.randbytes(400 - 33) for _ in range(size_bytes // 408)],
    "private": lambda size_bytes: map_pages(size_bytes, mmap.MAP_PRIVATE),
    "shared": lambda size_bytes: map_pages(size_bytes, mmap.MAP_SHARED),
}
gc.freeze()
leaked, growth_mb = [], {}
for name, allocate in allocators.items():
    sizes_mb = []
    for step in range(11):
        leaked.append(allocate(500_000))
        len(b"x" * (step * 2_000_000))  # raises resident memory by 20 MB of free pages
        sizes_mb.append(measure_live_mb(0))
    growth_mb[name] = compute_growth_mb(range(11), sizes_mb)
print(json.dumps(growth_mb))
"""


def test_each_kind_of_leak_is_measured_and_free_pages_are_not():
    output = subprocess.check_output([sys.executable, "-c", LEAK_SCRIPT], cwd=Path(__file__).parents[1])
    growth_mb = json.loads(output)
    assert abs(growth_mb.pop("none")) < 0.5
    assert all(MAX_GROWTH_MB < size_mb < 6 for size_mb in growth_mb.values()), growth_mb


def test_trend_separates_a_leak_from_outliers_and_noise():
    rng, times_s = np.random.default_rng(0), np.linspace(0, 1, 110)
    for _ in range(100):
        noise_mb = rng.normal(0, 0.5, 110) + 20 * (rng.random(110) < 0.1)
        assert compute_growth_mb(times_s, noise_mb) < 1
        assert compute_growth_mb(times_s, noise_mb + 5 * times_s) > MAX_GROWTH_MB
