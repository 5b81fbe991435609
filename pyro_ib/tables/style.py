"""How a column spells its values: settled when it is fitted, and only checked after that."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Self

CHOICES = {
    "decimal": ("decimal points and decimal commas", "numbers", "--decimal . or ,"),
    "day_first": ("day-first and month-first dates", "dates", "--dates dmy or mdy"),
}


@dataclass(frozen=True)
class Style:
    """What is known of a file or of one column.

    Args:
        missing: The user's own marks for a blank. Among words they replace the usual ones.
        separator: The file's; empty for a sheet, whose own numbers always have a point.
        unit: What follows each number.
        dash_is_zero: As in accounts, where negative amounts are in brackets.
        dotted_times: Whether 08.10.35 is a time of day.
    """

    decimal: str | None = None
    day_first: bool | None = None
    missing: list[str] | None = None
    separator: str | None = None
    unit: str = ""
    dash_is_zero: bool = False
    dotted_times: bool = False


@dataclass
class Signs:
    """What a column's cells show about each of the ``CHOICES``.

    Attributes:
        proven: The answers that some cell allows alone.
        doubtful: A cell that reads both ways.
        usual: The answer for such cells when nothing speaks against it.
    """

    name: str
    proven: dict[str, set[Any]] = field(default_factory=lambda: {choice: set() for choice in CHOICES})
    doubtful: dict[str, str] = field(default_factory=dict)
    usual: dict[str, Any] = field(default_factory=dict)

    def add(self, other: Self) -> None:
        """Take in the signs of more rows."""
        for choice in CHOICES:
            self.proven[choice] |= other.proven[choice]
            if choice in other.doubtful and (choice not in self.doubtful or choice not in other.usual):
                self.doubtful[choice] = other.doubtful[choice]
                self.usual = {k: v for k, v in self.usual.items() if k != choice}
                self.usual |= {k: v for k, v in other.usual.items() if k == choice}

    def own(self, choice: str) -> Any:
        if len(self.proven[choice]) > 1:
            raise ValueError(f"column {self.name!r} mixes {CHOICES[choice][0]}; use one of them")
        return next(iter(self.proven[choice]), None)

    def settle(self, style: Style) -> Style:
        """Return a file's style as it holds for this column, whose own cells come first."""
        answers: dict[str, Any] = {}
        for choice in CHOICES:
            known = (self.own(choice), getattr(style, choice), self.usual.get(choice))
            answers[choice] = next((each for each in known if each is not None), None)
            if answers[choice] is None and choice in self.doubtful:
                raise self.doubt(choice)
        return replace(style, **answers)

    def doubt(self, choice: str, why: str = "") -> ValueError:
        _, what, option = CHOICES[choice]
        return ValueError(
            f"column {self.name!r} has {what} that read both ways, such as {self.doubtful[choice]}{why}; "
            f"give {option}"
        )


def style_of(columns: Iterable[Signs], given: Style) -> Style:
    """Return what the user gave, or else what a file's columns agree on."""
    signs, answers = list(columns), {}
    for choice in CHOICES:
        proven = {each.own(choice) for each in signs} - {None}
        if getattr(given, choice) is None and len(proven) == 1:
            answers[choice] = proven.pop()
    return replace(given, **answers)


def as_fitted(signs: list[Signs], fitted: list[Style], given: Style, same_origin: bool) -> list[Style]:
    """Return the style of each column of a new file.

    A cell that reads both ways is read as at the fit, unless the user says otherwise. If other cells gainsay
    the fit, it is refused. Only a file of another origin, as its separator shows, may settle it for itself.
    """
    agreed, styles = style_of(signs, given), []
    gainsaid = {
        choice: any(
            {each.own(choice), getattr(then, choice)} == both
            for each, then in zip(signs, fitted, strict=True)
        )
        for choice, both in (("decimal", {".", ","}), ("day_first", {True, False}))
    }
    for each, then in zip(signs, fitted, strict=True):
        answers = {}
        for choice in CHOICES:
            before, now = getattr(then, choice), getattr(agreed, choice)
            if getattr(given, choice) is not None or before is None:
                answers[choice] = now
            elif choice not in each.doubtful or each.own(choice) == before:
                answers[choice] = before
            elif gainsaid[choice] and same_origin:
                raise each.doubt(choice, ", and others that are not written as in the fitted table")
            elif gainsaid[choice] or (choice == "decimal" and not same_origin and now is not None):
                answers[choice] = now
            elif choice == "decimal" and not same_origin and before not in each.doubtful[choice]:
                raise each.doubt(choice, ", in a file that is not written like the fitted one")
            else:
                answers[choice] = before
        missing = given.missing if given.missing is not None else then.missing
        styles.append(each.settle(replace(then, missing=missing, **answers)))
    return styles
