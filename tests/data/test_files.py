import pytest

from tffdp.data import DataUnavailable, files, load
from tffdp.errors import UsageError


@pytest.mark.parametrize(
    ("name", "file", "folder"),
    [
        ("emnist", "emnist_all.sqlite.lzma", "emnist"),
        ("femnist", "emnist_all.sqlite.lzma", "emnist"),
        ("mnist", "train-images-idx3-ubyte.gz", "mnist"),
        ("cifar10", "cifar-10-binary.tar.gz", "cifar10"),
    ],
)
def test_offline_the_error_says_which_file_to_put_where(bare_machine, name, file, folder):
    with pytest.raises(DataUnavailable, match=f"{file} and put it in {bare_machine}/data/{folder}"):
        load(name)


def test_an_interrupted_download_leaves_nothing(server, bare_machine):
    server.content["file"], server.cut = b"x" * 100_000, True
    with pytest.raises(DataUnavailable):
        files.fetch("emnist", "file")
    assert not list((bare_machine / "cache/emnist").iterdir())
    server.cut = False
    assert files.fetch("emnist", "file").read_bytes() == server.content.pop("file")
    assert files.fetch("emnist", "file") == bare_machine / "cache/emnist/file"


def test_downloads_are_checked(real_data, server):
    real = {path.name: path.read_bytes() for path in real_data.glob("*mnist/*.gz")}
    server.content = real | {"t10k-labels-idx1-ubyte.gz": b"<html>Sign in</html>"}
    with pytest.raises(DataUnavailable, match="wrong checksum"):
        load("mnist")
    server.content = real
    assert len(load("mnist-writers").test.rows) == 10_000


def test_the_data_folder_comes_before_the_cache(bare_machine):
    for root in ("cache", "data"):
        path = bare_machine / root / "mnist/file"
        path.parent.mkdir(parents=True)
        path.touch()
        assert files.find("mnist", "file") == path


def test_an_unusable_cache_is_reported(bare_machine, write_database):
    (bare_machine / "cache").touch()
    with pytest.raises(UsageError, match="Set TFFDP_CACHE"):
        load(write_database(bare_machine / "a.sqlite"))
