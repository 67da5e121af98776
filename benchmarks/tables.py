"""Rewrite the tables and the figures of docs/results.md from benchmarks/results/zero_shot.csv.

python benchmarks/tables.py
"""

import re
import statistics
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from scipy import stats
from zero_shot import DEFAULT, RESULTS, TASKS, read_rows

BUDGET = 500_000
RELEASED = RESULTS.with_name("zero_shot_0.1.0.csv")
DOCS = Path(__file__).parent.parent / "docs"
EXTRA = {"flip", "run_backward", "flip_backward", "jump"}
BENCHMARK = [(domain, task) for domain, tasks in TASKS.items() for task in tasks]
TWENTY = [
    pair for pair in BENCHMARK if pair[1] not in EXTRA and pair not in {("quadruped", "stand"), ("humanoid", "stand")}
]
FIFTEEN = [pair for pair in TWENTY if pair != ("reacher", "hard") and not pair[0].startswith(("finger", "acrobot"))]
COLUMNS = {
    "Actor": (DEFAULT, "actor", "0"),
    "MPC": (DEFAULT, "mpc", "0"),
    "`plan2explore`": ("plan2explore", "actor", "0"),
    "`random`": ("random", "actor", "0"),
    "0.1.0, actor": ("disagreement 0.1.0", "actor", "0"),
    "0.1.0, MPC": ("disagreement 0.1.0", "mpc", "0"),
    "0.1.0 with `random`, actor": ("random 0.1.0", "actor", "0"),
}
PUBLISHED = {"Paper, pixels": "plan2explore_500k", "TD-MPC2, with the reward": "tdmpc2_500k"}


def published():
    rows = read_rows(RESULTS.with_name("published.csv"))
    return {
        pair: row for row in rows for pair in BENCHMARK if (domain_of(pair), pair[1]) == (row["domain"], row["task"])
    }


def domain_of(pair):
    return pair[0].partition("-")[0]


def markdown(header, rows):
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])


def fill(page, sections):
    """Put each section between the two comments that bear its name."""
    text = page.read_text()
    for name, body in sections.items():
        text = re.sub(f"(<!-- {name} -->).*?(<!-- /{name} -->)", rf"\1\n{body}\n\2", text, flags=re.DOTALL)
    page.write_text(text)


def cell(by_seed):
    if len(by_seed) < 2:
        return "".join(f"{value:.0f}" for value in by_seed.values())
    return f"{statistics.mean(by_seed.values()):.0f} ({', '.join(f'{by_seed[seed]:.0f}' for seed in sorted(by_seed))})"


def table(rows, tasks, means, paper):
    """A line for each task that was measured, and one for each of `means` in the columns that have all its tasks."""
    scores = defaultdict(dict)
    for row in rows:
        scores[row["explorer"], row["planner"], row["shots"], row["domain"], row["task"]][row["seed"]] = float(
            row["mean"]
        )
    columns = {name: key for name, key in COLUMNS.items() if any(scores[*key, *task] for task in tasks)}
    budgets = list(PUBLISHED.values()) if paper else []
    lines = [
        [f"{domain_of(task)} {task[1]}", *(cell(scores[*key, *task]) for key in columns.values())]
        + [f"{float(paper[task][budget]):.0f}" if paper.get(task, {}).get(budget) else "" for budget in budgets]
        for task in tasks
        if any(scores[*key, *task] for key in columns.values())
    ]
    for name, group in means.items():
        ours = [[scores[*key, *task] for task in group] for key in columns.values()]
        ours = [[statistics.mean(each.values()) for each in column] if all(column) else [] for column in ours]
        theirs = [
            [float(paper[task][budget]) for task in group] if all(paper[task][budget] for task in group) else []
            for budget in budgets
        ]
        if any(ours):
            lines.append(
                [f"**{name}**", *(f"**{statistics.mean(each):.0f}**" if each else "" for each in ours + theirs)]
            )
    return markdown(["Task", *columns, *(PUBLISHED if paper else [])], lines)


def planners(rows):
    """Only policies that both planners were evaluated with are compared."""
    scores = defaultdict(dict)
    for row in rows:
        if (row["explorer"], row["shots"]) == (DEFAULT, "0"):
            scores[row["domain"], row["task"], row["seed"]][row["planner"]] = float(row["mean"])
    gains = np.array([each["mpc"] - each["actor"] for each in scores.values() if len(each) == 2])
    return (
        f"Over the {len(gains)} policies that have both, MPC changes the return by {gains.mean():+.0f} on average, "
        f"with a standard error of {stats.sem(gains):.0f}, and by {gains.min():+.0f} to {gains.max():+.0f}."
    )


def forecast_figure(rows):
    rows = [row for row in rows if (row["explorer"], row["planner"], row["shots"]) == COLUMNS["Actor"]]
    names = ("mean", "forecast", "forecast_low", "forecast_high", "warned")
    real, expected, low, high, warned = np.array([[float(row[name] or "nan") for name in names] for row in rows]).T
    figure, axes = plt.subplots(figsize=(4.6, 4.4), layout="constrained")
    axes.axline((0, 0), slope=1, color="0.8", zorder=0)
    for values, marker in (("imagined", "o"), ("real", "s")):
        own = np.array([row["values"] == values for row in rows])
        spans = np.abs([low[own], high[own]] - expected[own])
        axes.errorbar(expected[own], real[own], xerr=spans, fmt=marker, ms=4, elinewidth=0.5, label=f"{values} values")
    axes.set(xlabel="Forecast return", ylabel="Real return", aspect="equal")
    axes.legend(frameon=False)
    figure.savefig(DOCS / "forecast.png", dpi=110)
    too_high = expected - real > 300
    return (
        f"Over the default explorer's {len(rows)} actors, the forecast is off by "
        f"**{np.abs(expected - real).mean():.0f}** on average, "
        f"with a rank correlation of **{stats.spearmanr(expected, real).statistic:.2f}**.\n"
        f"Its interval holds {((low <= real) & (real <= high)).sum()} of the {np.isfinite(low).sum()} returns whose "
        f"rows record it. Forecasts that are over 300 too high: {too_high.sum()}, of which "
        f"{warned[too_high].sum():.0f} came with a warning. Warnings in all: "
        f"{warned.sum():.0f}.\n\n![Forecast against real return](forecast.png)"
    )


def main():
    released = [row | {"explorer": f"{row['explorer']} 0.1.0"} for row in read_rows(RELEASED)]
    rows = [row for row in read_rows() + released if int(row["steps"]) == BUDGET]
    others = sorted({(row["domain"], row["task"]) for row in rows} - set(BENCHMARK))
    suite = [row for row in rows if (row["domain"], row["task"]) in BENCHMARK]
    sections = {
        "suite": table(rows, BENCHMARK, {"Mean of the fifteen": FIFTEEN, "Mean of the twenty": TWENTY}, published()),
        "own": table(rows, others, {"Mean": others}, {}),
        "planners": planners(suite),
        "forecast": forecast_figure(suite),
    }
    fill(DOCS / "results.md", sections)


if __name__ == "__main__":
    main()
