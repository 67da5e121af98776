"""The types of settings, with their ranges. Counts read as people write them: 500k, 1e5, 500_000."""

import re
from decimal import Decimal, DecimalException
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from tasks.errors import UserError

_SUFFIXES = {"k": 10**3, "m": 10**6}


def parse_count(value: Any) -> int:
    text = str(value).strip().lower()
    if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", text):
        raise ValueError(
            f"its separator may mark thousands or decimals, so write {re.sub('[.,]', '', text)} if that is meant"
        )
    factor = _SUFFIXES.get(text[-1:], 1)
    try:
        number = Decimal(text[:-1] if factor > 1 else text) * factor
        if abs(number) < 2**63 and number == int(number):
            return int(number)
    except DecimalException:
        pass
    raise ValueError("expected a whole number, such as 500000, 500k or 5e5")


def parse_size(value: Any) -> str:
    sides = value if isinstance(value, list | tuple) else re.split(r"[x×,]", str(value).lower())
    if len(sides) not in (1, 2) or not all(str(side).strip().isdecimal() and 8 <= int(side) <= 1024 for side in sides):
        raise ValueError("expected a side from 8 to 1024, such as 64, or height by width, such as 48x64")
    return f"{int(sides[0])}x{int(sides[-1])}"


ImageSize = Annotated[str, BeforeValidator(parse_size)]
Text = Annotated[str, BeforeValidator(str)]
Count = Annotated[int, BeforeValidator(parse_count), Field(ge=0)]
Size = Annotated[int, BeforeValidator(parse_count), Field(ge=1)]
Length = Annotated[int, BeforeValidator(parse_count), Field(ge=2)]
Number = Annotated[float, Field(allow_inf_nan=False)]
Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Discount = Annotated[float, Field(gt=0, lt=1)]


def checked_count(name: str, value: Any, least: int = 0) -> int:
    """Read a count that is an argument of a function rather than a setting."""
    try:
        if (count := parse_count(value)) >= least:
            return count
    except ValueError:
        pass
    raise UserError(f"{name} cannot be {value!r}: expected a whole number of at least {least}.")
