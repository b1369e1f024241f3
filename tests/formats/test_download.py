import hashlib
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from orchestrator.errors import BuildFailed, InputError, Unreachable
from orchestrator.events import SILENT
from orchestrator.formats.zoo import CatalogEntry, CatalogFile, catalog, download
from tests.support.cli import orchestrate
from tests.support.darknet import OFFICIAL_CFGS
from tests.support.data import DATA, needs_data

CONTENT = os.urandom(300_000)
DIGEST = hashlib.sha256(CONTENT).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, wanted = self.server, self.headers.get("Range")
        server.ranges.append(wanted)
        if self.path not in server.files:
            return self.send_error(404)
        start = int(wanted[6:-1]) if wanted and server.resumes else 0
        body = server.files[self.path][start:]
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: server.cut_at])
        return None

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.ranges = {"/m.weights": CONTENT}, []
        server.resumes, server.cut_at = True, None
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def fetch(server, folder, sha256=None, mirror=None):
    file = CatalogFile(
        path="m.weights", url=f"{server.url}/m.weights", size=len(CONTENT), sha256=sha256
    )
    return download(CatalogEntry(name="m", licence="MIT", files=[file]), folder, mirror, SILENT)[0]


@pytest.mark.parametrize("resumes", [True, False])
def test_a_cut_download_is_completed_by_the_next_run(server, tmp_path, resumes):
    server.cut_at, server.resumes = 200_000, resumes
    with pytest.raises(Unreachable, match="resume"):
        fetch(server, tmp_path)
    assert not (tmp_path / "m.weights").exists()
    have, server.cut_at = (tmp_path / "m.weights.part").stat().st_size, None

    assert fetch(server, tmp_path).path.read_bytes() == CONTENT
    assert have > 100_000
    assert not fetch(server, tmp_path).downloaded
    assert server.ranges == [None, f"bytes={have}-"]
    assert (tmp_path / "m.weights.sha256").read_text() == f"{DIGEST}  m.weights\n"


@pytest.mark.parametrize(
    ("served", "words"),
    [(b"<html>", "sent 6 bytes, not"), (CONTENT * 2, "sent more than"), (CONTENT[::-1], "SHA-256")],
    ids=["short", "long", "altered"],
)
def test_a_wrong_file_is_not_kept(server, tmp_path, served, words):
    server.files["/m.weights"] = served
    with pytest.raises(BuildFailed, match=words):
        fetch(server, tmp_path, DIGEST)
    assert list(tmp_path.iterdir()) == []


def test_the_users_own_file_is_left_alone(server, tmp_path):
    (tmp_path / "m.weights").write_bytes(b"mine")
    with pytest.raises(InputError, match="not the published file"):
        fetch(server, tmp_path)
    assert (tmp_path / "m.weights").read_bytes() == b"mine"


def test_a_mirrors_password_is_not_shown(server, tmp_path):
    with pytest.raises(Unreachable, match="404") as refusal:
        fetch(server, tmp_path, mirror=server.url.replace("//", "//me:hunter2@") + "/other")
    assert "hunter2" not in str(refusal.value)


def test_the_catalogue_has_darknets_sizes():
    sizes = {
        name: entry.files[1].size for name, entry in catalog().items() if name in OFFICIAL_CFGS
    }
    assert len(sizes) == 8
    assert sizes.items() <= OFFICIAL_CFGS.items()


@needs_data
def test_fetch_shows_the_licence_and_leaves_a_model_that_is_found_by_name(server, tmp_path):
    server.files = {f"/{p.name}": p.read_bytes() for p in (DATA / "darknet/trained").iterdir()}
    missing = orchestrate("check", "-m", "yolo-fastest-1.1-320", cwd=tmp_path, expect=2)
    assert "orchestrate fetch yolo-fastest-1.1" in missing.stderr
    fetched = orchestrate("fetch", "yolo-fastest-1.1", "--from", server.url, cwd=tmp_path)
    assert "licence: YOLO licence" in fetched.stderr
    assert "1x10500x1x1" in orchestrate("check", "-m", "yolo-fastest-1.1-320", cwd=tmp_path).stdout
