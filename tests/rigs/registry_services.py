"""What stands around a hosted registry: a token service, blob storage, and a gateway."""

import base64
import http.client
import json
import time
from urllib.parse import parse_qs, urlsplit

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, utils

from tests.rigs.http_service import Service
from tests.rigs.registry import Distribution, write_certificates


class Gateway(Service):
    """Passes requests to a plain registry. `fault(request)` may answer one in its place."""

    def __init__(self, registry):
        self._registry, self.fault = registry, lambda request: None

    @property
    def repository(self):
        return f"http://{self.address}/vision/engines"

    def answer(self, request):
        return self.fault(request) or self.forward(request)

    def forward(self, request, body=None):
        upstream = http.client.HTTPConnection(self._registry.address)
        body = request.body() if body is None else body
        upstream.request(request.command, request.path, body, dict(request.headers))
        reply = upstream.getresponse()
        return reply.status, dict(reply.getheaders()), reply.read()


class BlobStorage(Service):
    """Serves a registry's files, and like S3 refuses a request that has a login of its own."""

    def __init__(self, folder):
        self._folder = folder

    def answer(self, request):
        if request.headers["Authorization"]:
            return 400, {}, b"<Error>Only one auth mechanism allowed</Error>"
        return 200, {}, (self._folder / request.path.lstrip("/")).read_bytes()


class TokenService(Service):
    """Signs tokens that Distribution itself checks. `reader` may only pull."""

    LEEWAY_SECONDS = 60
    """For which Distribution goes on taking a token that has expired."""
    REFRESH_TOKEN = "refresh-me"

    def __init__(self, folder):
        folder.mkdir(parents=True)
        write_certificates(folder, "127.0.0.1")
        self._folder, self.lifetime, self.issued = folder, 300, []

    @property
    def auth_section(self):
        names = {"realm": f"http://{self.address}/token", "service": "tests", "issuer": "tests"}
        return {"token": names | {"rootcertbundle": str(self._folder / "ca.pem")}}

    def answer(self, request):
        query = parse_qs(request.body().decode() or urlsplit(request.path).query)
        login = base64.b64decode((request.headers["Authorization"] or " ").split(" ")[1]).decode()
        user, _, password = login.partition(":")
        is_refreshed = query.get("refresh_token") == [self.REFRESH_TOKEN]
        if password != Distribution.password and not is_refreshed:
            error = {"code": "UNAUTHORIZED", "message": f"no account has the password {password}"}
            return 401, {}, json.dumps({"errors": [error]}).encode()
        access = [
            {
                "type": kind,
                "name": name,
                "actions": ["pull"] if user == "reader" else may.split(","),
            }
            for kind, name, may in (scope.split(":") for scope in query["scope"])
        ]
        expires = int(time.time()) + self.lifetime - self.LEEWAY_SECONDS
        claims = {"iss": "tests", "aud": "tests", "sub": user, "exp": expires, "access": access}
        self.issued.append(self._sign(claims))
        field = "access_token" if is_refreshed else "token"
        return 200, {}, json.dumps({field: self.issued[-1]}).encode()

    def _sign(self, claims):
        def encode(content):
            return base64.urlsafe_b64encode(content).rstrip(b"=")

        certificate = x509.load_pem_x509_certificate((self._folder / "server.pem").read_bytes())
        key = serialization.load_pem_private_key((self._folder / "server.key").read_bytes(), None)
        chain = [base64.b64encode(certificate.public_bytes(serialization.Encoding.DER)).decode()]
        parts = ({"typ": "JWT", "alg": "ES256", "x5c": chain}, claims)
        signed = b".".join(encode(json.dumps(part).encode()) for part in parts)
        numbers = utils.decode_dss_signature(key.sign(signed, ec.ECDSA(hashes.SHA256())))
        return (signed + b"." + encode(b"".join(n.to_bytes(32, "big") for n in numbers))).decode()
