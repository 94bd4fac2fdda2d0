"""Reads one value that was written as text, in a table's cell or a JSON string."""

from __future__ import annotations

import math
import re
from decimal import Decimal

from onnxjit.base.dtypes import DType, Kind

NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d{1,3})?", re.ASCII)
_SPECIAL = re.compile(r"[+-]?(nan|inf|infinity)", re.IGNORECASE)
_TRUTH = {"true": True, "false": False, "1": True, "0": False}
# What R, spreadsheets, databases and Python write for a missing value.
_ABSENT = re.compile(r"#?n/?a|<na>|null|none|\\n|#[a-z/0]+[!?]", re.IGNORECASE)


def clean(cell: str) -> str:
    return cell.strip().replace("\N{MINUS SIGN}", "-")


def could_be_name(cell: str) -> bool:
    """Whether a cell has a letter, and is no number, truth value or mark of a missing one."""
    text = clean(cell)
    is_value = any(each.fullmatch(text) for each in (NUMBER, _SPECIAL, _ABSENT))
    return any(map(str.isalpha, text)) and not is_value and text.lower() not in _TRUTH


def parse(cell: str, dtype: DType, decimal: str = ".") -> int | float:
    """Raises a ValueError that says what is wrong with the cell."""
    text = clean(cell)
    if text.lower() in _TRUTH:
        return _TRUTH[text.lower()]
    if dtype.kind is Kind.BOOL:
        raise ValueError(f"{cell!r} is not TRUE, FALSE, 1 or 0")
    if _SPECIAL.fullmatch(text) and not dtype.is_integer:
        return float(text)
    if not NUMBER.fullmatch(text):
        raise ValueError(
            f"{cell!r} is not a number; write plain numbers, without units, dates or thousands "
            "separators"
        )
    if (other := "," if decimal == "." else ".") in text:
        raise ValueError(
            f'{cell!r} has "{other}", and the decimal mark is "{decimal}"; remove thousands '
            "separators, or for a CSV pass --decimal"
        )
    text = text.replace(",", ".")
    if dtype.is_integer:
        return _parse_integer(text, dtype)
    if math.isinf(float(text)):
        raise ValueError(f"{cell!r} is too large for {dtype}")
    return float(text)


def _parse_integer(text: str, dtype: DType) -> int:
    value = Decimal(text)
    if "e" in text.lower() and int(value.as_tuple().exponent) > 0:
        raise ValueError(f"{text!r} has lost digits to scientific notation; format it as a number")
    if value != int(value) or not dtype.lowest <= value <= dtype.highest:
        raise ValueError(f"{text!r} is not a value of {dtype}")
    return int(value)
