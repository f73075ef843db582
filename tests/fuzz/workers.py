"""Judges seeds in worker processes, so that a program that crashes or hangs does not end the run.

Each worker takes one seed at a time. If it dies or takes too long, its seed is reported, and a new
worker takes its place.
"""

import faulthandler
import gc
import multiprocessing
import multiprocessing.connection
import signal
import time
import traceback
import warnings
from typing import NamedTuple

CRASHED = "crashed"
TIMED_OUT = "timed out"
_POLL_SECONDS = 1
_ALLOCATIONS_PER_COLLECTION = 20_000  # tracing allocates so much that the default is costly


class Report(NamedTuple):
    """What became of one seed."""

    seed: int
    verdict: str
    failure: str  # what went wrong, with the program's source, or "" if nothing did
    seconds: float  # of processor time


def reports(writer, judge, seeds, processes, time_limit):
    """Yield a `Report` for each seed, as the workers finish them.

    `writer` is a module with a function `generate`, and `judge` is a module with `compare` and
    `Verdict`. `time_limit` is the seconds that one seed may take.
    """
    waiting = list(reversed(seeds))
    workers = [_Worker(writer, judge) for _ in range(processes)]
    try:
        while True:
            for worker in workers:
                if worker.seed is None and waiting:
                    worker.begin(waiting.pop())
            busy = [worker for worker in workers if worker.seed is not None]
            if not busy:
                return
            multiprocessing.connection.wait([worker.pipe for worker in busy], _POLL_SECONDS)
            yield from filter(None, [worker.poll(time_limit) for worker in busy])
    finally:
        for worker in workers:
            worker.stop()


class _Worker:
    """The parent's end of a worker process. `seed` is the seed in hand, or None if it is idle."""

    def __init__(self, writer, judge):
        self._modules = writer, judge
        self.seed = None
        self._start()

    def _start(self):
        # A fork needs no imports, so a crash costs little. The parent has run no program.
        context = multiprocessing.get_context("fork")
        self.pipe, other_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(other_end, self.pipe, *self._modules))
        self._process.start()
        other_end.close()

    def stop(self):
        self._process.kill()
        self._process.join()
        self.pipe.close()

    def begin(self, seed):
        self.seed = seed
        self._source = ""
        self._began_at = time.monotonic()
        self.pipe.send(seed)

    def poll(self, time_limit):
        """Return the report on the seed in hand, or None if it is not ready."""
        try:
            while self.pipe.poll():
                message = self.pipe.recv()
                if isinstance(message, Report):
                    self.seed = None
                    return message
                self._source = message
        except (EOFError, ConnectionError):
            self._process.join()
            code = self._process.exitcode
            cause = signal.Signals(-code).name if code < 0 else f"exit status {code}"
            return self._replace_process(CRASHED, f"the process ended with {cause}")
        if time.monotonic() - self._began_at > time_limit:
            return self._replace_process(TIMED_OUT, f"there was no result in {time_limit} s")
        return None

    def _replace_process(self, verdict, cause):
        """Start a new process, and return the report on the seed that ended the old one."""
        report = Report(self.seed, verdict, f"{cause}\n{self._source}", seconds=0)
        self.seed = None
        self.stop()
        self._start()
        return report


def _serve(pipe, parents_end, writer, judge):
    """Answer each seed with its program's source and then its report, until the parent has gone."""
    parents_end.close()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    faulthandler.enable(all_threads=False)
    warnings.simplefilter("error")
    gc.freeze()
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    while True:
        try:
            seed = pipe.recv()
        except EOFError:
            return
        start = time.process_time()
        program = ""
        try:
            program = writer.generate(seed)
            pipe.send(getattr(program, "source", ""))
            verdict, difference = judge.compare(program)
        except Exception:
            verdict, difference = judge.Verdict.DIFFERENT, traceback.format_exc()
        failure = f"{difference}\n{program}" if verdict is judge.Verdict.DIFFERENT else ""
        pipe.send(Report(seed, str(verdict), failure, time.process_time() - start))
