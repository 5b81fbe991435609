"""The decimal mark and the order in dates: settled by a column's cells or by the user, and never guessed."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple


class Convention(NamedTuple):
    """What a kind of column may write in two ways."""

    field: str
    """The field of ``Style`` that holds the choice."""
    both: str
    option: str


CONVENTIONS = {
    "number": Convention("decimal", "decimal points and decimal commas", "--decimal . or ,"),
    "date": Convention("dates", "day-first and month-first dates", "--dates dmy or mdy"),
}


@dataclass(frozen=True)
class Style:
    """How a file writes its values, as far as that is known.

    Attributes:
        decimal: ``"."`` or ``","``.
        dates: ``"dmy"`` or ``"mdy"``.
        missing: The user's own marks for a blank. Among words they replace the usual ones.
        separator: The file's; empty for a sheet, whose own numbers always have a point.
    """

    decimal: str | None = None
    dates: str | None = None
    missing: list[str] | None = None
    separator: str | None = None

    def convention(self, kind: str) -> str | None:
        """Return the choice that holds for that kind of column."""
        return getattr(self, CONVENTIONS[kind].field) if kind in CONVENTIONS else None

    def agreed_by(self, columns: Iterable["Evidence"]) -> "Style":
        """Fill in what is not known yet and the columns agree on."""
        evidence, style = list(columns), self
        for kind, convention in CONVENTIONS.items():
            proven = {each.only() for each in evidence if each.kind == kind} - {None}
            if self.convention(kind) is None and len(proven) == 1:
                style = replace(style, **{convention.field: proven.pop()})  # type: ignore[arg-type]
        return style


@dataclass(frozen=True)
class Evidence:
    """What a column's cells show about its convention.

    Attributes:
        proven: Each choice under which alone some cell parses.
        doubtful: A cell that reads both ways, quoted, if there is one.
        usual: The choice for such cells where nothing speaks against it.
    """

    name: str
    kind: str
    proven: frozenset[str] = frozenset()
    doubtful: str = ""
    usual: str | None = None

    def together_with(self, later: "Evidence") -> "Evidence":
        """Take in more rows of the same column."""
        takes_over = later.doubtful and (not self.doubtful or later.usual is None)
        return replace(later if takes_over else self, proven=self.proven | later.proven)

    def only(self) -> str | None:
        """Return the choice that the cells prove."""
        if len(self.proven) > 1:
            raise ValueError(f"column {self.name!r} mixes {CONVENTIONS[self.kind].both}; use one of them")
        return next(iter(self.proven), None)

    def choice(self, style: Style) -> str | None:
        """Return the column's own choice, or else its file's, or else the usual one."""
        found = self.only() or style.convention(self.kind) or self.usual
        if found is None and self.doubtful:
            raise self.doubt()
        return found

    def doubt(self, why: str = "") -> ValueError:
        return ValueError(
            f"column {self.name!r} has {self.kind}s that read both ways, such as {self.doubtful}{why}; "
            f"give {CONVENTIONS[self.kind].option}"
        )
