"""Race PyTorch, NumPy, ONNX Runtime and OpenVINO on the CPU. Each has a process, paused while another is timed."""

import importlib.util
import multiprocessing
import os
import platform
import signal
from statistics import median

import torch

import dnnops
from benchmarks import peak, report, runners, ways

ROUND_SECONDS = 0.03
TARGETS = {"conv": 1.2, "attention": 1.2, "matmul": 1, "network": 1.5}
BACKWARD_TARGETS = {"pool": 2, "lrn": 2, "depthwise": 2, "lstm": 1.5}


def build(name, case):
    """A runner whose result has been checked, and the FLOPs that it needs. The floor's runner is a copy."""
    if case == "peak":
        return peak.runner(dnnops.get_num_threads())
    x, weights = runners.data(case)
    reference = runners.with_torch(case, x.contiguous(), weights)  # PyTorch refuses channels-last uint8
    if name == "floor":
        return runners.floor(case, x, weights, reference())
    run = (
        ways.with_dnnops(case, x, weights, name)
        if isinstance(name, ways.Way)
        else getattr(runners, f"with_{name}")(case, x, weights)
    )
    runners.check(name, case, run(), reference())
    return run, 0


def serve(name, pipe, threads):
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    dnnops.set_num_threads(threads)
    run = None
    while True:
        case = pipe.recv()
        if case is None:
            pipe.send(report.microseconds(run, ROUND_SECONDS))
            continue
        try:
            run, flops = build(name, case)
            pipe.send(flops)
        except Exception:
            if isinstance(name, ways.Way):
                raise
            pipe.send(None)  # the peer cannot do this case


class Runner:
    def __init__(self, name, *settings):
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(name, theirs, *settings))
        self.process.start()
        theirs.close()

    def ask(self, message=None):
        os.kill(self.process.pid, signal.SIGCONT)
        self.pipe.send(message)
        answer = self.pipe.recv()
        os.kill(self.process.pid, signal.SIGSTOP)
        return answer


def race(team, suite, case, rounds, flops_per_us):
    flops = {name: runner.ask(case) for name, runner in team.items()}
    samples = [{name: team[name].ask() for name in team if flops[name] is not None} for _ in range(rounds)]
    floor = max(median(sample.pop("floor") for sample in samples), flops["floor"] / flops_per_us)
    return report.rows(
        suite,
        case,
        samples,
        floor,
        (BACKWARD_TARGETS.get(case.family, 1) if case.trains else TARGETS.get(case.family, 2)),
    )


def main():
    parser = report.parser(__doc__)
    parser.add_argument("--threads", type=int, default=dnnops.get_num_threads())
    parser.add_argument(
        "--peers", default="torch,frozen,numpy,onnxruntime,openvino", help="those not installed are left out"
    )
    arguments = parser.parse_args()
    peers = [
        name
        for name in ("torch" if arguments.backward else arguments.peers).split(",")
        if name == "frozen" or importlib.util.find_spec(name)
    ]
    ours = ways.parse(
        arguments.ways or f"{'torch' if arguments.backward else 'numpy'}/functional", "cpu", arguments.backward
    )
    team = {name: Runner(name, arguments.threads) for name in (*ours, *peers, "floor")}
    cases = [(suite, case) for suite, case in report.cases(arguments) if report.wanted(arguments, case)]
    try:
        meter = team["floor"]
        rate = meter.ask("peak") / min(meter.ask() for _ in range(200))  # a shared host has slow spells
        rows = [row for suite, case in cases for row in race(team, suite, case, arguments.rounds, rate)]
    finally:
        for runner in team.values():
            runner.process.kill()
    report.summarise(
        rows, arguments, f"{platform.machine()}, {arguments.threads} threads, {rate / 1e3:.0f} GFLOP/s; peers {peers}"
    )


if __name__ == "__main__":
    main()
