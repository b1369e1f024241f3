"""ssh_config and addresses. OpenSSH's own reading of each file is the reference."""

import subprocess

import pytest

from orchestrator.errors import InputError
from orchestrator.remote.transports.address import Address, parse_address
from orchestrator.remote.transports.ssh.config_file import ConfigFile

CONFIG = """\
# Gates, é
Include {ssh}/conf.d/*.conf {ssh}/missing
Host gate-* !gate-9   # a comment
\tHostName=%h.example.org
  USER "nvidia"
  IdentityFile "{ssh}/my key"
Host lab-?
  Include {ssh}/lab
  Port 2201
Match originalhost box,crate !user root
  HostName 10.0.0.7
Match host 10.0.0.* exec "test %n = box"
  Port = 2207
Host *
  User fallback
  Port 22
  IdentityFile {ssh}/last
  ConnectTimeout 1m5s
"""


def route_to(text):
    return ConfigFile().route_to(parse_address(text))


@pytest.mark.parametrize("alias", ["gate-1", "gate-2", "gate-9", "lab-1", "box", "crate", "other"])
def test_the_settings_are_those_that_ssh_finds(client, alias):
    (client.ssh / "conf.d").mkdir()
    (client.ssh / "conf.d" / "a.conf").write_text("Host gate-2\n  Port 2202\n  User early\n")
    (client.ssh / "lab").write_text("Host *\n  User lab\nHost nobody\n")
    client.config.write_bytes(CONFIG.format(ssh=client.ssh).replace("\n", "\r\n").encode())
    lines = subprocess.check_output(["ssh", "-G", "-T", "-F", client.config, alias], text=True)
    pairs = [line.split(" ", 1) for line in lines.splitlines()]
    expected, route = dict(pairs), route_to(alias)
    assert (route.hostname, route.user) == (expected["hostname"], expected["user"])
    assert route.port == int(expected["port"])
    assert route.connect_seconds == int(expected["connecttimeout"])
    assert list(map(str, route.identities)) == [v for key, v in pairs if key == "identityfile"]


def test_the_address_overrides_a_file_that_is_included_by_a_relative_name(client):
    client.config.write_text("\ufeffInclude more\n")
    (client.ssh / "more").write_text("Host gate\n HostName g.example.org\n User a\n Port 1\n")
    assert str(route_to("gate")) == "a@g.example.org:1"
    assert str(route_to("ssh://b@gate:2")) == "b@g.example.org:2"


def test_only_the_first_hop_of_a_chain_uses_its_own_proxy(client):
    client.config.write_text(
        "Host gate\n ProxyJump u@one:2,ssh://two\n ProxyCommand ignored\n"
        "Host one two\n ProxyCommand nc %h %p\n"
    )
    two = route_to("gate").jump
    assert (two.hostname, two.proxy_command) == ("two", None)
    assert (str(two.jump), two.jump.proxy_command) == ("u@one:2", "nc one 2")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("\nPort http", "config, line 2: port: 'http' is not a number"),
        ("Port 70000", "line 1: port: 70000 is not a port"),
        ('User "open', "line 1: user: a quotation is not closed"),
        ("Host", "line 1: host: its value is missing"),
        ("Include config", "include each other without end"),
        ("Include config config config", "include each other without end"),
        ("ProxyJump a,,b", "line 1: proxyjump: '' is not an SSH address"),
        ("Host *\n ProxyJump jump", "is a loop"),
    ],
)
def test_a_faulty_file_is_named(client, text, problem):
    client.config.write_text(text)
    with pytest.raises(InputError, match=problem):
        route_to("gate")


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("gate_1.local", Address("gate_1.local")),
        ("nvidia@gate", Address("gate", "nvidia")),
        ("ssh://ann%40corp@gate:2222/", Address("gate", "ann@corp", 2222)),
        ("ssh://n@[fe80::1%eth0]:22", Address("fe80::1%eth0", "n", 22)),
    ],
)
def test_addresses(text, address):
    assert parse_address(text) == address


@pytest.mark.parametrize(
    "text",
    [
        "ssh://nvidia:hunter2@gate",
        "nvidia:hun@ter2@gate:22",
        "ssh://nvidia:hunter2",
        "ssh://nvidia%3Ahunter2@gate",
        "https://nvidia:hunter2@gate",
        "ssh://gate:0",
        "ssh://gate:65536",
        "ssh://gate/path",
        "-oProxyCommand=x",
        "$(id)@gate",
        "a b",
        "",
    ],
)
def test_a_bad_address_is_refused_without_repeating_a_password(text):
    with pytest.raises(InputError) as refusal:
        parse_address(text)
    assert "ter2" not in str(refusal.value)
