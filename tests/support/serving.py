"""`shardline serve` as a child process, and the means to keep it busy."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

from shardline import Client

SHARDLINE = [sys.executable, "-c", "from shardline.cluster.cli.main import main; main()"]


def shardline(*arguments, **options):
    return subprocess.run([*SHARDLINE, *map(str, arguments)], capture_output=True, text=True, timeout=180, **options)


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result


def titled(ancestor, title):
    """The processes under `ancestor` whose title begins so."""
    found = []
    for process in psutil.Process(ancestor).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if " ".join(process.cmdline()).startswith(title):
                found.append(process)
    return found


def give_way(client):
    """Lower the priority of the ranks that serve now. Their streams go on, but those that start next get the cores."""
    niceness = os.nice(0) + 10
    replicas = [replica for model in client.status() for replica in model.replicas if replica.state == "ready"]
    for rank in (rank for replica in replicas for rank in replica.ranks):
        with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
            for thread in psutil.Process(rank.pid).threads():
                os.setpriority(os.PRIO_PROCESS, thread.id, niceness)


def pause(processes, seconds):
    """Stop all the processes for a while, as when their host is paused."""
    try:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()
        time.sleep(seconds)
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()


class Serving:
    def __init__(self, folder, *arguments, config=None, env=None, prefix=()):
        self.log = Path(folder) / f"serve-{time.monotonic_ns()}.log"
        if config:
            (path := self.log.with_suffix(".yaml")).write_text(json.dumps(config, default=str))
            arguments = (*arguments, "--config", path)
        with self.log.open("w") as log:
            command = [*map(str, prefix), *SHARDLINE, "serve", "--port", "0", *map(str, arguments)]
            self.process = subprocess.Popen(command, stderr=log, env=os.environ | (env or {}), start_new_session=True)
        try:
            until(lambda: self.process.poll() is not None or "Serving on" in self.log.read_text(), 240)
            assert self.process.poll() is None, self.log.read_text()
        except BaseException:
            self.stop()
            raise
        self.address = re.search(r"Serving on (\S+)", self.log.read_text())[1]
        self.client = Client(self.address, timeout=240)

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def pause(self, seconds):
        pause([psutil.Process(self.process.pid), *self.descendants()], seconds)

    def ready(self, model):
        (status,) = [each for each in self.client.status() if each.name == model]
        return [replica for replica in status.replicas if replica.state == "ready"]

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(90)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()


class Traffic:
    """Clients that stream known answers in a loop. Leaving the block asserts that each came whole and unaltered."""

    def __init__(self, client, known, clients=4, **request):
        self.answers, self.longest_pause, self.problems = 0, 0.0, []
        self._stopping = threading.Event()
        self._threads = [
            threading.Thread(target=self._loop, args=(client, known[first::clients], request), daemon=True)
            for first in range(clients)
        ]

    def _loop(self, client, known, request):
        while not self._stopping.is_set():
            for each in known:
                tokens, last = [], time.monotonic()
                try:
                    for delta in client.stream(**each.request, **request):
                        tokens += delta.token_ids
                        self.longest_pause = max(self.longest_pause, -last + (last := time.monotonic()))
                except Exception as error:
                    self.problems.append(error)
                    return
                if tokens != each.tokens:
                    self.problems.append(f"seed {each.request['seed']}: {tokens} != {each.tokens}")
                self.answers += 1

    def flow(self, answers=8):
        """Wait for that many more answers."""
        wanted = self.answers + answers
        until(lambda: self.answers >= wanted or self.problems, 240)

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        self.flow(1)
        return self

    def __exit__(self, *_):
        self._stopping.set()
        for thread in self._threads:
            thread.join()
        assert self.problems == []
