import hashlib
import lzma

import pytest

from tffdp import DataUnavailable, UsageError, load
from tffdp.data.named import downloads

pytestmark = [
    pytest.mark.usefixtures("bare_machine"),
    pytest.mark.filterwarnings("ignore:This is not the official"),
]
EMNIST = "emnist_all.sqlite.lzma"


def cached(root):
    return [path.name for path in (root / "cache").glob("*/*") if path.parent.name != "arrays"]


@pytest.mark.parametrize(
    ("name", "file", "folder"),
    [
        ("femnist", EMNIST, "emnist"),
        ("mnist", "train-images-idx3-ubyte.gz", "mnist"),
        ("cifar10", "cifar-10-binary.tar.gz", "cifar10"),
    ],
)
def test_the_error_says_which_file_to_put_where(bare_machine, name, file, folder):
    with pytest.raises(DataUnavailable, match=f"{file} and put it in {bare_machine}/data/{folder}"):
        load(name)


def test_a_download_is_retried_and_then_kept(server, database, bare_machine, monkeypatch):
    monkeypatch.setattr(downloads, "RETRIES", 1)
    server.content[EMNIST], server.mishaps = lzma.compress(database()), ["cut"]
    assert load("emnist").fingerprint == load("emnist").fingerprint
    assert (len(server.asked), cached(bare_machine)) == (2, [EMNIST])


@pytest.mark.parametrize(
    ("name", "content", "mishap", "reason"),
    [
        ("emnist", b"whole", 503, "503"),
        ("emnist", b"whole", "cut", "IncompleteRead"),
        ("emnist", b"\n<!DOCTYPE html><html>Sign in</html>", None, "a web page"),
        ("emnist", b'{"error": "quota"}', None, "a web page"),
        ("emnist", b"", None, "nothing"),
        ("cifar10", b"another", None, "SHA256"),
    ],
)
def test_a_failure_says_why_and_leaves_nothing(server, bare_machine, name, content, mishap, reason):
    server.content = dict.fromkeys([EMNIST, "cifar-10-binary.tar.gz"], content)
    server.mishaps = [mishap]
    with pytest.raises(DataUnavailable, match=reason):
        load(name)
    assert cached(bare_machine) == []


@pytest.mark.parametrize("mirror", [{}, {"mirror/a": b"altered"}])
def test_the_next_address_is_tried_under_the_same_checksum(server, monkeypatch, mirror):
    monkeypatch.setitem(downloads.URLS, "cifar10", [f"{server.url}mirror/", server.url])
    monkeypatch.setitem(downloads.CHECKSUMS, "cifar10/a", hashlib.sha256(b"sound").hexdigest())
    server.content = {"a": b"sound", **mirror}
    assert downloads.fetch("cifar10", "a").read_bytes() == b"sound"
    assert server.asked == ["mirror/a", "a"]


@pytest.mark.parametrize("kind", ["file", "link", "broken link"])
def test_a_download_replaces_no_file_and_follows_no_link(server, bare_machine, kind):
    (path := bare_machine / "cache/cifar10/cifar-10-binary.tar.gz").parent.mkdir(parents=True)
    mine = path if kind == "file" else bare_machine / "mine"
    if kind != "file":
        path.symlink_to(mine)
    if kind != "broken link":
        mine.write_text("mine")
    server.content[path.name] = b"theirs"
    with pytest.raises(UsageError, match=path.name):
        load("cifar10")
    assert server.asked == [] and path.is_symlink() == (kind != "file")
    assert not mine.exists() if kind == "broken link" else mine.read_text() == "mine"


def test_the_real_files_pass_their_checks(real_data, server):
    patterns = ["*mnist/*.gz", "heart_disease/*", "parkinsons/*", "acute_*/*.data"]
    paths = [path for pattern in patterns for path in real_data.glob(pattern) if path.is_file()]
    paths = [path for path in paths if path.parent.name != "femnist"]
    server.content = {path.name: path.read_bytes() for path in paths}
    for path in paths:
        assert downloads.fetch(path.parent.name, path.name).read_bytes() == path.read_bytes()
    assert len(server.asked) == 12


def test_the_places_are_searched_in_order(bare_machine):
    for place in ("cache/emnist", "system/emnist", "home/.tff", "data/emnist"):
        (path := bare_machine / place / "file").parent.mkdir(parents=True)
        path.touch()
        assert downloads.find("emnist", "file") == path


def test_an_unusable_cache_is_reported(bare_machine, database):
    (bare_machine / "cache").touch()
    (bare_machine / "a.sqlite").write_bytes(database())
    with pytest.raises(UsageError, match="Set TFFDP_CACHE"):
        load("a.sqlite")
    with pytest.raises(DataUnavailable, match="cache"):
        load("mnist")
