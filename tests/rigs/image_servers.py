"""What an image build fetches from, on loopback: a Python package index and a registry."""

import base64
import gzip
import hashlib
import json
import re
import threading
from urllib.parse import quote

from tests.rigs.bases import WHEELS
from tests.rigs.http_service import Service


class _Server(Service):
    """Keeps a list of the paths that it served, and holds requests back while `gate` is clear."""

    def __init__(self):
        self.served = []
        self.asked = threading.Event()
        self.gate = threading.Event()
        self.gate.set()

    def answer(self, request):
        self.asked.set()
        self.gate.wait()
        if request.command == "GET":
            self.served.append(request.path)
        return self.get(request.path, request.headers)

    def __exit__(self, *exception):
        self.gate.set()
        super().__exit__(*exception)


class Index(_Server):
    """Serves a folder of wheels. Only the list at /simple needs the password."""

    PASSWORD = "opens3same/$(x)"

    def __init__(self, folder=WHEELS):
        super().__init__()
        self._folder = folder

    @property
    def settings(self):
        """The keys under [images] with which a build reaches it."""
        login = f"builder:{quote(self.PASSWORD, safe='')}"
        return {"index_url": f"http://{login}@{self.address}/simple", "network": "host"}

    def downloads(self, package):
        return sum(path.startswith(f"/{package}-") for path in self.served)

    def get(self, path, headers):
        expected = "Basic " + base64.b64encode(f"builder:{self.PASSWORD}".encode()).decode()
        if path.startswith("/simple") and headers["Authorization"] != expected:
            return 403, {}, b""
        wheels = {f"/{wheel.name}": wheel for wheel in self._folder.glob("*.whl")}
        if path in wheels:
            return 200, {}, wheels[path].read_bytes()
        links = "".join(f'<a href="{link}">{link[1:]}</a>' for link in wheels)
        return 200, {"Content-Type": "text/html"}, links.encode()


class Registry(_Server):
    """Serves one base, labelled for both amd64 and arm64, under every name that ends in `-py3`."""

    MEDIA = "application/vnd.docker."

    def __init__(self, base):
        super().__init__()
        self._blobs = {}
        tar = base.archive.read_bytes()
        layer = self._add(gzip.compress(tar, 0, mtime=0), "image.rootfs.diff.tar.gzip")
        manifests = []
        for architecture in ("amd64", "arm64"):
            platform = {"os": "linux", "architecture": architecture}
            config = {
                **platform,
                "config": {"Env": [f"{name}={value}" for name, value in base.env.items()]},
                "rootfs": {"type": "layers", "diff_ids": [_digest(tar)]},
                "history": [{"created_by": "tests"}],
            }
            config = self._add(json.dumps(config).encode(), "container.image.v1+json")
            manifest = self._add_manifest("manifest", config=config, layers=[layer])
            manifests.append({**manifest, "platform": platform})
        self.digest = self._add_manifest("manifest.list", manifests=manifests)["digest"]

    def _add_manifest(self, kind, **fields):
        kind = f"distribution.{kind}.v2+json"
        document = {"schemaVersion": 2, "mediaType": self.MEDIA + kind, **fields}
        return self._add(json.dumps(document).encode(), kind)

    def _add(self, content, kind):
        self._blobs[_digest(content)] = content, self.MEDIA + kind
        return {"mediaType": self.MEDIA + kind, "size": len(content), "digest": _digest(content)}

    def get(self, path, headers):
        if path == "/v2/":
            return 200, {"Docker-Distribution-Api-Version": "registry/2.0"}, b"{}"
        name = re.sub(r".*-py3$", self.digest, path).rpartition("/")[2]
        if name not in self._blobs:
            error = {"errors": [{"code": "MANIFEST_UNKNOWN", "message": "manifest unknown"}]}
            return 404, {"Content-Type": "application/json"}, json.dumps(error).encode()
        content, kind = self._blobs[name]
        return 200, {"Content-Type": kind, "Docker-Content-Digest": name}, content


def _digest(content):
    return "sha256:" + hashlib.sha256(content).hexdigest()
