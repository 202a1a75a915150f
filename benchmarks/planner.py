"""How close the planner's choice comes to the fastest candidate, when all of them are timed."""

from statistics import geometric_mean

import torch

from benchmarks import report, runners, ways
from dnnops.calls import Call
from dnnops.inspection import capture
from dnnops.tuning import time_candidates


def main():
    parser = report.parser(__doc__)
    parser.add_argument("--device", default="cpu")
    arguments, losses = parser.parse_args(), []
    for _, case in report.cases(arguments, 1 if arguments.device == "cpu" else 16):
        if report.wanted(arguments, case):
            operator, arrays, options = capture(ways.with_dnnops(case, *runners.data(case, arguments.device)))
            seconds = time_candidates(Call(operator, arrays, options), arrays)
            best = min(seconds, key=seconds.get)
            losses.append(seconds[()] / seconds[best])
            if losses[-1] > 1.1:
                print(f"{case}: {losses[-1]:.2f}x the time of {' / '.join(best)}", flush=True)
    close = sum(loss <= 1.1 for loss in losses)
    print(f"{close} of {len(losses)} within 10%; geometric mean {geometric_mean(losses):.3f}; worst {max(losses):.2f}")


if __name__ == "__main__":
    with torch.no_grad():
        main()
