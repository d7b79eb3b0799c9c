"""Runs random cases of every operation in several processes. docs/support.md says what it checks.

python tests/python/soak.py --cases 20000 --processes 14 --seconds 150
"""

import argparse
import collections
import itertools
import multiprocessing
import random
import sys
import time
from multiprocessing.connection import wait
from typing import NamedTuple

# Shares of the rounds. A crowded round has CROWD cases, and any other has one.
MODES = {"plain": 78.2, "corrupt": 17, "crowded": 4, "large": 0.8}
CROWD = 4
_START_SECONDS = 300
_MOST_SHOWN = 20  # Later failures get two lines each.


class Round(NamedTuple):
    seed: int
    engine: str
    mode: str

    @property
    def size(self):
        return CROWD if self.mode == "crowded" else 1

    def replay(self):
        return (
            f"python tests/python/soak.py --seed {self.seed} --cases 1 "
            f"--engines {self.engine} --modes {self.mode}"
        )


def rounds(first_seed, cases, engines, modes):
    for seed in itertools.count(first_seed):
        if cases <= 0:
            return
        (mode,) = random.Random(f"mode {seed}").choices(modes, [MODES[mode] for mode in modes])
        round = Round(seed, engines[seed % len(engines)], mode)
        cases -= round.size
        yield round


class Tally:
    def __init__(self):
        self.counts, self.in_time = collections.Counter(), collections.Counter()
        self.failures = self.unjudged = 0

    def add(self, round, outcomes, in_time=None):
        self.in_time[in_time] += 1
        for name, judged, failure in outcomes:
            self.counts[name, round.engine, round.mode] += 1
            self.unjudged += not judged and not failure
            if failure:
                self.failures += 1
                print(f"FAILED {name}. Replay: {round.replay()}")
                if self.failures > _MOST_SHOWN:
                    failure = next(x for x in reversed(failure.splitlines()) if x[:1].strip())
                print(failure, flush=True)

    def table(self, engines, modes):
        columns = list(itertools.product(engines, modes))
        names = sorted({name for name, *_ in self.counts})
        rows = {name: [self.counts[name, e, m] for e, m in columns] for name in names}
        rows["all"] = [sum(row[i] for row in rows.values()) for i in range(len(columns))]
        rows = {"": [e for e, _ in columns], "operation": [m for _, m in columns]} | rows
        return "\n".join(f"{n:32}" + "".join(f"{x:>8}" for x in row) for n, row in rows.items())

    def summary(self, seconds):
        lines = [f"{self.counts.total()} cases in {seconds:.0f} s, {self.failures} failed."]
        lines.append(f"{self.unjudged} had unspecified values, so only their guards were checked.")
        if crowded := self.in_time[True] + self.in_time[False]:
            lines.append(f"{self.in_time[True]} of {crowded} crowds met the competing kernel.")
        return "\n".join(lines)


def _serve(pipe, engines):
    from support import soak_worker  # Only workers load PyTorch.

    soak_worker.serve(pipe, engines)


class Worker:
    def __init__(self, engines):
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, engines), daemon=True)
        self.process.start()
        theirs.close()
        self.started, self.round, self.names = False, None, None
        self.deadline = time.monotonic() + _START_SECONDS

    def give(self, round, timeout):
        self.started, self.round, self.deadline = True, round, time.monotonic() + timeout
        self.names = ["(drawing)"] * round.size
        self.pipe.send(round)

    def stop(self):
        self.process.kill()
        self.process.join(10)


def soak(options):
    tally, end = Tally(), time.monotonic() + options.seconds
    waiting = collections.deque(rounds(options.seed, options.cases, options.engines, options.modes))
    workers = [Worker(options.engines) for _ in range(min(options.processes, len(waiting)))]

    def has_work():
        return waiting and time.monotonic() < end

    def retire(worker, why=None):
        worker.stop()
        workers.remove(worker)
        why = why or f"The process ended with code {worker.process.exitcode}."
        if not worker.started and has_work():
            sys.exit(f"A worker did not start. {why}")
        if worker.round:
            tally.add(worker.round, [(name, False, why) for name in worker.names])
        if has_work():
            workers.append(Worker(options.engines))

    def hear(worker):
        try:
            kind, content = worker.pipe.recv()
        except (EOFError, ConnectionError):
            return retire(worker)
        if kind == "running":
            worker.names = content
        elif kind == "done":
            tally.add(worker.round, *content)
            worker.round = None
        elif has_work():
            worker.give(waiting.popleft(), options.timeout)
        else:
            retire(worker)

    try:
        while workers:
            soonest = min(worker.deadline for worker in workers) - time.monotonic()
            ready = wait([worker.pipe for worker in workers], max(soonest, 0))
            for worker in list(workers):
                if worker.pipe in ready:
                    hear(worker)
                elif time.monotonic() > worker.deadline and not worker.pipe.poll():
                    retire(worker, "It hangs: no answer came in time.")
    finally:
        for worker in workers:
            worker.stop()
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--cases", type=int, default=20_000)
    add("--seed", type=int, default=random.randrange(10**6, 10**9), help="the first; default: new")
    add("--seconds", type=float, default=float("inf"), help="start no case after so long")
    add("--timeout", type=float, default=60, help="seconds after which a case counts as a hang")
    add("--processes", type=int, default=1)
    add("--engines", nargs="+", choices=["sm90", "sm80", "cpu"], default=["sm90", "sm80"])
    add("--modes", nargs="+", choices=list(MODES), default=list(MODES))
    options, start = parser.parse_args(), time.monotonic()
    print(f"First seed: {options.seed}", flush=True)
    tally = soak(options)
    print(tally.table(options.engines, options.modes))
    print(tally.summary(time.monotonic() - start))
    return int(tally.failures > 0 or not tally.counts)


if __name__ == "__main__":
    sys.exit(main())
