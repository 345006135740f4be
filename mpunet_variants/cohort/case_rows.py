"""Match the rows of a user's table to cases."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from mpunet_variants.cohort.name_fields import side_in as side_in
from mpunet_variants.errors import raise_all
from mpunet_variants.formats.reading import split_name
from mpunet_variants.support.columns import identifier_key, normal_text, read_users_table
from mpunet_variants.support.console import listed, notice
from mpunet_variants.support.grouping import by_key


def rows_by_case(
    path: Path, names: list[str], columns: Sequence[str], optional: Sequence[str] = (), others: Sequence[str] = ()
) -> list[dict[str, str]]:
    """Each case's row of a user's table, which may spell cases in another way, or as files.

    Rows have the `columns`, filled in, and those of the `optional` columns that the table has, which may be empty.
    Rows of the cases named in `others` are for someone else to read.
    """
    table = read_users_table(path, ["case", *columns], optional)
    found = rows_named(names, table)
    problems = [
        f"{path} gives {name} more than one {column}: {listed(sorted({row[column] for row in rows}))}. Keep one."
        for name, rows in found.items()
        for column in (*columns, *optional)
        if len(rows) > 1 and len({identifier_key(row.get(column, "")) for row in rows}) > 1
    ]
    for column in columns:
        if missing := [name for name, rows in found.items() if not (rows and rows[0][column])]:
            problems.append(f"{path} gives no {column} for {listed(missing, 50)}. Add them, spelt as the files are.")
    used = {row["case"] for rows in (*found.values(), *rows_named(list(others), table).values()) for row in rows}
    if spare := [row["case"] or "one without a case" for row in table if row["case"] not in used]:
        notice(f"{path}: these rows match no case, and are not used: {listed(spare)}.")
    raise_all(problems)
    return [found[name][0] if found[name] else {} for name in names]


def rows_named(names: list[str], table: list[dict[str, str]]) -> dict[str, list[dict[str, str]]]:
    """Match rows to cases, by the strictest spelling that finds any. A row serves one case at most."""
    found: dict[str, list[dict[str, str]]] = {name: [] for name in names}
    free = [(normal_text(split_name(re.split(r"[/\\]", row["case"])[-1])[0]), row) for row in table]
    spellings: list[Callable[[str], object]] = [str, str.casefold, identifier_key]
    for spelling in spellings:
        seekers = by_key((name for name, rows in found.items() if not rows), spelling)
        unmatched = []
        for written, row in free:
            matches = seekers.get(spelling(written)) or seekers.get(spelling(written.removesuffix("_0000")), [])
            if len(matches) == 1:
                found[matches[0]].append(row)
            else:
                unmatched.append((written, row))
        free = unmatched
    return found
