"""A real Distribution registry, with TLS from a private CA and a password."""

import base64
import ipaddress
import json
import shutil
import signal
import socket
import ssl
import subprocess
import urllib.request
from contextlib import contextmanager
from datetime import datetime, timedelta, timezone
from pathlib import Path
from urllib.error import HTTPError

import bcrypt
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.jobs import eventually
from tests.support.requirements import require

NAME = "vision/engines"


def write_certificates(folder, host):
    """Write ca.pem, and the server.pem and server.key that it vouches for."""
    now = datetime.now(timezone.utc)
    ca_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))

    def write(name, own_key, *extensions):
        subject, issuer = (
            x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, each)]) for each in (name, "ca")
        )
        day, public = timedelta(days=1), own_key.public_key()
        builder = x509.CertificateBuilder(
            issuer, subject, public, x509.random_serial_number(), now - day, now + day
        )
        identifiers = (
            x509.SubjectKeyIdentifier.from_public_key(public),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()),
        )
        for extension in (*extensions, *identifiers):
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        certificate = builder.sign(ca_key, hashes.SHA256())
        (folder / f"{name}.pem").write_bytes(certificate.public_bytes(serialization.Encoding.PEM))

    signs_certificates = x509.KeyUsage(*[False] * 5, True, *[False] * 3)
    write("ca", ca_key, x509.BasicConstraints(True, None), signs_certificates)
    write("server", key, x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(host))]))
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    (folder / "server.key").write_bytes(key.private_bytes(*form, serialization.NoEncryption()))


class Distribution:
    """`prefix` is a command to start it under. Other keywords replace sections of its config."""

    user, password = "builder", "opens3same:$(x)"

    def __init__(self, folder, host="127.0.0.1", prefix=(), secure=True, **sections):
        self._sections = sections
        self.folder, self._host, self._prefix, self._secure = Path(folder), host, prefix, secure
        self.ca, self.data = self.folder / "ca.pem", self.folder / "data"

    def __enter__(self):
        require(shutil.which("docker-registry"), "Distribution, as `docker-registry`")
        self.folder.mkdir(parents=True, exist_ok=True)
        with socket.create_server(("127.0.0.1", 0)) as spare:
            self.port = spare.getsockname()[1]
        self.address = f"{self._host}:{self.port}"
        self.repository = f"{self.address}/{NAME}"
        config = {
            "version": "0.1",
            "log": {"level": "error"},
            "storage": {
                "filesystem": {"rootdirectory": str(self.data)},
                "delete": {"enabled": True},
            },
            "http": {"addr": self.address, "secret": "uploads", "relativeurls": True},
        }
        if self._secure:
            write_certificates(self.folder, self._host)
            hashed = bcrypt.hashpw(self.password.encode(), bcrypt.gensalt(4)).decode()
            (passwords := self.folder / "htpasswd").write_text(f"{self.user}:{hashed}\n")
            config["auth"] = {"htpasswd": {"realm": "tests", "path": str(passwords)}}
            config["http"]["tls"] = {
                "certificate": str(self.folder / "server.pem"),
                "key": str(self.folder / "server.key"),
            }
        (self.folder / "config.yml").write_text(json.dumps(config | self._sections))
        self.start()
        return self

    def __exit__(self, *exception):
        self.kill()

    def start(self):
        with (self.folder / "log").open("a") as log:
            argv = [*self._prefix, "docker-registry", "serve", self.folder / "config.yml"]
            self._process = subprocess.Popen(argv, stdout=log, stderr=log)
        eventually(self._answers, 30)

    def kill(self):
        self._process.kill()
        self._process.wait()

    @contextmanager
    def frozen(self):
        """Meanwhile it takes connections and answers none."""
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    @property
    def docker_config(self):
        """A config.json, as `docker login` writes it."""
        return json.dumps({"auths": {self.address: {"auth": self._basic}}})

    def log_in(self, folder):
        """The variables of a user who has logged in and trusts the CA."""
        (trusted := Path(folder) / "certs.d" / self.address).mkdir(parents=True, exist_ok=True)
        shutil.copy(self.ca, trusted / "ca.crt")
        (Path(folder) / "config.json").write_text(self.docker_config)
        return {"DOCKER_CONFIG": str(folder), "ORCHESTRATE_REGISTRY": self.repository}

    def tags(self, prefix="", name=NAME):
        try:
            tags = self.get(f"{name}/tags/list")["tags"] or ()
        except HTTPError as error:
            if error.code != 404:
                raise
            return []
        return sorted(tag for tag in tags if tag.startswith(prefix))

    def layers(self, tag, name=NAME):
        """The digests of an artifact's files, by name."""
        layers = self.get(f"{name}/manifests/{tag}")["layers"]
        return {
            each["annotations"]["org.opencontainers.image.title"]: each["digest"] for each in layers
        }

    def blob_file(self, digest):
        sha256 = digest.removeprefix("sha256:")
        return self.data / "docker/registry/v2/blobs/sha256" / sha256[:2] / sha256 / "data"

    def get(self, path):
        headers = {
            "Authorization": f"Basic {self._basic}",
            "Accept": "application/vnd.oci.image.manifest.v1+json",
        }
        url = f"http{'s' * self._secure}://{self.address}/v2/{path}"
        tls = ssl.create_default_context(cafile=self.ca) if self._secure else None
        with urllib.request.urlopen(
            urllib.request.Request(url, None, headers), context=tls
        ) as reply:
            return json.load(reply)

    @property
    def _basic(self):
        return base64.b64encode(f"{self.user}:{self.password}".encode()).decode()

    def _answers(self):
        assert self._process.poll() is None, (self.folder / "log").read_text()
        try:
            return self.get("") == {}
        except OSError as error:
            return isinstance(error, HTTPError)  # With a token service, it refuses the password.
