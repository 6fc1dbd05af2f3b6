"""Every family answers on simulated GPUs as it does on a CPU. A mixed device or a wait in a step raises there."""

import math

import pytest

from tests.families import SUBJECTS
from tests.simulated_gpu.machine import Machine
from tests.support.workload import assert_same_answers

pytestmark = pytest.mark.simulated_gpu

SHAPES = {"tp1": {}, "tp4": {"tp": 4}, "tp2-pp2": {"tp": 2, "pp": 2}}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("family", SUBJECTS)
def test_float32_answers_are_the_cpus(family, shape, serve, on_cpu):
    outcome = serve(Machine(gpus=4), family, dtype="float32", **SHAPES[shape])
    assert outcome.fallbacks == {}
    assert outcome.answers.keys() == {"sampling and penalties", "text alone", "adapters", "schemas"}
    for name, answers in outcome.answers.items():
        assert_same_answers(answers, on_cpu(family)[name])
    assert outcome.in_steps["graph replay"] > 0
    assert ("symmetric memory" in outcome.summary) == (shape != "tp1")


@pytest.mark.parametrize("family", SUBJECTS)
def test_the_default_format_passes_its_own_checks(family, serve):
    outcome = serve(Machine(sm=80), family)
    assert outcome.fallbacks == {}
    assert "bfloat16" in outcome.summary
    assert all(math.isfinite(p) for answers in outcome.answers.values() for each in answers for _, p in each)
