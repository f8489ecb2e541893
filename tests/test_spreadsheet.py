"""The separator, the header and the decimal mark are found as people really save a table."""

import gzip

import numpy as np
import pytest

from tffdp import UsageError, load

ONE = {"clients": 1, "val_fraction": 0, "test_fraction": 0}


@pytest.fixture
def read(tmp_path):
    def read(content, name="table.csv", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load(path, **ONE | options)

    return read


@pytest.mark.parametrize(
    "content",
    [
        "dose,größe,label\n1,0.5,a\n2,1.25,b\n",
        "dose, größe, label\n1, 0.5, a\n2, 1.25, b",
        "dose\tgröße\tlabel\r1\t0.5\ta\r2\t1.25\tb\r",
        "dose  größe label\n 1  0.5 a \n 2 1.25 b \n",
        "dose|größe|label||\n1|0.5|a||\n\n2|1.25|b||\n",
        "\ufeffLauf 1, März;;\r\n;;\r\ndose;größe;Label\r\n1;0,5;a\r\n2;1,25;b\r\n;;\r\n",
        'sep=,\ndose,größe,label\n1,"0,5",a\n2,"1,25",b\n',
        "Exported,by,us\ndose,gro\u0308ße,label\n1,.5,a\n2,125e-2,b\n",
        ",dose,größe,label\nfirst,1,0.5,a\nsecond,2,1.25,b\n",
    ],
)
def test_forms_of_one_table_read_alike(read, content):
    data = read(content)
    assert [column.name for column in data.columns] == ["dose", "größe"]
    assert (data.train.features.tolist(), data.classes) == ([[1, 0.5], [2, 1.25]], ("a", "b"))


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1,234.5", "1,100"], [1234.5, 1100]),
        (["-1.234,5", "1.100"], [-1234.5, 1100]),
        (["0,5", "1,100"], [0.5, 1.1]),
        (["0.5", "1.100"], [0.5, 1.1]),
        (["1,234,567", "1,100"], [1234567, 1100]),
        (["1\xa0234,5", "1'234"], [1234.5, 1234]),
        (["1,5E-3", "−2"], [0.0015, -2]),
    ],
)
def test_other_cells_settle_the_decimal_mark(read, cells, values):
    data = read(f"dose;label\n{cells[0]};a\n{cells[1]};b\n")
    np.testing.assert_array_equal(data.train.features.ravel(), np.float32(values))


def test_quoted_thousands_between_commas(read):
    data = read('dose,label\n"1,100",a\n1.125,b\n')
    assert data.train.features.ravel().tolist() == [1100, 1.125]


def test_ids_are_not_read_as_numbers(read):
    data = read("site;dose;label\n1.100;0,5;a\n1100;2;b\n", client_column="site", clients=None)
    assert data.train.ids == ("1.100", "1100")


def test_a_class_named_as_its_column_is_not_the_header(read):
    assert read("size,spam\n5,spam\n6,ham\n", label_column="spam").classes == ("ham", "spam")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        (";;\n", "is empty"),
        ("dose,label\n", "no rows"),
        ("1.5,a\n2.5,b\n", "column_names"),
        ("größe,label\n".encode("cp1252"), "encoding"),
        (b"dose,label\n1,a\n\0\0\0\0\n2,b\n", "NUL"),
        ('dose,label\n1,"a\n3,b\n5,a\n', "quotation marks.*line 2"),
        ("dose;label\n1,234;a\n2;b\n", "line 2: '1,234'.* decimal mark"),
        ("dose;label\n2;a\n1.234;b\n", "line 3: '1.234'.* decimal mark"),
        ('dose,label\n"1,100",a\n2,b\n', "line 2: '1,100'.* decimal mark"),
        ("dose;label\n0,5;a\n0.5;b\n1.234;b\n", "line 4: '1.234'"),
        ("dose,label\n1,a\n1_0,b\n2,b\n", "row 3.*'1_0'"),
        ('note,dose,label\n"two\nlines",1,a\n\nx,,b\n', "row 5, column 'dose'"),
        ("dose,label\n1,a\n2,5,b\n", "line 3 has a cell in a column with no name"),
        ("note,label,\nfever,a,\ncough, dry,b\nfever,b,\n", "line 3 has a cell"),
    ],
)
def test_what_cannot_be_read_rightly_is_refused(read, content, cause):
    with pytest.raises(UsageError, match=cause):
        read(content)


def test_a_file_with_no_header(read):
    names = {"column_names": ["dose", "label"]}
    assert read("1.5 a\n2 b\n", **names).train.features.ravel().tolist() == [1.5, 2]
    with pytest.raises(UsageError, match=r"column_names has 3 names, but .* 2 columns"):
        read("1.5,a\n2,b\n", column_names=["site", "dose", "label"])
    with pytest.raises(UsageError, match=r"row 1, column 'dose'.*'dose'"):
        read("dose,label\n1.5,a\n2,b\n", **names)


@pytest.mark.parametrize(
    ("start", "piece", "count", "what"),
    [
        (b"", b"\n", 10_000_001, "lines"),
        (b"", b"a,", 100_000, "columns"),
        (b"a," * 60_000 + b"label\n", b"1\n", 1000, "cells"),
    ],
    ids=["lines", "columns", "cells"],
)
def test_limits(read, start, piece, count, what):
    with pytest.raises(UsageError, match=f"{what}, and the limit"):
        read(gzip.compress(start + piece * count, 1), "table.csv.gz")
