"""Turns a per-round log into numbers, whichever notebook or spreadsheet wrote it."""

import math
import re
from typing import NamedTuple

import pandas as pd

from tffdp.analysis.headings import COUNTERS, MEASURES, STANDARD, is_keras_history, name_columns
from tffdp.data.spreadsheet import Sheet, decimal_mark, to_numbers
from tffdp.errors import UsageError

NOT_MEASURED = {"", "-", "–", "—", "nan", "-nan", "none", "null", "na", "n/a", "#n/a", "<na>"}
_SHARES = {name for name in MEASURES if name.endswith(("acc", "f1", "auc"))}  # maybe in percent
_NAMES_A_RUN = re.compile(
    r"(run|method|experiment|algorithm|strategy|model|schedule|name|config|seed)(_name|_id)?"
)
_NAMES_A_CLIENT = re.compile(r"(client|user|site|silo|hospital|node|worker|party)_?(id|name)?|cid")
_PARTS_OF_A_ROUND = {*COUNTERS, "local_epoch", "local_step", "batch", "split", "phase", "stage"}


class Parsed(NamedTuple):
    # By what tells a run from the file's others, such as ("fedavg", "seed0"). Each is indexed by
    # round, and has the standard columns and then any other numeric ones. NaN is unmeasured.
    runs: dict[tuple[str, ...], pd.DataFrame]
    notes: list[str]  # of what was assumed or left out


def parse_metrics(sheet: Sheet) -> Parsed:
    try:
        names, doubts = name_columns(sheet.header)
    except UsageError as error:
        raise UsageError(f"{sheet.name} {error}") from None
    is_history = is_keras_history(sheet.header)
    if not is_history and ("round" not in names or MEASURES.isdisjoint(names)):
        raise UsageError(
            f"{sheet.name} is not a log of rounds: it needs a column round or epoch, and a measure "
            f"such as val_acc, loss or epsilon. Its header is: {', '.join(sheet.header)[:200]}."
            + "".join(f" {sentence}" for sentence in doubts)
        )
    notes = [f"{sheet.name}: {sentence}" for sentence in doubts]
    rows = _whole_rows(sheet, notes)
    known = [place for place, name in enumerate(names) if name == "round" or name in MEASURES]
    mark = decimal_mark(sheet, known)
    if is_history:
        notes.append(f"{sheet.name} has no column round or epoch, so each row is taken for one.")
        rounds = pd.Series(range(1, len(rows) + 1), rows.index)
    else:
        counter = rows[names.index("round")]
        rounds = _numbers(sheet, counter, "round", mark, notes).reindex(rows.index)
        _check_rounds(sheet, rounds)

    runs = {}
    parts = _lines_of_runs(sheet, rows, names, rounds)
    for name, lines in parts.items():
        metrics = _numeric_columns(sheet, rows.loc[lines], names, mark, notes)
        run = runs[name] = _by_round(sheet, metrics, rounds[lines])
        if len(lines) == 1 and len(parts) < len(rows):
            notes.append(
                f"{sheet.name}, line {lines[0]} is all that there is of the run {', '.join(name)}. "
                "If it is a total, or its name is misspelt, mend the file."
            )
        falls = run.epsilon.dropna().diff() < 0
        if falls.any():
            notes.append(
                f"{', '.join([sheet.name, *name])}: epsilon falls at round {falls.idxmax()}, so it "
                "is not the total spent, and the run has no mean accuracy over ε."
            )
    return Parsed(runs, notes)


def _whole_rows(sheet: Sheet, notes: list[str]) -> pd.DataFrame:
    """Returns the rows, without repeats of the header or what a crash cut short."""
    width = len(sheet.header)
    if line := sheet.first_overlong_row():
        raise UsageError(
            f"{sheet.name}, line {line} has {sheet.lengths[line]} cells, but the header has "
            f"{width}. Look for a decimal comma, or for two lines that ran together."
        )
    rows = sheet.cells[sheet.cells.ne(sheet.header).any(axis="columns")]
    if len(rows) and _last_row_is_cut(sheet, rows):
        notes.append(
            f"{sheet.name}: line {rows.index[-1]} is incomplete, so it is left out. If it is "
            f"whole, give it all {width} cells and a line end."
        )
        return rows.iloc[:-1]
    return rows


def _last_row_is_cut(sheet: Sheet, rows: pd.DataFrame) -> bool:
    *are_short, is_short = sheet.lengths[rows.index] < len(sheet.header)
    if is_short:
        # Some writers leave off the empty cells at the end of every row.
        return not sheet.ends_with_newline or not any(are_short)
    if sheet.ends_with_newline:
        return False
    # Files saved by hand often lack the last line end, so that alone proves nothing.
    # A last cell that is shorter than any above it, as 0.9 is under 0.95, gives the cut away.
    *above, cell = rows.iloc[:, -1]
    if cell in above:
        return False
    numbers = [text for text in above if text.casefold() not in NOT_MEASURED]
    return len(cell) < min(map(len, numbers), default=0)


def _numeric_columns(
    sheet: Sheet, rows: pd.DataFrame, names: list[str], mark: str, notes: list[str]
) -> pd.DataFrame:
    columns = {}
    for place, name in enumerate(names):
        if name in ("", "round", "run", "group") or name.startswith("unnamed"):
            continue
        try:
            columns[name] = _numbers(sheet, rows[place], name, mark, notes)
        except UsageError as error:
            if name in MEASURES:
                raise
            # Other columns may hold notes or dates. One that is mostly numbers has a bad cell.
            if pd.notna(to_numbers(rows[place], mark)).mean() > 0.5:
                notes.append(f"{error} That column is left out.")
    metrics = pd.DataFrame(columns, index=rows.index, dtype=float)
    return metrics.reindex(columns=[*dict.fromkeys([*STANDARD, *columns])])


def _numbers(sheet: Sheet, cells: pd.Series, name: str, mark: str, notes: list[str]) -> pd.Series:
    heading = sheet.header[cells.name]
    is_share = name in _SHARES

    def refuse(is_wrong: pd.Series, wanted: str) -> None:
        if is_wrong.any():
            line = is_wrong.idxmax()
            raise UsageError(
                f"{sheet.name}, line {line}: {heading} is {cells[line]!r}, not {wanted}."
            )

    cells = cells[~cells.str.casefold().isin(NOT_MEASURED)]
    texts = cells.str.removesuffix("%").str.strip() if is_share else cells.str.replace("∞", "inf")
    numbers = pd.Series(to_numbers(texts, mark), cells.index)
    refuse(numbers.isna(), "a number or an empty cell")
    if name in ("epsilon", "sigma"):
        refuse(numbers < 0, "a number of at least 0")
    if not is_share:
        return numbers
    refuse(~numbers.between(0, 100), "a fraction or a percentage")

    # One scale serves the whole column, so that an early 0.9 among percentages is 0.9%.
    is_marked = cells.str.endswith("%")
    largest_unmarked = numbers[~is_marked].max()
    if "%" not in heading and largest_unmarked > 1:
        notes.append(
            f"{sheet.name}: {heading} reaches {largest_unmarked:g}, so it is read as a percentage."
        )
    if "%" in heading or largest_unmarked > 1:
        return numbers / 100
    return numbers.mask(is_marked, numbers / 100)


def _check_rounds(sheet: Sheet, rounds: pd.Series) -> None:
    for line, number in rounds.items():
        if not (0 <= number < 1e15 and number % 1 == 0):
            raise UsageError(
                f"{sheet.name}, line {line}: the round is "
                f"{'missing' if math.isnan(number) else number}, and must be a whole number."
            )


def _lines_of_runs(
    sheet: Sheet, rows: pd.DataFrame, names: list[str], rounds: pd.Series
) -> dict[tuple[str, ...], pd.Index]:
    """Where rounds repeat, tells runs apart by columns such as a method, a setting or a seed."""
    if rounds.is_unique:
        return {(): rows.index}
    keys: dict[int, pd.Series] = {}
    count = 1
    for place in _columns_of_settings(sheet, rows, names, rounds):
        tried = keys | {place: rows[place]}
        if (finer := rows.groupby(list(tried.values())).ngroups) > count:
            keys, count = tried, finer
    if not keys:
        return {(): rows.index}

    def part_of_name(place: int, cell: str) -> str:
        if names[place] == "seed" and cell.isdecimal():
            return f"seed{cell}"
        is_word = re.search(r"[^\W\deE]", cell) and cell.casefold() not in ("true", "false", "inf")
        return cell if is_word else f"{sheet.header[place]}={cell}"

    return {
        tuple(map(part_of_name, keys, cells)): run.index
        for cells, run in rows.groupby(list(keys.values()), sort=False)
    }


def _columns_of_settings(
    sheet: Sheet, rows: pd.DataFrame, names: list[str], rounds: pd.Series
) -> list[int]:
    """The columns that may be constant within each run: names first, and the seed last."""
    found = []
    for place, name in enumerate(names):
        is_score = name in MEASURES and name not in ("epsilon", "sigma")
        if is_score or name in ("", "round") or name.startswith("unnamed"):
            continue
        varies_in_a_round = rows[place].groupby(rounds).nunique().max() > 1
        if not varies_in_a_round:
            continue
        if _NAMES_A_CLIENT.fullmatch(name) or name in _PARTS_OF_A_ROUND:
            raise UsageError(
                f"{sheet.name} has a row for each {sheet.header[place]} in a round, and a log "
                "needs one row a round. Keep the rows that you want, or average them."
            )
        # A time or an adaptive clip takes new values as a run goes on, and a setting does not.
        if _NAMES_A_RUN.fullmatch(name) or rounds.groupby(rows[place]).min().nunique() == 1:
            found.append(place)

    def order(place: int) -> tuple[bool, bool]:
        return names[place] == "seed", not _NAMES_A_RUN.fullmatch(names[place])

    return sorted(found, key=order)


def _by_round(sheet: Sheet, metrics: pd.DataFrame, rounds: pd.Series) -> pd.DataFrame:
    """Indexes one run's rows, which come indexed by line, by their round."""
    # Rows that a spreadsheet sorted are put back in order. A round seen twice is a second run.
    if (repeated := rounds.duplicated()).any():
        raise _starts_again(sheet, rounds, repeated.idxmax())
    metrics = metrics.set_index(rounds.astype(int).rename("round")).sort_index()
    if len(metrics) and metrics.index[0] == 0 and not _starts_untrained(metrics):
        metrics.index += 1
    return metrics


def _starts_again(sheet: Sheet, rounds: pd.Series, line: int) -> UsageError:
    above = sheet.cells.loc[: line - 1].iloc[-1]
    where = f"lines {above.name} and {line}" if list(above) == sheet.header else f"line {line}"
    first = rounds.index[rounds == rounds[line]][0]
    return UsageError(
        f"{sheet.name}: the log starts again at {where}; round {rounds[line]:.0f} is already on "
        f"line {first}. Delete the rows of the attempt that you do not want, or give each "
        "attempt its own file."
    )


def _starts_untrained(metrics: pd.DataFrame) -> bool:
    """Whether round 0 is an evaluation before training, and not the first round."""
    if pd.notna(epsilon := metrics.epsilon.iloc[0]) and epsilon < math.inf:
        return epsilon == 0
    signs_of_training = metrics[["train_acc", "train_loss", "sigma"]].notna().any(axis="columns")
    return signs_of_training.any() and not signs_of_training.iloc[0]
