"""The client against a real Distribution, alone and behind what hosted registries put before it."""

import io
import json
import os
import shutil
import ssl
import subprocess
import time
from urllib.parse import parse_qs, urlsplit

import pytest

from orchestrate_oci import session
from orchestrate_oci.address import parse_repository
from orchestrate_oci.credentials import IDENTITY_TOKEN, RegistryLogin
from orchestrate_oci.errors import Corrupt, Denied, RegistryError, TimedOut, Unavailable, Untrusted
from orchestrate_oci.repository import Artifact, Descriptor, Repository
from tests.rigs.registry import Distribution
from tests.rigs.registry_services import BlobStorage, Gateway, TokenService
from tests.support.data import ROOT
from tests.support.requirements import old_python, require

CONTENT = os.urandom(3 << 20)
LOGIN = RegistryLogin(Distribution.user, Distribution.password)


def client(address, login=LOGIN, ca=None):
    tls = ssl.create_default_context(cafile=ca)
    return Repository(parse_repository(address), lambda host: login, tls)


def push(repository, tag="one", content=CONTENT):
    repository.put(tag, Artifact("test", {"a file": repository.upload(content)}, {"a": "b"}))


def pull(repository, tag="one"):
    repository.download(repository.get(tag, "test").files["a file"], out := io.BytesIO())
    return out.getvalue()


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(session, "FIRST_PAUSE_SECONDS", 0.001)


@pytest.fixture
def registry(tmp_path):
    with Distribution(tmp_path / "registry") as registry:
        yield registry


@pytest.fixture
def gateway(tmp_path):
    with Distribution(tmp_path, secure=False) as registry, Gateway(registry) as gateway:
        yield gateway


@pytest.fixture
def tokens(tmp_path):
    """A registry with bearer tokens, whose blobs are served from elsewhere."""
    with TokenService(tmp_path / "tokens") as tokens, BlobStorage(tmp_path / "data") as storage:
        redirect = {"name": "redirect", "options": {"baseurl": f"http://{storage.address}"}}
        sections = {"auth": tokens.auth_section, "middleware": {"storage": [redirect]}}
        with Distribution(tmp_path, secure=False, **sections) as registry:
            tokens.repository, tokens.storage = f"http://{registry.repository}", storage
            yield tokens


def test_oras_reads_what_is_pushed_and_we_read_what_it_pushes(registry, tmp_path):
    require(shutil.which("oras"), "the oras command")
    repository = client(registry.repository, ca=registry.ca)
    push(repository)

    def oras(*arguments):
        env = os.environ | registry.log_in(tmp_path / "docker")
        command = ["oras", *arguments, f"--ca-file={registry.ca}"]
        subprocess.run(command, cwd=tmp_path, env=env, check=True, capture_output=True)

    oras("pull", f"{registry.repository}:one")
    assert (tmp_path / "a file").read_bytes() == CONTENT
    (tmp_path / "config").write_text("{}")
    config = "--config=config:application/vnd.trt-orchestrator.test.v1+json"
    oras("push", f"{registry.repository}:two", config, "a file")
    assert pull(repository, "two") == CONTENT
    assert repository.get("three", "test") is None
    with pytest.raises(Corrupt, match="not an artifact of the kind `engine`"):
        repository.get("two", "engine")


def test_it_runs_on_the_python_of_the_oldest_images(registry):
    script = f"""if True:
        import io, ssl
        import builders.pod
        from orchestrate_oci import address, credentials, repository as oci
        login = lambda host: credentials.login_in({registry.docker_config!r}.encode(), host, "")
        tls = ssl.create_default_context(cafile={str(registry.ca)!r})
        one = oci.Repository(address.parse_repository({registry.repository!r}), login, tls)
        one.put("old", oci.Artifact("test", {{"f": one.upload(b"3.6")}}, {{}}))
        out = io.BytesIO()
        one.download(one.get("old", "test").files["f"], out)
        print(out.getvalue(), one.tags())"""
    printed = subprocess.check_output([old_python("3.6"), "-c", script], cwd=ROOT, text=True)
    assert printed == "b'3.6' ['old']\n"


def test_tls_and_the_password_are_checked(registry):
    with pytest.raises(Untrusted, match="CERTIFICATE_VERIFY_FAILED"):
        client(registry.repository).tags()
    with pytest.raises(Denied, match="there is none"):
        client(registry.repository, None, registry.ca).tags()
    with pytest.raises(Denied, match="401"):
        client(registry.repository, RegistryLogin("builder", "wrong"), registry.ca).tags()


def test_https_to_a_plain_registry_is_a_matter_of_tls(tmp_path):
    with Distribution(tmp_path, secure=False) as plain, pytest.raises(Untrusted):
        client(plain.repository).tags()


def test_a_token_is_renewed_when_it_expires_and_never_reaches_blob_storage(tokens):
    repository, tokens.lifetime = client(tokens.repository), 2
    push(repository)
    issued = len(tokens.issued)
    time.sleep(3)

    assert pull(repository) == CONTENT
    push(repository, "two", b"more")
    assert len(tokens.issued) >= issued + 2
    assert tokens.storage.requests
    assert not [r for r in tokens.storage.requests if "Authorization" in r[2]]


def test_an_identity_token_is_exchanged(tokens):
    repository = client(tokens.repository, RegistryLogin(IDENTITY_TOKEN, tokens.REFRESH_TOKEN))
    push(repository)
    assert pull(repository) == CONTENT
    assert {method for method, *_ in tokens.requests} == {"POST"}


def test_a_reader_pulls_and_may_not_push(tokens):
    push(client(tokens.repository))
    reader = client(tokens.repository, RegistryLogin("reader", Distribution.password))
    assert pull(reader) == CONTENT
    with pytest.raises(Denied):
        push(reader, "two", b"more")


def test_a_password_that_a_server_repeats_is_hidden(tokens):
    with pytest.raises(Denied, match=r"no account has the password \.\.\.") as error:
        client(tokens.repository, RegistryLogin("builder", "hunter2")).tags()
    assert "hunter2" not in str(error.value)


def test_no_password_goes_to_a_token_service_without_tls(tmp_path):
    with (
        TokenService(tmp_path / "tokens") as tokens,
        Distribution(tmp_path, auth=tokens.auth_section) as registry,
        pytest.raises(Untrusted, match="token service"),
    ):
        client(registry.repository, ca=registry.ca).tags()
    assert tokens.requests == []


@pytest.mark.parametrize("origin", ["", "http://{address}"])
def test_tags_are_read_from_every_page(gateway, origin):
    tags = [f"tag-{number:03}" for number in range(250)]

    def page(request):
        [last] = parse_qs(urlsplit(request.path).query).get("last", [""])
        rest = [tag for tag in tags if tag > last]
        link = f"{origin.format(address=gateway.address)}/v2/vision/engines/tags/list?last="
        headers = {"Link": f'<{link}{rest[99]}>; rel="next"'} if rest[100:] else {}
        return 200, headers, json.dumps({"tags": rest[:100]}).encode()

    assert client(gateway.repository).tags() == []
    gateway.fault = page
    assert client(gateway.repository).tags() == tags
    gateway.fault = lambda _: (200, {"Link": '<list>; rel="next"'}, b'{"tags": ["a"]}')
    with pytest.raises(Corrupt, match="no end"):
        client(gateway.repository).tags()


def test_every_step_outlasts_a_429_and_waits_as_it_is_told(gateway, monkeypatch):
    pauses = []
    monkeypatch.setattr(session.time, "sleep", pauses.append)

    def every_third(request):
        if len(gateway.requests) % 3 == 1:
            request.body()
            return 429, {"Retry-After": "7"}, b""
        return None

    gateway.fault = every_third
    repository = client(gateway.repository)
    push(repository)
    assert pull(repository) == CONTENT
    assert set(pauses) == {7}
    gateway.fault = lambda _: (429, {"Retry-After": "3600"}, b"")
    with pytest.raises(Unavailable, match="429"):
        repository.tags()
    assert set(pauses) == {7}


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_download_goes_on_after_a_cut(gateway, honours_ranges):
    repository, sent = client(gateway.repository), []
    push(repository)

    def cut(request):
        if "/blobs/" not in request.path:
            return None
        if not honours_ranges:
            del request.headers["Range"]
        status, headers, body = gateway.forward(request)
        sent.append(body[: 300_000 if honours_ranges or not sent else None])
        return status, headers, sent[-1]

    gateway.fault = cut
    assert pull(repository) == CONTENT
    assert sum(map(len, sent)) == len(CONTENT) + (0 if honours_ranges else 300_000)


@pytest.mark.parametrize(
    ("answer", "error", "message"),
    [
        ((200, {}, b"<html>Sign in to the proxy</html>"), Corrupt, "not a registry's"),
        ((200, {"Docker-Content-Digest": "sha256:0"}, b"{}"), Corrupt, "its digest"),
        ((200, {}, b"{}" + b" " * (5 << 20)), Corrupt, "a document of over"),
        ((307, {"Location": "file:///no/such/file"}, b""), Corrupt, "not HTTP"),
        ((307, {"Location": "one"}, b""), RegistryError, "without end"),
        ((507, {}, b"<p>?X-Amz-Signature=1</p>"), RegistryError, "^it answered 507$"),
    ],
    ids=["a page", "a wrong digest", "endless", "a file", "a loop", "full"],
)
def test_a_strange_answer_is_an_error(gateway, answer, error, message):
    gateway.fault = lambda _: answer
    with pytest.raises(error, match=message):
        client(gateway.repository).get("one", "test")


def test_a_silent_registry_is_waited_for_once(gateway, monkeypatch):
    monkeypatch.setattr(session, "SILENT_SECONDS", 0.1)
    gateway.fault = lambda _: time.sleep(0.5)
    with pytest.raises(TimedOut):
        client(gateway.repository).tags()
    assert len(gateway.requests) <= 1


def test_a_push_outlasts_another_client_that_sends_the_same_blob(gateway):
    """Distribution gave this answer to about one push in a hundred, with six at once."""
    errors = [{"code": "DIGEST_INVALID"}, {"code": "MANIFEST_BLOB_UNKNOWN"}]
    answers = [(400, {}, json.dumps({"errors": errors}).encode())]

    def once(request):
        is_tagging = request.command == "PUT" and "/manifests/" in request.path
        return answers.pop() if is_tagging and answers and request.body() else None

    gateway.fault = once
    push(repository := client(gateway.repository))
    assert (answers, pull(repository)) == ([], CONTENT)


def test_a_blob_is_sent_once_and_not_under_a_wrong_digest(gateway):
    repository = client(gateway.repository)
    blob = repository.upload(CONTENT)
    assert repository.upload(CONTENT) == blob
    assert [method for method, *_ in gateway.requests].count("PUT") == 1
    with pytest.raises(RegistryError, match="digest"):
        repository.upload(CONTENT, Descriptor("0" * 64, len(CONTENT)))
