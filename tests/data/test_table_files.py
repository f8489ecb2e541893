"""Tables as people bring them: nothing is dropped, merged or retyped without a word."""

import gzip
import io
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

from tffdp.data import load
from tffdp.data.tables import encode
from tffdp.errors import UsageError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

WHOLE = {"val_fraction": 0, "test_fraction": 0}
ONE = WHOLE | {"clients": 1}
FRAME = pd.DataFrame(
    {
        "dose": np.resize([1.125, 2.375, 0.001, 7.0], 12),
        "ward": np.resize(["Süd", "Nord", "Nord"], 12),
        "label": np.resize(["ill", "well"], 12),
    }
)


def save(frame, path, **options):
    path.parent.mkdir(exist_ok=True)
    writer = {".parquet": frame.to_parquet, ".xlsx": frame.to_excel}.get(path.suffix, frame.to_csv)
    writer(path, **{"index": False} | options)
    return path


def warnings_of(source, **options):
    with pytest.warns(UserWarning, match=".") as caught:
        data = load(source, **options)
    return data, "\n".join(str(each.message) for each in caught)


@pytest.mark.parametrize(
    "name", ["a.parquet", "a.xlsx", "a.csv.gz", "a.csv.bz2", "a.csv.xz", "a.csv.zip", "a.data"]
)
@pytest.mark.parametrize("index", [False, True])
def test_every_format_gives_the_same_data(tmp_path, name, index):
    data = load(save(FRAME, tmp_path / name, index=index), **ONE)
    assert data.fingerprint == load(FRAME, **ONE).fingerprint


@pytest.mark.parametrize("name", ["a.parquet", "a.xlsx", "a.csv.gz", "a.csv.bz2", "a.csv.zip"])
def test_a_file_that_is_cut_short_or_of_another_kind_is_named(tmp_path, name):
    path = save(FRAME, tmp_path / name)
    for content in (path.read_bytes()[:-30], b"<html>Sign in</html>"):
        path.write_bytes(content)
        with pytest.raises(UsageError, match=name):
            load(path, **ONE)


def test_what_a_compressed_file_unpacks_to_is_limited(tmp_path):
    from tffdp.data.spreadsheet import Limits, read_sheet

    (path := tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"1,2\n" * 1000))
    with pytest.raises(UsageError, match="when unpacked, and the limit is 100"):
        read_sheet(path, limits=Limits(100, 10**6, 10, 10**6))
    with zipfile.ZipFile(path := tmp_path / "a.csv.zip", "w") as archive:
        archive.writestr("a.csv", "1")
        archive.writestr("b.csv", "1")
    with pytest.raises(UsageError, match="holds 2 files"):
        load(path)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_read_when_it_is_named(tmp_path, encoding):
    path = save(FRAME, tmp_path / "a.csv", encoding=encoding)
    with pytest.raises(UsageError, match="encoding="):
        load(path, **ONE)
    assert load(path, encoding=encoding, **ONE).fingerprint == load(FRAME, **ONE).fingerprint


@pytest.mark.parametrize(
    "options", [{"encoding": "cp1252"}, {"encoding": "rot13"}, {"column_names": ["a", "b", "c"]}]
)
def test_an_option_that_would_do_nothing_is_refused(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        load(FRAME, **options, **ONE)


def test_a_folder_of_all_formats_and_a_dict_of_frames(tmp_path):
    for name in ("a.csv", "b.parquet", "c.xlsx", "d.csv.gz"):
        save(FRAME, tmp_path / name)
    data = load(tmp_path, **WHOLE)
    assert (data.train.ids, data.train.sizes.tolist()) == (tuple("abcd"), [12] * 4)
    for frames in (dict.fromkeys("abcd", FRAME), [FRAME] * 4):
        assert load(frames, **WHOLE).fingerprint == data.fingerprint
    (tmp_path / "e.xls").touch()
    (tmp_path / "f").mkdir()
    assert "not tables: 'e.xls', 'f'" in warnings_of(tmp_path, **WHOLE)[1]
    save(FRAME, tmp_path / "a.xlsx")
    with pytest.raises(UsageError, match="2 clients named 'a'"):
        load(tmp_path)


def test_training_and_test_sets_are_not_taken_for_clients(tmp_path, xy):
    save(FRAME, tmp_path / "loans_train.csv")
    save(FRAME, tmp_path / "loans_test.csv")
    for source in (tmp_path, {"train": FRAME, "val": FRAME}, {"a": xy, "Test": xy}):
        with pytest.raises(UsageError, match="test=test"):
            load(source)


def test_a_workbook_names_the_sheets_that_it_reads_and_passes_over(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "a.xlsx") as writer:
        pd.DataFrame({"notes": ["Collected in March"]}).to_excel(writer, sheet_name="About")
        FRAME.to_excel(writer, sheet_name="Oslo", index=False, startrow=2, startcol=1)
        FRAME[:5].to_excel(writer, sheet_name="Bern", index=False)
    data, said = warnings_of(path, **WHOLE)
    assert (data.train.ids, data.train.sizes.tolist()) == (("Oslo", "Bern"), [12, 5])
    assert "no column 'label': 'About'" in said
    assert "are read: 'Oslo', 'Bern'" in said


def test_a_text_cell_does_not_change_how_a_workbooks_numbers_are_read(tmp_path):
    book = openpyxl.Workbook()
    for row in (["dose", "label"], [1.234, 0], [2.345, 1], ["0,5", 0]):
        book.active.append(row)
    book.save(path := tmp_path / "a.xlsx")
    with pytest.raises(UsageError, match="sheet 'Sheet', row 4, column 'dose': '0,5' is not"):
        load(path, **ONE)


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx", "a.data"])
@pytest.mark.parametrize("label", ["label", "well", "ill"])
def test_a_missing_header_is_noticed(tmp_path, name, label):
    options = {"sep": " "} if name == "a.data" else {}
    path = save(FRAME, tmp_path / name, header=False, **options)
    with pytest.raises(UsageError, match=r"seems to have no header.*3 columns with column_names"):
        load(path, label_column=label, **ONE)
    data = load(path, column_names=list(FRAME), **ONE)
    assert data.fingerprint == load(FRAME, **ONE).fingerprint


def test_numbers_may_be_names(tmp_path):
    for names, label in ((["400.5", "410", "label"], "label"), (["0", "1", "2"], "2")):
        path = save(FRAME.assign(ward=2).set_axis(names, axis="columns"), tmp_path / "a.csv")
        assert len(load(path, label_column=label, **ONE).train.rows) == 12
    with pytest.raises(UsageError, match="has a header"):
        load(path, column_names=names, label_column=label)
    with pytest.raises(UsageError, match="3 cells, but column_names has 2"):
        load(path, column_names=["dose", "label"])


@pytest.mark.parametrize("gap", ["?", "NA", "N/A"])
def test_a_gap_is_no_client(gap):
    frame = FRAME.assign(site=[gap] + ["east"] * 11)
    with pytest.raises(UsageError, match=r"row 0, column 'site'.* marks a gap"):
        load(frame, client_column="site")
    data, _ = warnings_of(frame, client_column="site", bad_rows="fill", **WHOLE)
    assert (data.train.ids, data.train.sizes.tolist()) == (("east",), [11])
    assert load(frame, client_column="site", missing=[], **WHOLE).train.ids == (gap, "east")


def test_missing_replaces_the_gap_markers():
    frame = FRAME.assign(ward=["", "NA", "EU"] * 4, dose=[-9.0, 1, 2] * 4)
    said = warnings_of(frame, bad_rows="fill", **ONE)[1]
    assert "'NA' marks a gap (if it is a value, give missing=[]" in said
    assert "give missing=['-9']" in said
    for schema in (None, {"dose": (0, 3)}):
        data, _ = warnings_of(frame, missing=["-9"], bad_rows="fill", schema=schema, **ONE)
        assert data.columns[1].categories == ("EU", "NA")
        assert data.train.features[:3, 0].tolist() == [1.5, 1, 2]


def test_clients_and_classes_that_vanish_are_named():
    frames = {"a": FRAME, "b": FRAME.assign(dose="?", label="gone")}
    said = warnings_of(frames, bad_rows="drop", **WHOLE)[1]
    assert "Clients left out, since all their rows are bad: 'b'" in said
    assert "Classes left out, since all their rows are bad: 'gone'" in said


def test_test_labels_must_occur_in_training():
    with (
        pytest.warns(UserWarning, match="If they mean the same"),
        pytest.raises(UsageError, match=r"No test label occurs in training.*'N', 'Y'"),
    ):
        load(FRAME, test=FRAME.replace({"ill": "Y", "well": "N"}), clients=1)
    said = warnings_of(FRAME, test=FRAME.replace("ill", "sick"), clients=1)[1]
    assert "never occur in training: 'sick'" in said


@pytest.mark.parametrize("column", ["label", "ward"])
def test_tables_that_code_a_column_differently(column):
    with pytest.raises(UsageError, match=f"{column!r} holds numbers in .*'b', but words"):
        load({"a": FRAME, "b": FRAME.assign(**{column: [0, 1] * 6})})
    said = warnings_of({"a": FRAME, "b": FRAME.assign(**{column: ["X", "Y"] * 6})}, **WHOLE)[1]
    assert "has 'X', 'Y'. They all count as different" in said


@pytest.mark.parametrize(
    ("name", "values", "content"),
    [
        ("day", pd.date_range("2020-01-01", periods=12), "dates or times"),
        ("day", ["1/3/2020", "2/3/2020"], "dates or times"),
        ("day", ["3 Mar 2020", "4 Mar 2020"], "dates or times"),
        ("visit_date", [20200301, 20200407], "dates"),
        ("patient_id", [1007, 52, 330], "ids"),
        ("patientID", ["P1", "P2"], "ids"),
        ("index", [0, 3, 4, 9], "ids"),
        ("n", range(101, 149), "row numbers"),
        ("zip", ["01067", "80331"], "codes"),
    ],
)
def test_ids_and_dates_do_not_become_inputs_unnoticed(name, values, content):
    frame = pd.concat([FRAME] * 4).assign(**{name: np.resize(values, 48)})
    with pytest.warns(UserWarning, match=f"{name!r} seems to hold {content}.*drop_columns"):
        load(frame, **ONE)
    load(frame, drop_columns=name, **ONE)


@pytest.mark.parametrize("name", ["lipid", "uric_acid", "patient_age", "body_mass_index"])
def test_measurements_are_not_taken_for_ids(name):
    load(FRAME.assign(**{name: [31, 25, 28] * 4}), **ONE)


@pytest.mark.parametrize(
    ("index", "outcome", "width"),
    [
        (np.linspace(36.1, 39, 12), "kept as an input", 4),
        ([120, 95, 133, 101, 99, 140, 87, 111, 125, 108, 90, 131], "kept as an input", 4),
        (np.arange(12) * 3, "left out", 3),
        ([f"car {n}" for n in range(12)], "left out", 3),
    ],
)
def test_an_unnamed_first_column(tmp_path, index, outcome, width):
    path = save(FRAME.set_axis(index), tmp_path / "a.csv", index=True)
    data, said = warnings_of(path, **ONE)
    assert (outcome in said, data.shape) == (True, (width,))
    assert load(path, drop_columns="Unnamed: 0", **ONE).shape == (3,)


@pytest.mark.parametrize("schema", [None, {"start": (1_700_000_000, 1_700_000_060)}])
def test_unix_times_stay_distinct(schema):
    frame = FRAME.assign(start=1_700_000_001 + 5 * np.arange(12))
    data = load(frame, schema=schema, **ONE)
    assert data.train.features[:, -1].tolist() == list(range(1, 60, 5))
    assert "start (less 1700000000)" in repr(data)
    np.testing.assert_array_equal(encode(frame, data.columns), data.train.features)
    with pytest.warns(UserWarning, match="cannot tell apart the values in these columns of x: 1"):
        load((frame[["dose", "start"]], frame.label))


def test_words_among_numbers_point_to_the_schema():
    frame = FRAME.assign(stage=["1", "2", "3", "3a"] * 3)
    with pytest.raises(UsageError, match=r"'3a' is not a number \(if .* list them in schema"):
        load(frame, **ONE)
    assert load(frame, schema={"stage": [1, 2, 3, "3a"]}, **ONE).columns[-1].width == 4


def test_the_summary_shows_what_became_of_each_column():
    text = FRAME.assign(site="a", note="x").to_csv()
    frame = pd.read_csv(io.StringIO(text)).set_index("site")
    summary = repr(load(frame, client_column="site", drop_columns="note", **WHOLE))
    for line in (
        "numeric columns: dose",
        "categorical columns: ward (2)",
        "label column: label",
        "client column: site",
        "columns left out: note, Unnamed: 0",
    ):
        assert f"\n  {line}\n" in summary


def test_a_row_of_totals_is_pointed_out():
    frame = pd.DataFrame({"site": ["a", "b", "Total"], "dose": [1, 3, 4], "label": [0.5, 1, 1.5]})
    assert "last row of The DataFrame holds 'Total'" in warnings_of(frame, **ONE)[1]
