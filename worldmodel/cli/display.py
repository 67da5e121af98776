"""Results as tables, for people. Cells are plain text: a name is never read as markup."""

import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from rich.console import Console
from rich.table import Table

from worldmodel.report.tables import audit_rows, evaluation_cells, number, table_rows


def plain_console() -> Console:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    return console


def show_exploration(console: Console, result: dict[str, Any]) -> None:
    if "config" in result:  # --print-config
        print(yaml.safe_dump(result["config"], sort_keys=False), end="")
    else:
        show_run(console, result)


def show_demo(console: Console, result: dict[str, Any]) -> None:
    show_rewards(console, result)
    console.print(f"The report: {result['report']}", soft_wrap=True)


def show_machine(console: Console, result: dict[str, Any]) -> None:
    for name, facts in result.items():
        said = [f"{key} {_text(value)}" for key, value in facts.items() if key != "problem"]
        verdict = [] if "problem" not in facts else [facts["problem"] or "works"]
        console.print(f"{name:<10}{', '.join(said + verdict)}", soft_wrap=True)


def show_location(console: Console, result: dict[str, Any]) -> None:
    console.print("\n".join(result[name] for name in ("url", "path", "model_uri") if name in result), soft_wrap=True)


def show_removal(console: Console, result: dict[str, Any]) -> None:
    console.print(f"Removed {result['removed']}", soft_wrap=True)


def show_comparison(console: Console, result: dict[str, Any]) -> None:
    for name, each in result["environments"].items():
        console.print(name, _table(table_rows(each["explorers"])), "", _table(audit_rows(each["explorers"])), "")
    over = f"{len(result['seeds'])} seeds" if result["seeds"] else "the runs that differ only in their seed"
    console.print(f"Interquartile means of {over}, with 95% intervals. First success is in episodes.")
    console.print(f"Figures and JSON are in {result['path']}", soft_wrap=True)


def show_rewards(console: Console, result: dict[str, Any]) -> None:
    rewards, returns, forecasts = result["rewards"], [], []
    for name, each in rewards.items():
        outlook = each["forecast"]
        row = {"reward": name, "result": _label(each), "steps explored": each["steps"]} | evaluation_cells(each)
        row |= {"random policy": each["random"]["mean"]} if "random" in each else {}
        returns.append(row | {"ms an action": each.get("ms_per_action")})
        forecasts.append(
            {
                "forecast": name,
                "expected return": outlook["expected_return"],
                "low": outlook.get("expected_low"),
                "high": outlook.get("expected_high"),
                "rewarded data": f"{outlook['rewarded_share']:.2%}",
                "reward error": outlook["reward_error"],
                "disagreement": outlook["disagreement"],
            }
        )
    console.print(_table(returns), "", _table(forecasts), "")
    for name, each in rewards.items():
        if each["forecast"]["warning"]:
            console.print(f"{name}: {each['forecast']['warning']}")
        if each.get("env"):
            console.print(f"{name}: this return is from {each['env']}, which is not the explored environment.")
        if each["steps"] < each.get("run_steps", 0):
            console.print(
                f"{name}: this policy is from {each['steps']:,} of the run's {each['run_steps']:,} steps. "
                "Adapt again to use them all."
            )
        if "video" in each:
            console.print(f"{name}: {each['video']}", soft_wrap=True)
    last = list(rewards.values())[-1]
    _show_mlflow(console, last["mlflow"], Path(last["path"]).parent.parent)


def show_runs(console: Console, result: dict[str, Any]) -> None:
    runs, columns = result["runs"], ("path", "env", "explorer", "seed", "steps")
    rows = []
    for run in (each for each in runs if "error" not in each):
        rewards = sorted({each["reward"] for each in run["adaptations"]})
        rows.append({name: run[name] for name in columns} | {"rewards": rewards})
    console.print(_table(rows) if rows else "No runs.")
    for run in runs:
        if "error" in run:
            console.print(run["error"])


def show_run(console: Console, run: dict[str, Any]) -> None:
    for name, value in run.items():
        if name not in ("adaptations", "mlflow", "problems"):
            console.print(f"{name:<14}{_text(value)}", soft_wrap=True)
    explored, elsewhere = [], []
    for each in run["adaptations"]:
        row = {"adaptation": each["folder"], "result": _label(each), "steps explored": each["steps"]}
        explored += [row | evaluation_cells(evaluation) for evaluation in each["evaluations"] or [{}]]
        elsewhere += [row | {"environment": other["env"]} | evaluation_cells(other) for other in each["other_envs"]]
    if explored:
        console.print("", _table(explored))
    if elsewhere:
        console.print("\nIn other environments:", _table(elsewhere))
    for problem in run["problems"]:
        console.print(problem, soft_wrap=True)
    _show_mlflow(console, run["mlflow"], Path(run["path"]))


def _show_mlflow(console: Console, mlflow: dict[str, Any], run: Path) -> None:
    if mlflow["run_id"]:
        command = f"worldmodel ui {shlex.quote(str(run.parent))}"
        console.print(f"In MLflow as {run.name!r}, at {mlflow['tracking_uri']}\nTo open it: {command}", soft_wrap=True)


def _label(policy: dict[str, Any]) -> str:
    return (
        str(policy["label"])
        + " preview" * bool(policy["preview"])
        + (f", avoiding {policy['avoid']['name']}" if policy["avoid"] else "")
        + " (zero-shot policy kept)" * (policy["tuned"] is False)
    )


def _table(rows: list[dict[str, Any]]) -> Table:
    table = Table(box=None, pad_edge=False)
    columns = dict.fromkeys(name for row in rows for name in row)
    for name in columns:
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*(_text(row.get(name)) for name in columns))
    return table


def _text(value: Any) -> str:
    if isinstance(value, Iterable) and not isinstance(value, str):
        return ", ".join(map(str, value))
    return number(value)
