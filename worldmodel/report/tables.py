"""Results as rows of cells, which the terminal and notebooks both show."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from statistics import median
from typing import Any


def number(value: Any) -> str:
    """Format a value with as many digits as a reader can use."""
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "-" if value is None else f"{value:,}" if type(value) is int else str(value)


def evaluation_cells(evaluation: Mapping[str, Any]) -> dict[str, Any]:
    """What is known of an evaluation. Earlier releases did not store lengths or terminations."""
    lengths, terminated, interval = (evaluation.get(name) for name in ("lengths", "terminated", "ci95"))
    return {
        "planner": evaluation.get("planner"),
        "return": evaluation.get("mean"),
        "95% interval": interval and " to ".join(map(number, interval)),
        "mean length": sum(lengths) / len(lengths) if lengths else None,
        "terminated": None if terminated is None else f"{terminated:.0%}",
    } | outcome_cells(evaluation)


def outcome_cells(evaluation: Mapping[str, Any]) -> dict[str, str]:
    """The rates and the measures that were asked for."""
    cells = {
        title: "{:.0%} ({:.0%} to {:.0%})".format(rate, *evaluation[f"{name}_ci95"])
        for name, title in (("success", "success"), ("violation", "violations"))
        if (rate := evaluation.get(f"{name}_rate")) is not None
    }
    return cells | {f"median {name}": number(median(each)) for name, each in evaluation.get("measures", {}).items()}


def facts_table(facts: Mapping[str, Any]) -> str:
    return _table(f"<th>{escape(name.replace('_', ' '))}</th>{_cells('td', [value])}" for name, value in facts.items())


def rows_table(rows: Sequence[Mapping[str, Any]]) -> str:
    return _table([_cells("th", rows[0]), *(_cells("td", row.values()) for row in rows)])


def _cells(tag: str, values: Iterable[Any]) -> str:
    return "".join(f"<{tag}>{escape(number(value))}</{tag}>" for value in values)


def _table(rows: Iterable[str]) -> str:
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"


def table_rows(explorers: dict[str, Any]) -> list[dict[str, str]]:
    """Interquartile means over seeds, with their 95% intervals."""
    rows = []
    for name, each in explorers.items():
        summary, first = each["summary"], each["summary"]["first_success"]
        row = {"explorer": name, "coverage": with_interval(summary["coverage"])}
        row["succeeded"] = "{solved} of {seeds}".format(**first)
        row["first success"] = with_interval(first) if first["solved"] else "never"
        row["final return"] = with_interval(summary["final_return"]) if "final_return" in summary else "-"
        if "tv_share" in summary:
            row["time at TV"] = with_interval(summary["tv_share"])
        label = "" if each["label"] == "zero-shot" else f", {each['label']}"
        for reward, values in summary["rewards"].items():
            row[f"adapted: {reward}"] = with_interval(values) + label
        rows.append(row)
    return rows


def audit_rows(explorers: dict[str, Any]) -> list[dict[str, str]]:
    answers = {True: "yes", False: "no", None: "-"}
    return [
        {
            "audit": name,
            "random succeeds too": answers[each["audit"]["random_succeeds"]],
            "late bonus over early": number(each["audit"]["bonus_late_over_early"]),
            "only stays alive": answers[each["audit"]["only_stays_alive"]],
        }
        for name, each in explorers.items()
    ]


def with_interval(figure: dict[str, Any]) -> str:
    low, high = (number(float(end)) for end in figure["ci95"])
    return f"{'≥ ' * figure.get('lower_bound', False)}{number(figure['iqm'])}" + f" ({low} to {high})" * (low != high)
