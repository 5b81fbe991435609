"""What a user says about the layout of a file. Nothing here is slow to import."""

from dataclasses import dataclass

PARQUET = (".parquet", ".pq")
SHEETS = (".xlsx", ".xlsm")


@dataclass(frozen=True)
class Dialect:
    """Each field is the option of the same name. ``None`` leaves it to the default rule.

    Attributes:
        separator: A space stands for any run of spaces and tabs.
        header: Whether a row names the columns.
        header_rows: How many rows the header takes. The first names the columns, and the others are skipped.
        skip_footer: Rows at the end, not counting empty ones.
    """

    separator: str | None = None
    header: bool | None = None
    header_rows: int | None = None
    encoding: str | None = None
    sheet: str | None = None
    comment: str | None = None
    skip_rows: int | None = None
    skip_footer: int | None = None
