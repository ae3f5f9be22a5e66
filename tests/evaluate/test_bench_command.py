import json

import pytest


def test_json_report_times_fusion_backends_and_stages(cli):
    results = json.loads(cli("bench", "--size", "96x64", "--seconds", "0.01", "--json").stdout)
    fusion = results["fusion"]
    assert fusion["size"] == "96x64"
    expected_ratio = fusion["baseline"]["p50_ms"] / fusion["generator"]["p50_ms"]
    assert fusion["times_baseline"] == pytest.approx(expected_ratio, abs=0.006)
    for times in (results["backends"]["backends"]["cpu"], *results["stages"].values()):
        assert {"p50_ms", "p99_ms"} <= times.keys()
    assert "thermal gain, 640x512" in results["stages"]
    assert "numpy" in results["machine"]["packages"]
