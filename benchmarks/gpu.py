"""Race PyTorch's eager mode (cuDNN) and torch.compile on a GPU. Processes compile side by side, then time in turn."""

import functools
import multiprocessing
import os
from dataclasses import replace
from statistics import median

import torch

from benchmarks import report, runners, ways, workloads

ROUND_SECONDS = 0.006
SCALE = 16
TARGETS = {
    "lstm": (3, 1.5),
    "conv": (1, 0.7),
    "attention": (1.5, 0.6),
    "matmul": (1, 1),
    "network": (1, 1),
}  # in float32, and in halves
BACKWARD_TARGETS = {
    **dict.fromkeys(["pool", "lrn", "depthwise"], (2, 2)),
    "lstm": (1.5, 1),
    "conv": (0.6, 0.6),
    "attention": (0.6, 0.6),
}


def prepare(case, ours, compiled):
    x, weights = runners.data(case, "cuda")
    team = {way: ways.with_dnnops(case, x.detach(), weights, way) for way in sorted(ours)}
    team["eager"] = runners.with_torch(case, x, weights)
    if compiled and (case.family not in TARGETS or (case.op == "network" and "stacked_lstm" not in case.options)):
        team["compile"] = runners.with_torch(case, x, weights, compiled=True)
    expected = team["eager"]()
    if case.trains and case.op == "avg" and case.channels_last:  # PyTorch 2.11's gradient is wrong in this layout
        expected = runners.with_torch(case, x.detach().contiguous(), weights)()
    for name in team.keys() - {"eager"}:
        runners.check(name, case, team[name](), expected)
    torch.cuda.empty_cache()
    return team, x, weights


@functools.cache
def peak(dtype):
    matrix = torch.randn(4096, 4096, device="cuda").to(getattr(torch, dtype))
    return 2 * 4096**3 / report.microseconds(lambda: matrix @ matrix, 0.02, torch.cuda.synchronize)


def race(suite, case, team, x, weights, rounds):
    copy, flops = runners.floor(case, x, weights, team["eager"]())
    samples = [
        {
            name: report.microseconds(run, ROUND_SECONDS, torch.cuda.synchronize)
            for name, run in (team | {"floor": copy}).items()
        }
        for _ in range(rounds)
    ]
    floor = median(sample.pop("floor") for sample in samples)
    if flops:  # only matrix products can use the tensor cores
        floor = max(floor, flops / peak(case.dtype if case.family in TARGETS or case.dtype == "float64" else "float32"))
    targets = BACKWARD_TARGETS.get(case.family, (1, 1)) if case.trains else TARGETS.get(case.family, (2, 2))
    return report.rows(suite, case, samples, floor, targets[case.dtype.endswith("16")])


def serve(cases, arguments, ready, turn, results):
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1 << 20
    ours = ways.parse(arguments.ways or "torch/functional", "cuda", arguments.backward)
    try:
        prepared = [
            (suite, case, *prepare(case, ours, not (arguments.eager or arguments.backward))) for suite, case in cases
        ]
    finally:
        ready.wait()  # a process that fails must not hold the others up
    with turn:
        results.extend([row for parts in prepared for row in race(*parts, arguments.rounds)])
        torch.cuda.empty_cache()


def main():
    parser = report.parser(__doc__)
    parser.add_argument("--eager", action="store_true", help="leave torch.compile out")
    parser.add_argument("--processes", type=int, default=8)
    arguments = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    listed = report.cases(arguments, SCALE)
    if "table" in arguments.suites and not arguments.backward:
        sizes = [(batch, hidden) for hidden in (64, 128, 256, 512, 1024) for batch in (1, 16, 256)]
        listed += [("table", workloads.lstm(64, batch, hidden, hidden)) for batch, hidden in sizes]
    cases = [
        (suite, replace(case, dtype=dtype))
        for suite, case in listed
        for dtype in (
            ["float32", "float16", "bfloat16"][: 1 if arguments.ways else 2 + (case.op == "lstm" and not case.trains)]
            if case.dtype == "float32"
            else [case.dtype]
        )
        if report.wanted(arguments, replace(case, dtype=dtype))
        and dtype != "uint8"  # PyTorch has no uint8 pooling on CUDA
    ]
    context, count = multiprocessing.get_context("spawn"), min(arguments.processes, len(cases))
    with context.Manager() as manager:
        shared = context.Barrier(count), context.Lock(), manager.list()
        workers = [context.Process(target=serve, args=(cases[n::count], arguments, *shared)) for n in range(count)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        rows = sorted(shared[2], key=lambda row: (row["suite"], row["family"], row["case"]))
    report.summarise(rows, arguments, torch.cuda.get_device_name())
    if missing := {str(case) for _, case in cases} - {row["case"] for row in rows}:
        raise SystemExit(f"{len(missing)} cases did not run")


if __name__ == "__main__":
    main()
