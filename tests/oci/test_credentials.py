import base64
import json
import os

import pytest

from orchestrate_oci.address import parse_repository
from orchestrate_oci.credentials import docker_login
from orchestrate_oci.errors import Denied

AUTH = {"auth": base64.b64encode(b"ada:pass:word").decode()}
HELPERS = {
    "vault": """read -r host; echo '{"Username": "'$host'", "Secret": "from-vault"}'""",
    "empty": "echo credentials not found in native keychain; exit 1",
    "broken": "echo hunter2; exit 2",
}


@pytest.fixture
def login(tmp_path, monkeypatch):
    for name, script in HELPERS.items():
        (helper := tmp_path / f"docker-credential-{name}").write_text(f"#!/bin/sh\n{script}\n")
        helper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))

    def login(config, host="r.test"):
        text = config if isinstance(config, str) else json.dumps(config)
        (tmp_path / "config.json").write_text(text)
        return docker_login(host)

    assert docker_login("r.test") is None
    return login


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ("", None),
        ({"auths": {"r.test": AUTH}}, ("ada", "pass:word")),
        ({"auths": {"https://r.test/v2/": AUTH}}, ("ada", "pass:word")),
        ({"auths": {"r.test:5000": AUTH, "other.r.test": AUTH}}, None),
        ({"auths": {"r.test": {"username": "ada", "password": "p"}}}, ("ada", "p")),
        ({"auths": {"r.test": AUTH | {"identitytoken": "t"}}}, ("<token>", "t")),
        ({"credsStore": "vault", "auths": {"r.test": {}}}, ("r.test", "from-vault")),
        ({"credsStore": "broken", "credHelpers": {"r.test": "vault"}}, ("r.test", "from-vault")),
        ({"credHelpers": {"other.test": "broken"}}, None),
        ({"credsStore": "empty"}, None),
    ],
)
def test_the_login_is_the_one_that_docker_takes(login, config, expected):
    assert login(config) == expected


def test_docker_hub_has_its_old_name_there(login):
    assert login({"auths": {"https://index.docker.io/v1/": AUTH}}, "docker.io").user == "ada"
    assert parse_repository("docker.io/ada/engines").origin == "https://registry-1.docker.io"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('{"auths": hunter2', "not in the form"),
        ({"auths": {"r.test": {"auth": "hunter2"}}}, "not in the form"),
        ({"credsStore": "broken"}, "gave no login, and status 2"),
        ({"credsStore": "absent"}, "docker-credential-absent.*cannot be run"),
    ],
)
def test_a_fault_is_named_and_no_secret_with_it(login, config, message):
    with pytest.raises(Denied, match=message) as error:
        login(config)
    assert "hunter2" not in str(error.value)
