"""Rewrite the tables and the figures of docs/results.md from benchmarks/results/zero_shot.csv.

python benchmarks/tables.py
"""

import csv
import re
import statistics
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt
from scipy import stats
from zero_shot import RESULTS, TASKS, read_rows

from worldmodel.report.figures import Line, panels

BUDGET = 500_000
DOCS = Path(__file__).parent.parent / "docs"
EXTRA = {"flip", "run_backward", "flip_backward", "jump"}
BENCHMARK = [(domain, task) for domain, tasks in TASKS.items() for task in tasks]
FIFTEEN = [pair for pair in BENCHMARK if pair[1] not in EXTRA and pair != ("quadruped", "stand")]
COLUMNS = {
    "Actor": ("disagreement", "actor", "0"),
    "MPC": ("disagreement", "mpc", "0"),
    "Random explorer, actor": ("random", "actor", "0"),
    "Random explorer, MPC": ("random", "mpc", "0"),
    "20 shots, actor (few-shot)": ("disagreement", "actor", "20"),
}


def published():
    rows = csv.DictReader(RESULTS.with_name("plan2explore_pixels.csv").read_text().splitlines())
    return {(row["domain"], row["task"]): row for row in rows}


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
    budgets = ["500k", "1M"] if paper else []
    lines = [
        [" ".join(task), *(cell(scores[*key, *task]) for key in columns.values())]
        + [f"{float(paper[task][budget]):.0f}" if task in paper else "" for budget in budgets]
        for task in tasks
        if any(scores[*key, *task] for key in columns.values())
    ]
    for name, group in means.items():
        ours = [[scores[*key, *task] for task in group] for key in columns.values()]
        ours = [[statistics.mean(each.values()) for each in column] if all(column) else [] for column in ours]
        theirs = [
            [float(paper[task][budget]) for task in group] if set(group) <= paper.keys() else [] for budget in budgets
        ]
        lines.append([f"**{name}**", *(f"**{statistics.mean(each):.0f}**" if each else "" for each in ours + theirs)])
    return markdown(["Task", *columns, *(f"Paper, pixels, {budget}" for budget in budgets)], lines)


def forecast_figure(rows):
    rows = [row for row in rows if row["planner"] == "actor" and row["shots"] == "0"]
    figure, axes = plt.subplots(figsize=(4.6, 4.4), layout="constrained")
    axes.axline((0, 0), slope=1, color="0.8", zorder=0)
    for explorer, marker in (("disagreement", "o"), ("random", "x")):
        points = [(float(row["forecast"]), float(row["mean"])) for row in rows if row["explorer"] == explorer]
        axes.scatter([x for x, _ in points], [y for _, y in points], marker=marker, s=22, label=f"{explorer} explorer")
    axes.set(xlabel="Forecast return", ylabel="Real return", aspect="equal")
    axes.legend(frameon=False)
    figure.savefig(DOCS / "forecast.png", dpi=110)
    rank = stats.spearmanr([float(row["forecast"]) for row in rows], [float(row["mean"]) for row in rows]).statistic
    image = "![Forecast against real return](forecast.png)"
    return f"Over {len(rows)} zero-shot actors, the rank correlation is **{rank:.2f}**.\n\n{image}"


def curves_figure(rows, paper):
    """For the tasks and seeds that were adapted at several budgets."""
    curves = defaultdict(lambda: defaultdict(list))
    for row in rows:
        if (row["explorer"], row["planner"], row["shots"]) == COLUMNS["Actor"]:
            curves[row["domain"], row["task"]][row["seed"]].append(
                [float(row[name]) for name in ("steps", "mean", "low", "high")]
            )
    charts = {}
    for task, seeds in curves.items():
        lines = [
            Line(f"seed {seed}, states", *zip(*sorted(points), strict=True))
            for seed, points in seeds.items()
            if len(points) > 1
        ]
        if lines and task in paper:
            lines.append(Line("paper, pixels", [5e5, 1e6], [float(paper[task][budget]) for budget in ("500k", "1M")]))
        charts |= {" ".join(task): lines} if lines else {}
    if not charts:
        return "Not measured."
    (DOCS / "curves.png").write_bytes(panels(charts, "Exploration steps"))
    return "![Zero-shot return against exploration steps](curves.png)"


def main():
    rows = read_rows()
    final = [row for row in rows if int(row["steps"]) == BUDGET]
    others = sorted({(row["domain"], row["task"]) for row in final} - set(BENCHMARK))
    sections = {
        "suite": table(final, BENCHMARK, {"Mean of the fifteen": FIFTEEN}, published()),
        "own": table(final, others, {"Mean": others}, {}) if others else "Not measured.",
        "curves": curves_figure(rows, published()),
        "forecast": forecast_figure(rows),
    }
    fill(DOCS / "results.md", sections)


if __name__ == "__main__":
    main()
