"""HTTP as registries speak it: logging in, redirects, and waiting out a passing failure."""

import json
import re
import socket
import ssl
import time
from contextlib import contextmanager
from email.utils import mktime_tz, parsedate_tz
from http.client import HTTPException, HTTPResponse
from typing import (
    IO,
    Any,
    Callable,
    Dict,
    Iterator,
    List,
    Optional,
    Set,
    Tuple,
    TypeVar,
    Union,
    cast,
)
from urllib import request
from urllib.error import URLError
from urllib.parse import urlencode, urljoin, urlsplit

from orchestrate_oci.address import RepositoryAddress
from orchestrate_oci.credentials import IDENTITY_TOKEN, RegistryLogin
from orchestrate_oci.errors import (
    Corrupt,
    Denied,
    NotFound,
    RegistryError,
    TimedOut,
    Unavailable,
    Untrusted,
)

SILENT_SECONDS = 20.0
STORED_BYTES_PER_SECOND = 2 << 20
"""A registry says nothing while it moves a blob into its storage, which may be this slow."""
RETRIES = 4
FIRST_PAUSE_SECONDS = 0.2
MAX_PAUSE_SECONDS = 60.0
MAX_REDIRECTS = 10
MAX_DOCUMENT_BYTES = 4 << 20
"""The specification's limit for a manifest."""

_REDIRECTS = (301, 302, 303, 307, 308)
_PASSING = (408, 429, 500, 502, 503, 504)
_ACTIONS = {"GET": "pull", "HEAD": "pull", "DELETE": "delete"}

Body = Union[None, bytes, Callable[[], Iterator[bytes]]]
"""A function gives a stream anew each time that the request is sent."""
LoginSource = Callable[[str], Optional[RegistryLogin]]
T = TypeVar("T")


def retrying(action: Callable[[], T], progress: Callable[[], int] = lambda: 0) -> T:
    """Repeat an action while the registry is unavailable, unless it gets no further."""
    failures = furthest = 0
    while True:
        try:
            return action()
        except Unavailable as error:
            if progress() > furthest:
                failures, furthest = 0, progress()
            elif isinstance(error, TimedOut):  # That has cost its wait already.
                raise
            failures += 1
            pause = error.retry_after or FIRST_PAUSE_SECONDS * 2 ** (failures - 1)
            if failures > RETRIES or pause > MAX_PAUSE_SECONDS:
                raise
            time.sleep(pause)


@contextmanager
def network_errors() -> Iterator[None]:
    """Translate a socket's errors. The block must not touch files, whose errors look alike."""
    try:
        yield
    except (OSError, HTTPException, UnicodeError) as failure:
        error = failure.reason if isinstance(failure, URLError) else failure
        if isinstance(error, socket.timeout):
            raise TimedOut("it did not answer in time") from None
        is_tls = isinstance(error, (ssl.SSLError, ssl.CertificateError))
        if is_tls and re.search("CERTIFICATE|WRONG_VERSION|RECORD_LAYER|doesn't match", str(error)):
            raise Untrusted(re.sub(r" \(_ssl\.c:\d+\)", "", str(error))) from None
        reason = getattr(error, "strerror", None) or type(error).__name__
        raise Unavailable(f"the connection failed: {reason}") from None


def read_document(response: IO[bytes], max_bytes: int = MAX_DOCUMENT_BYTES) -> bytes:
    with response, network_errors():
        content = response.read(max_bytes + 1)
        is_cut_short = getattr(response, "length", None)
    if len(content) > max_bytes:
        raise Corrupt(f"it sent a document of over {max_bytes:,} bytes")
    if is_cut_short:
        raise Unavailable("the connection ended in the middle of an answer")
    return content


def json_object(content: bytes) -> Dict[str, Any]:
    try:
        value = json.loads(content)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise Corrupt("its answer is not a registry's")
    return value


class RegistrySession:
    """Requests to one repository, from any thread."""

    def __init__(self, address: RepositoryAddress, logins: LoginSource, tls: ssl.SSLContext):
        self._address, self._logins = address, logins
        self._authorizations: Dict[str, str] = {}
        self._secrets: Set[str] = set()
        # Without the usual handlers, no redirect is followed unseen and none reaches a file.
        self._opener = request.OpenerDirector()
        self._opener.add_handler(request.ProxyHandler())
        self._opener.add_handler(request.HTTPHandler())
        self._opener.add_handler(request.HTTPSHandler(context=tls))

    def url(self, path: str) -> str:
        return f"{self._address.origin}/v2/{self._address.name}/{path}"

    def send(
        self, method: str, url: str, headers: Optional[Dict[str, str]] = None, body: Body = None
    ) -> HTTPResponse:
        """Make one attempt, and return a successful response for the caller to close."""
        actions, has_logged_in = _ACTIONS.get(method, "pull,push"), False
        for _ in range(MAX_REDIRECTS):
            # Blob storage must not see the login, and S3 refuses a request that has one.
            is_registry = _origin(url) == _origin(self._address.origin)
            known = self._authorizations.get(actions) if is_registry else None
            login = {"Authorization": known} if known else {}
            response = self._open(method, url, dict(headers or {}, **login), body)
            if response.status < 300:
                return response
            with response:
                if response.status in _REDIRECTS and response.getheader("Location"):
                    url = linked(response, response.getheader("Location", ""))
                elif response.status == 401 and is_registry and not has_logged_in:
                    # Also when a token has expired.
                    self._log_in(response.getheader("WWW-Authenticate", ""), actions)
                    has_logged_in = True
                else:
                    raise self._failure(response)
        raise RegistryError("it redirects without end")

    def _open(self, method: str, url: str, headers: Dict[str, str], body: Body) -> HTTPResponse:
        if urlsplit(url).scheme not in ("http", "https"):
            raise Corrupt("it names an address that is not HTTP")
        headers = {"User-Agent": "trt-orchestrator", **headers}
        data = body() if callable(body) else body
        seconds = SILENT_SECONDS + int(headers.get("Content-Length", 0)) / STORED_BYTES_PER_SECOND
        with network_errors():
            asked = request.Request(url, data, headers, method=method)
            return cast(HTTPResponse, self._opener.open(asked, timeout=seconds))

    def _log_in(self, challenge: str, actions: str) -> None:
        login = self._logins(self._address.host)  # A helper's password may have expired too.
        if login:
            self._secrets |= {login.secret, login.basic}
        if challenge.lower().startswith("bearer"):
            token = self._token(dict(re.findall(r'(\w+)="([^"]*)"', challenge)), login, actions)
            self._secrets.add(token)
            self._authorizations[actions] = "Bearer " + token
        elif login:
            for each in ("pull,push", *_ACTIONS.values()):
                self._authorizations[each] = "Basic " + login.basic
        else:
            raise Denied("it needs a login, and there is none for it")

    def _token(
        self, challenge: Dict[str, str], login: Optional[RegistryLogin], actions: str
    ) -> str:
        realm = challenge.get("realm", "")
        if not (realm.startswith("https://") or self._address.plain_http):
            raise Untrusted("its token service does not use TLS")
        scope = challenge.get("scope") or f"repository:{self._address.name}:{actions}"
        query = [("service", challenge.get("service", "")), *(("scope", s) for s in scope.split())]
        if login and login.user == IDENTITY_TOKEN:
            query += [("grant_type", "refresh_token"), ("refresh_token", login.secret)]
            query += [("client_id", "trt-orchestrator")]
            response = self._open("POST", realm, {}, urlencode(query).encode())
        else:
            url = realm + ("&" if "?" in realm else "?") + urlencode(query)
            headers = {"Authorization": "Basic " + login.basic} if login else {}
            response = self._open("GET", url, headers, None)
        with response:
            if response.status != 200:
                error = self._failure(response)
                raise error if isinstance(error, Unavailable) else Denied(str(error))
            reply = json_object(read_document(response))
        token = reply.get("token") or reply.get("access_token")
        if not (isinstance(token, str) and re.fullmatch("[!-~]+", token)):
            raise Denied("its token service gave no token")
        return token

    def _failure(self, response: HTTPResponse) -> RegistryError:
        status, (codes, said) = response.status, _explanation(response)
        for secret in self._secrets.copy():
            said = said.replace(secret, "...")
        message = f"it answered {status}" + (f" ({said[:300]})" if said else "")
        # While Distribution takes a blob from another client, it may briefly not know that blob.
        if status in _PASSING or "MANIFEST_BLOB_UNKNOWN" in codes:
            return Unavailable(message, _seconds(response.getheader("Retry-After", "")))
        return {401: Denied, 403: Denied, 404: NotFound}.get(status, RegistryError)(message)


def linked(response: HTTPResponse, link: str) -> str:
    """An address that a response gives, which may be relative."""
    try:
        return urljoin(response.url, link)
    except ValueError:
        raise Corrupt("it names an address that cannot be read") from None


def _origin(url: str) -> str:
    parts = urlsplit(url)
    default_port = ":443$" if parts.scheme == "https" else ":80$"
    return f"{parts.scheme}://{re.sub(default_port, '', parts.netloc.lower())}"


def _explanation(response: HTTPResponse) -> Tuple[List[str], str]:
    """The registry's own codes and messages. Any other body may quote the request."""
    try:
        errors = json_object(read_document(response))["errors"]
        codes = [str(error.get("code")) for error in errors]
        said = "; ".join(str(error.get("message") or error["code"]) for error in errors)
    except (RegistryError, KeyError, TypeError, AttributeError):
        return [], ""
    return codes, re.sub(r"(https?://[^\s?]*)\?\S*", r"\1", said)


def _seconds(retry_after: str) -> Optional[float]:
    if re.fullmatch("[0-9]{1,9}", retry_after):
        return float(retry_after)
    date = parsedate_tz(retry_after)
    return max(0.0, mktime_tz(date) - time.time()) if date else None
