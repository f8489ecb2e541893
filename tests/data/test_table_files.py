"""Tables in every format, in folders and in workbooks, and files that are damaged or too large."""

import gzip
import io
import os
import pickle
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tffdp import UsageError, load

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
FORMATS = ["a.parquet", "a.xlsx", "a.csv.gz", "a.csv.bz2", "a.csv.xz", "a.csv.zip"]


def save(frame, path, **options):
    writer = {".parquet": frame.to_parquet, ".xlsx": frame.to_excel}.get(path.suffix, frame.to_csv)
    writer(path, **{"index": False} | options)
    return path


@pytest.mark.parametrize("name", [*FORMATS, "a.data", "A.CSV"])
@pytest.mark.parametrize("index", [False, True])
def test_every_format_gives_the_same_data(tmp_path, name, index):
    data = load(save(FRAME, tmp_path / name, index=index), **ONE)
    assert data.fingerprint == load(FRAME, **ONE).fingerprint


@pytest.mark.parametrize("name", [*FORMATS, "a.npz"])
def test_a_file_that_is_cut_short_or_of_another_kind_is_named(tmp_path, name):
    path = tmp_path / name
    np.savez(path, x=np.eye(4), y=[0, 1] * 2) if name == "a.npz" else save(FRAME, path)
    for content in (path.read_bytes()[:-30], b"", b"<html>Sign in</html>", pickle.dumps([1])):
        path.write_bytes(content)
        with pytest.raises(UsageError, match=name):
            load(path, **ONE)
    os.truncate(path, 30 * 10**9)  # a hole, which takes no room on the disk
    with pytest.raises(UsageError, match="30,000,000,000 bytes, and the limit"):
        load(path, **ONE)


def test_an_npz_is_never_unpickled_and_cannot_claim_all_memory(tmp_path):
    np.savez(path := tmp_path / "a.npz", x=np.array([{}, {}], object), y=[0, 1])
    with pytest.raises(UsageError, match="allow_pickle=False"):
        load(path)
    header = {"descr": "<f4", "fortran_order": False, "shape": (10**7, 10**7)}
    np.lib.format.write_array_header_1_0(content := io.BytesIO(), header)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("x.npy", content.getvalue())
    with pytest.raises(UsageError, match=r"a\.npz.*damaged"):
        load(path)
    np.savez(path, inputs=np.eye(2), y=[0, 1])
    with pytest.raises(UsageError, match="needs x and y"):
        load(path)


def test_a_zip_holds_one_table_beside_what_macos_adds(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.csv.zip", "w") as archive:
        archive.writestr("a.csv", FRAME.to_csv())
        archive.writestr("__MACOSX/._a.csv", "\0")
    assert len(load(path, **ONE).train.rows) == 12
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("b.csv", "1")
    with pytest.raises(UsageError, match="has 2 files"):
        load(path)


def test_what_a_folder_unpacks_to_is_limited(tmp_path):
    content = gzip.compress(b"1,2\n" * 250_000, 1) * 200  # 200 MB
    for number in range(20):
        (tmp_path / f"site{number}.csv.gz").write_bytes(content)
    with pytest.raises(UsageError, match="when unpacked, and the limit is 500,000,000"):
        load(tmp_path)


def test_what_parquet_unpacks_to_is_limited(tmp_path):
    repeated = pa.DictionaryArray.from_arrays(np.zeros(200_000, np.int32), ["x" * 4000])
    pq.write_table(pa.table({"label": repeated}), path := tmp_path / "a.pq", store_schema=False)
    assert path.stat().st_size < 100_000
    with pytest.raises(UsageError, match="when unpacked, and the limit is 500,000,000"):
        load(path)


def test_parquet_in_partitions_is_one_table(tmp_path):
    FRAME.assign(site=np.repeat([7, 8], 6)).to_parquet(tmp_path / "all", partition_cols=["site"])
    data = load(tmp_path / "all", client_column="site", **WHOLE)
    assert data.train.ids == ("7", "8")
    assert data.fingerprint == load([FRAME[:6], FRAME[6:]], **WHOLE).fingerprint


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_read_when_it_is_named(tmp_path, encoding):
    path = save(FRAME, tmp_path / "a.csv", encoding=encoding)
    with pytest.raises(UsageError, match="encoding"):
        load(path, **ONE)
    with pytest.raises(UsageError, match="unknown encoding: cp9999"):
        load(path, encoding="cp9999", **ONE)
    assert load(path, encoding=encoding, **ONE).fingerprint == load(FRAME, **ONE).fingerprint


def test_a_folder_of_all_formats_and_a_dict_of_frames(tmp_path):
    for name in ("007.csv", "b.parquet", "c.xlsx", "d.csv.gz", ".hidden.csv"):
        save(FRAME, tmp_path / name)
    data = load(tmp_path, **WHOLE)
    assert (data.train.ids, data.train.sizes.tolist()) == (("007", *"bcd"), [12] * 4)
    for frames in (dict.fromkeys("abcd", FRAME), [FRAME] * 4):
        assert load(frames, **WHOLE).fingerprint == data.fingerprint
    (tmp_path / "notes.txt").touch()
    (tmp_path / "old").mkdir()
    with pytest.warns(UserWarning, match="not tables: 'notes.txt', 'old'"):
        assert load(tmp_path, **WHOLE).fingerprint == data.fingerprint


def test_the_tables_of_a_folder_must_agree(tmp_path):
    save(FRAME, tmp_path / "a.csv")
    save(FRAME.assign(age=5), tmp_path / "b.csv")
    with pytest.raises(UsageError, match=r"a\.csv has no column 'age'.*drop_columns"):
        load(tmp_path)
    assert len(load(tmp_path, drop_columns="age").train) == 2
    save(FRAME.drop(columns="dose"), tmp_path / "b.csv")
    with pytest.raises(UsageError, match=r"b\.csv has no column 'dose'"):
        load(tmp_path, bad_rows="fill")
    save(FRAME, tmp_path / "a.xlsx")
    with pytest.raises(UsageError, match="have one name"):
        load(tmp_path)


def test_training_and_test_sets_are_not_taken_for_clients(tmp_path, xy):
    save(FRAME, tmp_path / "loans_train.csv")
    save(FRAME, tmp_path / "loans_test.csv")
    for source in (tmp_path, {"train": FRAME, "val": FRAME}, {"a": xy, "Test": xy}):
        with pytest.raises(UsageError, match="test=test"):
            load(source)


def test_each_sheet_with_the_label_is_a_client(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "a.xlsx") as writer:
        pd.DataFrame({"notes": ["Collected in March"]}).to_excel(writer, sheet_name="About")
        FRAME.to_excel(writer, sheet_name="Oslo", index=False, startrow=2, startcol=1)
        FRAME[:5].to_excel(writer, sheet_name="Bern", index=False)
    with pytest.warns(UserWarning, match="Not read.*'About'"):
        data = load(path, **WHOLE)
    assert (data.train.ids, data.train.sizes.tolist()) == (("Oslo", "Bern"), [12, 5])


def test_a_text_cell_does_not_change_how_a_workbooks_numbers_are_read(tmp_path):
    book = openpyxl.Workbook()
    for row in (["dose", "label"], [1.125, 0], [2.375, 1], ["0,5", 0]):
        book.active.append(row)
    book.save(path := tmp_path / "a.xlsx")
    assert load(path, **ONE).train.features.ravel().tolist() == [1.125, 2.375, 0.5]
