"""A process on the simulated machine, in which the tests' engines run."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from unittest import mock

import pytest

from shardline.workers.local import local_engine
from shardline.workers.settings import EngineSettings
from tests.families import SUBJECTS
from tests.simulated_gpu.engines import serve_rounds
from tests.simulated_gpu.machine import Machine
from tests.support.workload import LIMITS, answer, rounds_for


@pytest.fixture(scope="session")
def simulated(tmp_path_factory):
    """A function that sets up a machine, and there starts an engine and has it answer rounds of requests."""
    pytest.importorskip("triton")
    description = tmp_path_factory.mktemp("simulated") / "machine.json"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        with mock.patch.dict(os.environ, Machine().environment(description)):
            process.submit(os.getpid).result()

        def call(machine, settings, rounds):
            machine.save(description)
            return process.submit(serve_rounds, settings, rounds).result()

        yield call


@pytest.fixture(scope="session")
def rounds(tiny):
    """The rounds of requests for a family's tiny checkpoint, by the family's name."""
    return cache(lambda family: rounds_for(SUBJECTS[family], tiny(family)))


@pytest.fixture(scope="session")
def on_cpu(tiny, rounds):
    """The CPU engine's float32 answers to those rounds."""

    @cache
    def answers(family):
        with local_engine(EngineSettings(model=str(tiny(family)), dtype="float32", **LIMITS)) as engine:
            return answer(engine, rounds(family))

    return answers


@pytest.fixture(scope="session")
def serve(simulated, tiny, rounds):
    """A function that answers those rounds on a simulated machine, and returns the outcome."""

    def run(machine, family, only=None, **settings):
        chosen = {name: requests for name, requests in rounds(family).items() if only is None or name in only}
        return simulated(machine, EngineSettings(**{"model": str(tiny(family))} | LIMITS | settings), chosen)

    return run
