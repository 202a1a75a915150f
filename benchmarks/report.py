"""The command line and the tables that the CPU and GPU races share."""

import argparse
import json
import math
import re
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean, median

from benchmarks import workloads
from benchmarks.ways import Way

FLOOR_SHARE = 0.85


def parser(description):
    options = argparse.ArgumentParser(description=description)
    options.add_argument(
        "suites",
        nargs="*",
        default=["table", "random"],
        help="table, random, rare, memory, products, random-products, networks, tiny or large",
    )
    options.add_argument("--only", default="", help="a regular expression for the cases to run")
    options.add_argument("--backward", action="store_true", help="time forward plus backward, against PyTorch")
    options.add_argument(
        "--ways", help="all, or the array libraries and interfaces to time, as in numpy/native,jax/compile"
    )
    options.add_argument("--seed", type=int, default=0)
    options.add_argument("--rounds", type=int, default=5)
    options.add_argument("--json", type=Path, help="where to save the rows")
    return options


def cases(arguments, scale=1):
    listed = [(name, case) for name in arguments.suites for case in workloads.suite(name, arguments.seed, scale)]
    return [
        (name, replace(case, trains=arguments.backward))
        for name, case in listed
        if not arguments.backward or case.has_gradient
    ]


def wanted(arguments, case):
    return re.search(arguments.only, str(case))


def microseconds(run, seconds, finish=lambda: None):
    """Wall time for each call, over back-to-back calls that last about `seconds`."""

    def timed(count):
        start = time.perf_counter()
        for _ in range(count):
            run()
        getattr(run, "wait", finish)()
        return (time.perf_counter() - start) / count

    timed(1)
    return timed(max(int(seconds / timed(2)), 2)) * 1e6


def rows(suite, case, samples, floor, target):
    """One for each way of calling dnnops. Each of `samples` holds every runner's time in one round."""
    peers = [{name: time for name, time in sample.items() if not isinstance(name, Way)} for sample in samples]
    return [
        row(
            suite,
            case,
            way,
            [theirs | {"dnnops": sample[way]} for theirs, sample in zip(peers, samples, strict=True)],
            floor,
            target,
        )
        for way in samples[0]
        if isinstance(way, Way)
    ]


def row(suite, case, way, samples, floor, target):
    times = {name: median(sample[name] for sample in samples) for name in samples[0]}
    peer = min((name for name in times if name != "dnnops"), key=times.get)
    ratio = median(sample[peer] / sample["dnnops"] for sample in samples)
    ours = times["dnnops"]
    target = math.inf if case.family == "other" else target  # those aim at the floor alone
    goal = min(ours * ratio / min(target, 1), max(ours * ratio / target, floor / FLOOR_SHARE))
    result = {
        "suite": suite,
        "case": str(case),
        "way": str(way),
        "family": case.family,
        "dtype": case.dtype,
        "times": times,
    }
    print(
        f"{case!s:58}{way!s:28}{ours:9.1f} us {peer:>12}{times[peer]:10.1f}",
        f" floor{floor:9.1f}{ratio:7.2f}x  goal{goal / ours:6.2f}",
        flush=True,
    )
    return result | {"peer": peer, "ratio": ratio, "floor": floor, "goal": goal / ours}


def summarise(rows, arguments, machine):
    groups = defaultdict(list)
    for result in rows:
        names = ("suite", "way") if arguments.ways else ("family", "dtype")
        groups[" ".join(["rare"] * (result["suite"] == "rare") + [result[name] for name in names])].append(result)
    print(f"\n{machine}\n{'':36}cases  ratio  worst  goal time / ours")
    for name, members in sorted(groups.items()):
        ratios, goal = [member["ratio"] for member in members], geometric_mean(member["goal"] for member in members)
        print(f"{name:36}{len(members):5}{geometric_mean(ratios):7.2f}{min(ratios):7.2f}{goal:7.2f}")
    if arguments.json:
        arguments.json.write_text(json.dumps({"machine": machine, "rows": rows}))
