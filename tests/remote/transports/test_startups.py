"""Many logins at once through one sshd, which turns away those above its MaxStartups."""

import shlex
import socket
from contextlib import ExitStack

import pytest

from orchestrator.errors import Unreachable
from orchestrator.remote.fanout import map_by_host
from orchestrator.remote.transports.ssh import startups
from tests.rigs.sshd import Sshd, free_port
from tests.support.jobs import eventually
from tests.support.requirements import slow

DEFAULT = "10:30:100"


def through(client, *options):
    return shlex.join([*client.openssh("ssh"), *options, "-W", "%h:%p", "bastion"])


def failures(connections, hosts):
    def failure(host):
        try:
            connections.open(host).run(["true"])
        except Unreachable as error:
            return error.cause

    return [cause for cause in map_by_host(failure, hosts, lambda host: host.name) if cause]


@pytest.mark.parametrize(
    ("way", "limit", "count"),
    [
        ("ssh -W", 2, 5),
        ("ssh -q -W", 2, 5),
        ("one address", 2, 5),
        ("one address behind a jump", 2, 5),
        pytest.param("ssh -W", DEFAULT, 30, marks=slow),
        pytest.param("one address", DEFAULT, 30, marks=slow),
    ],
)
def test_every_healthy_host_is_reached(client, server, connections, tmp_path, way, limit, count):
    with Sshd(tmp_path / "busy", MaxStartups=limit) as busy:
        client.add("bastion", busy)
        client.add("jump", server)
        end, settings = {
            "ssh -W": (server, {"ProxyCommand": through(client)}),
            "ssh -q -W": (server, {"ProxyCommand": through(client, "-q")}),
            "one address": (busy, {}),
            "one address behind a jump": (busy, {"ProxyJump": "jump"}),
        }[way]
        hosts = [client.add(f"gate-{number}", end, **settings) for number in range(count)]
        assert failures(connections, hosts) == []
        assert limit == DEFAULT or "past MaxStartups" in busy.log


def test_a_jump_host_that_others_keep_busy(client, server, connections, tmp_path, monkeypatch):
    monkeypatch.setattr(startups, "PATIENCE_SECONDS", 30)
    with Sshd(tmp_path / "busy", MaxStartups=1) as busy, ExitStack() as others:
        client.add("bastion", busy)
        other = others.enter_context(socket.create_connection(("127.0.0.1", busy.port)))
        assert other.recv(4) == b"SSH-"

        def leave_once_it_has_refused():
            eventually(lambda: "past MaxStartups" in busy.log)
            others.close()

        transport = connections.open(client.add("gate", server, ProxyJump="bastion"))
        steps = [leave_once_it_has_refused, lambda: transport.run(["echo", "in"]).stdout]
        assert map_by_host(lambda step: step(), steps, id) == [None, b"in\n"]


def test_a_host_that_the_bastion_calls_dead_is_tried_once(client, server, connections):
    client.add("bastion", server)
    dead = client.add("gate", server, port=free_port(), ProxyCommand=through(client))
    [cause] = failures(connections, [dead])
    assert ("open failed" in cause, server.logins) == (True, 1)


def test_dead_hosts_do_not_keep_each_other_trying(client, server, connections, tmp_path):
    tries = tmp_path / "tries"
    mute = {"ProxyCommand": f"echo %n >> {tries}", "ConnectTimeout": 60}
    hosts = [client.add(f"gate-{number}", server, **mute) for number in range(8)]
    assert len(failures(connections, hosts)) == 8
    assert 1 < tries.read_text().split().count("gate-0") < 10
