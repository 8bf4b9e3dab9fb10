"""Find a column for a role by its name, or a series of columns by their letters or numbers."""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from string import ascii_lowercase

from probestack.config.data import ReadOptions
from probestack.data.cells import name_key
from probestack.data.names import NameGroups
from probestack.data.table import InputTable, Roles, columns_of
from probestack.errors import DataError, listed

_NUMBERED = re.compile(r"(.*?)(\d\d?|[a-z])")


def flag(role: str) -> str:
    """Return the command-line flag that names the column for a role."""
    return f"--{role.replace('_', '-')}-column"


def configured_column(options: ReadOptions, role: str) -> str | None:
    """Return the column that the options give a role: None if it is unset, and "" for none."""
    return getattr(options, f"{role}_column")


@dataclass
class Guesser:
    """The roles that a table's columns have so far, and ways to find the others."""

    table: InputTable
    options: ReadOptions
    roles: Roles

    def is_open(self, role: str) -> bool:
        """Return whether a role has no column yet, and may be guessed."""
        return role not in self.roles and configured_column(self.options, role) is None

    def free(self, parent: str = "") -> dict[str, str]:
        """Map each column without a role, or such a field of `parent`, to its `name_key`."""
        taken = {column for path in self.roles.values() for column in columns_of(path)}
        if not parent:
            return {name: name_key(name) for name in self.table.columns if name not in taken}
        cell = self.table.first_filled(parent)
        paths = {f"{parent}.{name}": name for name in cell} if isinstance(cell, dict) else {}
        return {path: name_key(name) for path, name in paths.items() if path not in taken}

    def near_question(self) -> list[str]:
        """Return the places to search: the top level, and the objects around the question."""
        question = self.roles.get("question")
        if not isinstance(question, str) or question in self.table.columns:
            return [""]
        steps = question.split(".")
        parents = (".".join(steps[:depth]) for depth in range(1, len(steps)))
        return ["", *(parent for parent in parents if self.table.column_at(parent) is not None)]

    def find(
        self,
        role: str,
        groups: NameGroups,
        parents: Iterable[str] = ("",),
        fits: Callable[[str], bool] | None = None,
    ) -> str | None:
        """Return the free column with the best name that `fits`, refusing an ambiguous guess."""
        for free in map(self.free, parents):
            for group in groups:
                matches = list(filter(fits, (path for path in free if free[path] in group)))
                if len(matches) > 1:
                    raise DataError(
                        f"{self.table.name}: any of the columns {listed(matches)} could hold the "
                        f"{role}; choose one with {flag(role)}."
                    )
                if matches:
                    return matches[0]
        return None

    def guess(
        self,
        role: str,
        groups: NameGroups,
        parents: Iterable[str] = ("",),
        fits: Callable[[str], bool] | None = None,
    ) -> None:
        """Give an open role to the column that `find` returns."""
        if self.is_open(role) and (path := self.find(role, groups, parents, fits)):
            self.roles[role] = path

    def series(self, stems: Collection[str], start: str = "0 1 a") -> tuple[str, ...]:
        """Return free columns such as A, B, C or option_1, option_2, in their own order.

        The series has no gap, and its first member ends in one of the words of `start`.
        """
        for free in map(self.free, self.near_question()):
            found: dict[tuple[str, bool], list[tuple[int, str, str]]] = {}
            for path, key in free.items():
                if (match := _NUMBERED.fullmatch(key.replace(".", ""))) and match[1] in stems:
                    stem, mark = match.groups()
                    place = int(mark) if mark.isdigit() else ascii_lowercase.index(mark)
                    found.setdefault((stem, mark.isdigit()), []).append((place, mark, path))
            for members in map(sorted, found.values()):
                first, mark, _ = members[0]
                run = [
                    path for step, (place, _, path) in enumerate(members) if place == first + step
                ]
                if (mark.lstrip("0") or "0") in start.split() and len(run) > (mark != "2"):
                    return tuple(run)
        return ()
