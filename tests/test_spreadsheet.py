import dataclasses

import numpy as np
import pytest

from tffdp.data.spreadsheet import TABLE, column_key, decimal_mark, read_sheet, to_numbers
from tffdp.errors import UsageError


@pytest.fixture
def sheet_of(tmp_path):
    def read(content, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_sheet(path, **options)

    return read


@pytest.mark.parametrize("hint", [(), ["round"]])
@pytest.mark.parametrize(
    "content",
    [
        "round,größe,loss\n1,0.5,\n2,1.25,3\n",
        "round, größe, loss\n1, 0.5, \n2, 1.25, 3",
        "round\tgröße\tloss\r1\t0.5\t\r2\t1.25\t3\r",
        "round|größe|loss||\n1|0.5|||\n\n2|1.25|3||\n",
        "\ufeffLauf 1, März;;\r\n;;\r\nround;größe;loss\r\n1;0,5;\r\n2;1,25;3\r\n;;\r\n",
        'sep=,\nround,größe,loss\n1,"0,5",\n2,"1,25",3\n',
    ],
)
def test_forms_of_one_table_read_alike(sheet_of, content, hint):
    sheet = sheet_of(content, header_hint=hint)
    mark = decimal_mark(sheet, range(3))
    numbers = [to_numbers(row, mark) for row in sheet.cells.values]
    assert sheet.header == ["round", "größe", "loss"]
    np.testing.assert_array_equal(numbers, [[1, 0.5, np.nan], [2, 1.25, 3]])


def test_rows_keep_their_lines_and_lengths(sheet_of):
    sheet = sheet_of('a,b,c\n\n1,"two\nlines",3\n4,5')
    assert sheet.cells.values.tolist() == [["1", "two\nlines", "3"], ["4", "5", ""]]
    assert sheet.lengths.to_dict() == {3: 3, 5: 2}
    assert not sheet.ends_with_newline


def test_the_hint_finds_a_header_under_a_wide_title(sheet_of):
    sheet = sheet_of("Exported,today\nRound,Loss\n1,2\n", header_hint=["round"])
    assert sheet.header == ["Round", "Loss"]


def test_a_cell_that_matches_the_hint_is_not_the_header(sheet_of):
    assert sheet_of(",size,spam\n0,5,spam\n", header_hint=["spam"]).header == ["", "size", "spam"]


def test_column_key():
    assert {column_key(name) for name in ["Val Acc", "val-acc", " VAL_ACC "]} == {"val_acc"}
    assert column_key("e\u0301") == column_key("É")


@pytest.mark.parametrize(
    ("cell", "mark", "value"),
    [
        ("1,234.5", ".", 1234.5),
        ("-1.234,5", ",", -1234.5),
        ("1\xa0234,5", ",", 1234.5),
        ("1,5E-3", ",", 0.0015),
        ("−2", ".", -2),
        (".7", ".", 0.7),
        ("Inf", ",", np.inf),
        ("0.00000000000000000012345678901234567", ".", 1.2345678901234567e-19),
    ],
)
def test_numbers(cell, mark, value):
    assert to_numbers([cell], mark) == value


@pytest.mark.parametrize(
    ("cell", "mark"), [("1,5", "."), ("0.5", ","), ("1_0", "."), ("1 234,567", "."), (".", ".")]
)
def test_what_is_not_a_number(cell, mark):
    assert np.isnan(to_numbers([cell], mark)).all()


def test_many_empty_rows_among_wide_ones(sheet_of):
    sheet = sheet_of(("1," * 39 + "1" + "\n" * 41) * 50)
    assert sheet.cells.shape == (49, 40)
    assert sheet.cells.index[-1] == 1 + 49 * 41


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a;b\n1;1,234\n", "'1,234' on line 2 may have"),
        ("a;b\n1;1.234\n", "'1.234' on line 2 may have"),
        ("a;b\n0,5;1.234\n0.5;2\n", "mixes decimal commas"),
    ],
)
def test_ambiguous_numbers_are_not_guessed(sheet_of, content, message):
    with pytest.raises(UsageError, match=message):
        decimal_mark(sheet_of(content), range(2))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (";;\n", "is empty"),
        ("größe,b\n".encode("cp1252"), "CSV UTF-8"),
        ('a,b\n1,"2\n3,4\n5,6\n', "line 2: a quotation mark"),
    ],
)
def test_unreadable_files(sheet_of, content, message):
    with pytest.raises(UsageError, match=message):
        sheet_of(content)


@pytest.mark.parametrize(
    ("limit", "count"), [("size", 10), ("lines", 3), ("columns", 3), ("cells", 6)]
)
def test_size_limits(sheet_of, limit, count):
    content = "a,b,c\n1\n2\n"
    assert len(sheet_of(content, limits=dataclasses.replace(TABLE, **{limit: count})).cells) == 2
    with pytest.raises(UsageError, match=f"has {count} .* the limit is {count - 1}"):
        sheet_of(content, limits=dataclasses.replace(TABLE, **{limit: count - 1}))
