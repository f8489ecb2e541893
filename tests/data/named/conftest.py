import contextlib
import http.server
import sqlite3
import struct
import threading

import pytest

from tffdp.data.named import downloads


@pytest.fixture(autouse=True)
def server(monkeypatch):
    """Takes every download, on the loopback. It serves its `content` by path, and lists `asked`.

    Each of its `mishaps` befalls one request: a status, or "cut" to hang up half way.
    """

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            served.asked.append(name := self.path.lstrip("/"))
            body = served.content.get(name)
            mishap = served.mishaps.pop(0) if served.mishaps else None
            if body is None or isinstance(mishap, int):
                return self.send_error(mishap or 404)
            self.send_response(200)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            return self.wfile.write(body[: len(body) // 2] if mishap else body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as served:
        served.content, served.mishaps, served.asked = {}, [], []
        served.url = f"http://127.0.0.1:{served.server_port}/"
        monkeypatch.setattr(downloads, "URLS", dict.fromkeys(downloads.URLS, (served.url,)))
        monkeypatch.setattr(downloads, "RETRIES", 0)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=served.serve_forever, args=(0.005,)).start()
        yield served
        served.shutdown()


@pytest.fixture(autouse=True)
def home(monkeypatch, tmp_path):
    """Hides TFF's own downloads."""
    monkeypatch.setenv("HOME", str(tmp_path / "home"))


@pytest.fixture
def bare_machine(monkeypatch, tmp_path):
    """No data anywhere. The working folder, with an empty $TFFDP_DATA and cache under it."""
    monkeypatch.setenv("TFFDP_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("TFFDP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(downloads, "SYSTEM_FOLDER", tmp_path / "system")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def database():
    """The bytes of a TFF database of (split, client, features), after an SQL `edit`."""

    def field(number, content):
        size = len(content)
        length = bytes([size]) if size < 128 else bytes([size & 127 | 128, size >> 7])
        return bytes([number << 3 | 2]) + length + content

    def entry(name, value):
        if name == "pixels":
            feature = field(2, field(1, struct.pack(f"<{len(value)}f", *value)))
        else:
            feature = (
                field(3, field(1, bytes([value]))) if name == "label" else field(1, field(1, value))
            )
        return field(1, field(1, name.encode()) + field(2, feature))

    def write(rows=None, *, shade=204 / 255, edit=""):
        """By default, each of three writers has 4 + 1 images of one shade."""
        rows = rows or [
            (f"digits_only_{split}", writer, {"pixels": [shade] * 784, "label": label})
            for split, count in (("train", 4), ("test", 1))
            for label in range(count)
            for writer in "abc"
        ]
        with contextlib.closing(sqlite3.connect(":memory:")) as tables:
            tables.executescript(
                "CREATE TABLE examples (split_name, client_id, serialized_example_proto);"
                "CREATE TABLE client_metadata (client_id, split_name, num_examples);"
            )
            for split, client, features in rows:
                record = field(1, b"".join(map(entry, features, features.values())))
                tables.execute("INSERT INTO examples VALUES (?, ?, ?)", (split, client, record))
                tables.execute("INSERT INTO client_metadata VALUES (?, ?, 1)", (client, split))
            tables.executescript(edit)
            tables.commit()
            return tables.serialize()

    return write
