"""Doing nothing, and doing a great deal."""

import threading
import time

from perf import usage, workload
from perf.bench import OURS

CHANGES_PER_SECOND = 200


def idle(bench):
    agent, seconds = bench.running_agent(), 5 if bench.quick else 20
    time.sleep(5)  # The first write of the cache is start-up work.
    before = usage.cpu_seconds(agent)
    time.sleep(seconds)
    bench.results.add(100 * (usage.cpu_seconds(agent) - before) / seconds, "idle", bench.size, OURS)
    agent.kill()


def churn(bench):
    """Service 0 is left out of the churn, and shows how far behind the agent is."""
    agent, seconds, add = bench.running_agent(), 10 if bench.quick else 60, bench.results.add
    began = time.monotonic()

    def write(connection, step):
        time.sleep(max(0, began + step / CHANGES_PER_SECOND - time.monotonic()))
        laps, number = divmod(step, bench.size - 1)
        workload.replace(bench.api, workload.endpoint_slice(number + 1, shift=laps + 1), connection)

    writers = threading.Thread(
        target=workload.in_parallel, args=(bench.api, range(seconds * CHANGES_PER_SECOND), write)
    )
    writers.start()
    memory = []
    while writers.is_alive():
        for farm in ("fresh", "usual"):
            writers.join(seconds / 12)
            add(bench.time_a_change(OURS, 0, farm), "churn-delay", OURS)
            memory.append(usage.resident_mib(agent))
    add(seconds * CHANGES_PER_SECOND / (time.monotonic() - began), "churn-rate", OURS)
    add(memory[-1] - memory[len(memory) // 2], "churn-growth", OURS)
    agent.kill()
