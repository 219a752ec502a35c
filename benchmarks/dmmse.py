"""dMMSE on 1,024 prompts at the paper's D = 8 and K = 16: its time and memory against M.

python benchmarks/dmmse.py

The baseline solves each prefix afresh, in float64 like ours, on as many prompts at once as keep a
tensor near 4 MB. It gives no variance. The two must agree before a time is printed.
Their times are medians of three alternating rounds.
"""

import resource
import statistics
import time

import torch

from iclscope.hardware import keep_freed_memory
from iclscope.seeds import stream
from iclscope.tasks.regression.config import RegressionConfig
from iclscope.tasks.regression.estimators import dmmse
from iclscope.tasks.regression.task import RegressionTask


def afresh(x, y, tasks, noise_variance):
    tasks, rows = tasks.double(), max(1, 2**19 // (len(tasks) * x.shape[1]))
    means = []
    for a, b in zip(x.double().split(rows), y.double().split(rows), strict=True):
        for k in range(x.shape[1]):
            errors = (b[:, :k, None] - a[:, :k] @ tasks.T).square().sum(1)
            means.append(((-errors / (2 * noise_variance)).softmax(-1) @ tasks * a[:, k]).sum(-1))
    length = x.shape[1]
    return torch.cat([torch.stack(means[i : i + length], 1) for i in range(0, len(means), length)])


def timed(estimator, power, noise_variance=0.25, prompts=1024):
    task = RegressionTask(RegressionConfig(tasks=2**power, noise_variance=noise_variance), seed=0)
    x, y = task.draw("ood_val", prompts, stream(0))
    start = time.perf_counter()
    found = estimator(x, y, task.seen, noise_variance)
    return found, time.perf_counter() - start


def main():
    keep_freed_memory()
    print(f"{torch.get_num_threads()} threads")
    for power in (12, 14, 16, 20):
        _, seconds = timed(dmmse, power)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        each = seconds / 2**power * 1e6
        print(f"M = 2^{power}: {seconds:.2f} s, {each:.0f} µs a task, {peak:.0f} MB at the peak")
    for power, noise, prompts in ((14, 0.25, 1024), (14, 1e-4, 1024)):
        rounds = [[timed(f, power, noise, prompts) for f in (dmmse, afresh)] for _ in range(3)]
        torch.testing.assert_close(rounds[0][0][0].mean, rounds[0][1][0])
        fast, slow = (statistics.median(s for _, s in side) for side in zip(*rounds, strict=True))
        print(
            f"M = 2^{power}, σ² = {noise:g}, {prompts} prompts: {fast:.2f} s, "
            f"against {slow:.2f} s afresh ({slow / fast:.1f}x)"
        )


if __name__ == "__main__":
    main()
