"""A comparison's figures as rows of text."""

from typing import Any

from worldmodel.report.notebook import number


def table_rows(explorers: dict[str, Any]) -> list[dict[str, str]]:
    """Interquartile means over seeds, with their 95% intervals."""
    rows = []
    for name, each in explorers.items():
        summary, first = each["summary"], each["summary"]["first_success"]
        row = {
            "explorer": name,
            "coverage": with_interval(summary["coverage"]),
            "succeeded": "{solved} of {seeds}".format(**first),
        }
        row |= {"first success": with_interval(first) if first["solved"] else "never"}
        row |= {"final return": with_interval(summary["final_return"]) if "final_return" in summary else "-"}
        row |= {"time at TV": with_interval(summary["tv_share"])} if "tv_share" in summary else {}
        label = "" if each["label"] == "zero-shot" else f", {each['label']}"
        rows.append(
            row | {f"adapted: {reward}": with_interval(values) + label for reward, values in summary["rewards"].items()}
        )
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
