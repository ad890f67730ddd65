"""Results of cache-dit 1.5.3, recorded with `benchmarks/compatibility/differential.py --cases 48 --record`."""

import json
from pathlib import Path

import diffusers
import pytest

from benchmarks.compatibility import scenario

TRACES = [json.loads(line) for line in Path(__file__).with_name("traces.jsonl").read_text().splitlines()]


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(diffusers, "LongCatImageTransformer2DModel"), reason="recorded on diffusers 0.43")
@pytest.mark.parametrize(("case", "old"), TRACES, ids=[f"{case['seed']}-{case['model']}" for case, _ in TRACES])
def test_the_same_steps_are_skipped_and_the_output_is_the_same(case, old):
    output, new = scenario.run(case)
    assert (new["label"], new["figures"]) == (old["label"], old["figures"])
    assert new["distances"] == pytest.approx(old["distances"], rel=1e-3)
    assert scenario.fingerprint(output) == pytest.approx(old["fingerprint"], abs=1e-4)  # other CPUs round differently
