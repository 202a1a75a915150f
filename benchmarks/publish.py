"""Write docs/benchmark-results.md and its chart from the rows that `benchmarks.cpu` and `benchmarks.gpu` saved."""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
FAMILIES = [
    "pool",
    "lrn",
    "depthwise",
    "lstm",
    "conv",
    "matmul",
    "attention",
    "softmax",
    "norm",
    "resize",
    "other",
    "network",
]
START, END = "<!-- summary -->\n", "<!-- end of summary -->\n"


def table(header, rows):
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in [header, ["---"] * len(header), *rows])


def by_family(rows):
    """The rare options stay out of the means."""
    groups = defaultdict(list)
    for row in sorted(rows, key=lambda row: FAMILIES.index(row["family"])):
        if row["suite"] != "rare":
            groups[row["family"], row["dtype"]].append(row)
    return groups


def summary(title, run):
    rows = []
    for (family, dtype), members in by_family(run["rows"]).items():
        ratios, goal = [row["ratio"] for row in members], geometric_mean(row["goal"] for row in members)
        slower = sum(ratio < 1 for ratio in ratios)
        rows.append(
            [family, dtype, len(ratios), f"{geometric_mean(ratios):.2f}x", f"{min(ratios):.2f}x", slower, f"{goal:.2f}"]
        )
    return f"### {title}\n\n" + table(["family", "dtype", "cases", "mean", "worst", "under 1x", "goal"], rows)


def cases(title, run):
    rows = []
    for row in sorted(run["rows"], key=lambda row: (FAMILIES.index(row["family"]), row["suite"], row["case"])):
        times = (f"{time:.1f}" for time in (row["times"]["dnnops"], row["times"][row["peer"]], row["floor"]))
        rows.append([row["case"], row["suite"], *times, row["peer"], f"{row['ratio']:.2f}x"])
    return f"## {title}\n\n" + table(["case", "suite", "dnnops", "peer", "floor", "fastest peer", "ratio"], rows)


def is_sweep(run):
    return len({row.get("way") for row in run["rows"]}) > 1


def sweep_summary(title, run):
    """Each cell is the geometric mean, the worst case, and how many are under 0.8x."""
    groups = defaultdict(lambda: defaultdict(list))
    for row in run["rows"]:
        groups[row["way"]][row["suite"]].append(row["ratio"])

    def cell(ratios):
        slower = sum(ratio < 0.8 for ratio in ratios)
        return f"{geometric_mean(ratios):.2f}x, {min(ratios):.2f}x, {slower} of {len(ratios)}"

    rows = [[way, cell(suites["tiny"]), cell(suites["large"])] for way, suites in sorted(groups.items())]
    return f"### {title}\n\n" + table(["library/interface", "tiny: mean, worst, under 0.8x", "large"], rows)


def sweep_cases(title, run):
    """Ratios alone, with a column for each way."""
    ways, ratios = sorted({row["way"] for row in run["rows"]}), defaultdict(dict)
    for row in run["rows"]:
        ratios[row["case"]][row["way"]] = f"{row['ratio']:.2f}x"
    return f"## {title}\n\n" + table(["case", *ways], [[case, *map(own.get, ways)] for case, own in ratios.items()])


def chart(runs):
    columns = -(-len(runs) // 2)
    figure, panels = plt.subplots(2, columns, figsize=(3.6 * columns, 7), sharex=True, layout="constrained")
    for panel, (title, run) in zip(panels.T.flat, runs.items(), strict=False):
        groups = {family: members for (family, dtype), members in by_family(run["rows"]).items() if dtype == "float32"}
        for place, members in enumerate(groups.values()):
            ratios = [row["ratio"] for row in members]
            panel.plot(ratios, [place] * len(ratios), "o", color="tab:blue", alpha=0.35, markersize=5)
            panel.plot(geometric_mean(ratios), place, "|", color="black", markersize=18, markeredgewidth=2)
        panel.axvline(1, color="tab:red", linewidth=1)
        panel.set(
            title=title,
            xscale="log",
            yticks=range(len(groups)),
            yticklabels=list(groups),
            ylim=(len(groups) - 0.5, -0.5),
        )
        panel.set_xticks([0.5, 1, 2, 4, 8, 16, 32], ["0.5", "1", "2", "4", "8", "16", "32"])
        panel.minorticks_off()
    figure.supxlabel(
        "Fastest peer's time over dnnops's, in float32. Dots are cases; bars are geometric means.", fontsize=10
    )
    figure.savefig(DOCS / "performance.png", dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", metavar="TITLE=FILE")
    runs = {
        title: json.loads(Path(path).read_text())
        for title, path in (run.split("=") for run in parser.parse_args().runs)
    }
    intro = "# Benchmark results\n\nEvery case behind [performance.md](performance.md), in microseconds.\n"
    (DOCS / "benchmark-results.md").write_text(
        "\n".join([intro, *((sweep_cases if is_sweep(run) else cases)(title, run) for title, run in runs.items())])
    )
    page = DOCS / "performance.md"
    before, after = page.read_text().split(START)[0], page.read_text().split(END)[1]
    summaries = ((sweep_summary if is_sweep(run) else summary)(title, run) for title, run in runs.items())
    page.write_text(before + START + "\n".join(summaries) + END + after)
    chart({title: run for title, run in runs.items() if not is_sweep(run)})


if __name__ == "__main__":
    main()
