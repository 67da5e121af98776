"""Rewrite the tables and the figures of docs/studies.md from the studies that have been run.

    python benchmarks/study_tables.py [FOLDER]

FOLDER is where studies.sh put them. Each seed's figures are kept in benchmarks/results/studies/.
"""

import json
import shutil
import sys
from pathlib import Path

from provenance import provenance
from tables import DOCS, fill, markdown

from worldmodel.comparison.results import RECORD
from worldmodel.report.tables import table_rows, with_interval

RESULTS = Path(__file__).parent / "results" / "studies"
SUCCESS = ["succeeded", "first success"]
SHOWN = {  # each study's columns, and its figure
    "chain": (SUCCESS, "first-success"),
    "deep": (["coverage", *SUCCESS], "chain-50-coverage"),
    "priors": (["coverage", *SUCCESS], None),
    "mountain_car_0": ([*SUCCESS, "final return"], "MountainCar-v0-success"),
    "mountain_car_8": ([*SUCCESS, "final return"], None),
    "tv": (["time at TV", "coverage"], "tv-maze-noise-coverage"),
    "tv_imagination": (["time at TV", "coverage"], None),
    "returning": (["succeeded", "steps to it"], "trap-chain-30-coverage"),
    "control": (["coverage", "adapted: stand", "adapted: walk"], "walker-walk-coverage"),
}


def rows_of(explorers):
    steps = [with_interval(each["summary"]["steps_to_success"]) for each in explorers.values()]
    return [row | {"steps to it": text} for row, text in zip(table_rows(explorers), steps, strict=True)]


def table(environments, columns):
    """A line for each explorer, with the columns once for each environment."""
    tables = {name: rows_of(explorers) for name, explorers in environments.items()}
    header = [f"{name}: {column}" if len(tables) > 1 else column for name in tables for column in columns]
    lines = [
        [f"`{rows[0]['explorer']}`", *(row[column] for row in rows for column in columns)]
        for rows in zip(*tables.values(), strict=True)
    ]
    return markdown(["explorer", *header], lines)


def main():
    folder, sections = Path(sys.argv[1] if sys.argv[1:] else "runs/studies"), {}
    RESULTS.mkdir(exist_ok=True)
    for study, (columns, figure) in SHOWN.items():
        record = folder / study / RECORD
        found = json.loads(record.read_text()).get("environments") if record.exists() else None
        if not found:
            continue
        environments = {name: each["explorers"] for name, each in found.items()}
        (RESULTS / f"{study}.json").write_text(
            json.dumps({"commit": provenance()["commit"], "environments": environments}) + "\n"
        )
        sections[study] = table(environments, columns)
        if figure:
            shutil.copyfile(folder / study / f"{figure}.png", DOCS / f"study_{study}.png")
            sections[study] += f"\n\n![{figure}](study_{study}.png)"
    fill(DOCS / "studies.md", sections)


if __name__ == "__main__":
    main()
