"""A job is a process that writes rows, so that a crash, a hang or a poisoned CUDA context costs only its own."""

import contextlib
import faulthandler
import importlib
import json
import multiprocessing
import os
import signal
import sys
import time
import traceback
from dataclasses import asdict, dataclass
from pathlib import Path


@dataclass
class Row:
    name: str
    result: str = ""
    target: str = ""
    verdict: str = ""
    """ok; MISS for a speed short of its target; FAIL for a wrong answer or an error; or nothing."""
    number: float | None = None

    def measured(self, number, unit, at_least=None, at_most=None):
        self.number, self.result = number, f"{number:,.{2 if number < 10 else 1}f} {unit}"
        if at_least is not None:
            self.target, self.verdict = f"at least {at_least}", "ok" if number >= at_least else "MISS"
        if at_most is not None:
            self.target, self.verdict = f"at most {at_most}", "ok" if number <= at_most else "MISS"
        return self

    def passed(self, result=""):
        self.result, self.verdict = result, "ok"


@dataclass
class Job:
    name: str
    function: str
    """As module.function. It is called with this job and `arguments`."""
    arguments: tuple = ()
    seconds: float = 0
    is_rival: bool = False
    """Whether it times another program, which may be stopped for time without anything having failed."""
    is_simulated: bool = False
    starts_afresh: bool = False
    """Whether its process imports everything itself, as one must whose start is timed."""
    folder: Path = Path()
    launched: float = 0

    @property
    def log(self):
        return self.folder / f"{self.name}.log"

    @property
    def _rows(self):
        return self.folder / f"{self.name}.jsonl"

    @contextlib.contextmanager
    def row(self, name):
        """An error inside fails this row, and the job goes on."""
        row = Row(name)
        try:
            yield row
        except Exception as error:
            traceback.print_exc()
            place = traceback.extract_tb(error.__traceback__)[-1]
            row.verdict = "FAIL"
            row.result = f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}: {error}"
        self.report(row)

    def report(self, row):
        with self._rows.open("a") as file:
            print(json.dumps(asdict(row)), file=file)

    def run(self):
        """The rows that the job wrote, and one more if it did not end well."""
        self._rows.write_text("")
        self.launched = time.time()
        process = multiprocessing.get_context("spawn" if self.starts_afresh else "forkserver").Process(
            target=self._main
        )
        process.start()
        try:
            process.join(self.seconds)
            if late := process.is_alive():
                os.kill(process.pid, signal.SIGUSR1)
                time.sleep(0.2)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()
        rows = [Row(**json.loads(line)) for line in self._rows.read_text().splitlines()]
        if late and self.is_rival and rows:
            rows.append(
                Row(self.name, f"stopped after {self.seconds:.0f} s; give it more --seconds for its other rows")
            )
        elif process.exitcode:
            cause = f"stopped after {self.seconds:.0f} s" if late else f"exit status {process.exitcode}"
            output = self.log.read_text(errors="replace") if self.log.exists() else ""
            rows.append(Row(self.name, f"{cause}\n{output[-1500:]}", verdict="FAIL"))
        return rows

    def _main(self):
        os.setsid()
        log = os.open(self.log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644)
        os.dup2(log, 1)
        os.dup2(log, 2)
        faulthandler.enable(2)
        faulthandler.register(signal.SIGUSR1, 2)  # Says where a late job is.
        module, function = self.function.rsplit(".", 1)
        try:
            getattr(importlib.import_module(module), function)(self, *self.arguments)
        except Exception as error:
            with self.row(self.name):
                raise error
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)  # Waits for no library to shut down.
