"""How results show themselves in a notebook."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any


def number(value: Any) -> str:
    """As many digits as a reader can use."""
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "-" if value is None else f"{value:,}" if type(value) is int else str(value)


def facts_table(facts: Mapping[str, Any]) -> str:
    return _table(f"<th>{escape(name.replace('_', ' '))}</th>{_cells('td', [value])}" for name, value in facts.items())


def rows_table(rows: Sequence[Mapping[str, Any]]) -> str:
    return _table([_cells("th", rows[0]), *(_cells("td", row.values()) for row in rows)])


def _cells(tag: str, values: Iterable[Any]) -> str:
    return "".join(f"<{tag}>{escape(number(value))}</{tag}>" for value in values)


def _table(rows: Iterable[str]) -> str:
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"
