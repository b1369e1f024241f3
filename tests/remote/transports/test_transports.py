"""What both transports promise, and what a bad link does to the SSH one."""

import itertools
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import paramiko
import pytest

from orchestrator.errors import BuildFailed, Unreachable
from orchestrator.remote.transports.base import LinkLost
from tests.rigs.sshd import Sshd
from tests.support.jobs import eventually, until_exists


@pytest.fixture
def transport(connections, any_host):
    return connections.open(any_host)


def test_a_command_gives_its_status_and_both_outputs(transport):
    done = transport.run(["sh", "-c", "cat; echo oops >&2; exit 3"], stdin=b"hello")
    assert (done.status, done.stdout, done.stderr) == (3, b"hello", b"oops\n")
    assert transport.run(["no-such-program"]).status == 127


def test_arguments_stay_text(transport):
    words = ["a b", "$(echo x)", "`id`", "it's", '"; exit 1', "*", "é\n\\", "", "~"]
    printed = transport.run(["printf", "%s\\0", *words]).stdout
    assert printed.decode().split("\0")[:-1] == words


def test_more_than_any_buffer_flows_both_ways_at_once(transport):
    block, received = os.urandom(1 << 20), []
    transport.run(["cat"], stdin=itertools.repeat(block, 12), sink=received.append)
    assert b"".join(received) == block * 12


def test_a_command_may_leave_its_input_unread(transport):
    assert transport.run(["true"], stdin=itertools.repeat(bytes(1 << 16))).status == 0


def test_the_deadline_counts_silence_and_spares_the_connection(transport):
    with pytest.raises(Unreachable, match=r"within 0\.5 s|for 0\.5 s|stopped answering"):
        transport.run(["sleep", "30"], deadline=0.5)
    chatty = "for i in 1 2 3 4 5 6; do echo $i; sleep 0.4; done"
    assert transport.run(["sh", "-c", chatty], deadline=2).status == 0


def test_a_slow_sink_is_not_the_hosts_silence(connections, local_host):
    transport = connections.open(local_host)
    assert transport.run(["echo"], sink=lambda _: time.sleep(1.2), deadline=0.8).status == 0


def test_endless_output_is_refused(transport):
    with pytest.raises(BuildFailed, match=r"printed more than 16\.0 MiB"):
        transport.run(["cat", "/dev/zero"])


def test_an_error_of_the_callers_own_comes_back(transport):
    def failing():
        yield b"start"
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        transport.run(["cat"], stdin=failing())


def test_a_stream_is_a_conversation(transport):
    script = "read word; echo got $word; read word; echo refused $word >&2; exit 1"
    with transport.open_stream(["sh", "-c", script]) as stream, stream.makefile("rb") as lines:
        stream.sendall(b"one\n")
        assert lines.readline() == b"got one\n"
        stream.sendall(b"two\n")
        assert lines.read() == b""
        assert stream.failure == "refused two"


def test_closing_ends_calls_in_other_threads_for_good(connections, transport):
    heard = []
    with ThreadPoolExecutor() as pool:
        call = pool.submit(transport.run, ["sh", "-c", "echo; sleep 20"], sink=heard.append)
        eventually(lambda: heard)
        connections.close()
        with pytest.raises(Unreachable, match="was closed"):
            call.result()
    with pytest.raises(Unreachable, match="was closed"):
        transport.run(["true"])


def test_a_host_has_one_connection_until_it_is_closed(connections, remote_host, server):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: connections.open(remote_host).run(["true"]), range(5)))
    assert server.logins == 1
    connections.open(remote_host).close()
    assert connections.open(remote_host).run(["true"]).status == 0
    assert server.logins == 2


def test_a_message_never_follows_its_channels_close(connections, remote_host, server, monkeypatch):
    send = paramiko.Transport._send_user_message

    def send_eof_late(session, message):
        if message.asbytes()[0] == paramiko.common.MSG_CHANNEL_EOF:
            time.sleep(0.3)  # Long enough for the command to end, and sshd to close its channel.
        send(session, message)

    monkeypatch.setattr(paramiko.Transport, "_send_user_message", send_eof_late)
    transport = connections.open(remote_host)
    assert transport.run(["true"]).status == 0
    # This one gets the same channel number, and must not get the first one's EOF.
    slowly = (time.sleep(0.6) or chunk for chunk in [b"whole"])
    assert transport.run(["cat"], stdin=slowly).stdout == b"whole"
    assert server.logins == 1


def test_what_a_login_shell_prints_is_left_out(connections, remote_host, server):
    ran = server.home / "ran"
    (server.home / ".bashrc").write_text(f"touch '{ran}'; printf Welcome; echo warning >&2\n")
    done = connections.open(remote_host).run(["sh", "-c", "echo out; echo err >&2"])
    if not ran.exists():
        pytest.skip("this user's login shell does not read .bashrc")
    assert (done.stdout, done.stderr) == (b"out\n", b"err\n")


def test_an_account_that_runs_no_commands_says_so(connections, client, tmp_path):
    with Sshd(tmp_path / "closed", ForceCommand="echo This account is not available") as server:
        transport = connections.open(client.add("gate", server))
        with pytest.raises(Unreachable, match=r"ran no command\. It said: This account is not"):
            transport.run(["true"])


def test_more_commands_at_once_than_sshd_allows_sessions(connections, client, tmp_path):
    everyone_in = until_exists(tmp_path / "go")
    with Sshd(tmp_path / "strict", MaxSessions=2) as server, ThreadPoolExecutor(7) as pool:
        transport, heard = connections.open(client.add("gate", server)), []
        argv = ["sh", "-c", f"printf x; {everyone_in}"]
        calls = [pool.submit(transport.run, argv, sink=heard.append) for _ in range(7)]
        eventually(lambda: len(heard) == 7)
        (tmp_path / "go").touch()
        assert [call.result().status for call in calls] == [0] * 7
        assert server.logins == 4


def test_a_cut_link_fails_its_command_and_no_later_one(connections, distant_host, relay):
    transport = connections.open(distant_host)
    with pytest.raises(LinkLost, match="gate dropped the link"):
        transport.run(["sh", "-c", "echo; sleep 20"], sink=lambda _: relay.cut())
    assert transport.run(["true"]).status == 0
    relay.cut()
    assert transport.run(["true"]).status == 0


def test_keepalives_tell_a_quiet_command_from_a_dead_link(connections, distant_host, relay):
    transport = connections.open(distant_host)
    argv = ["sh", "-c", "sleep 2.5; echo; sleep 20"]
    with pytest.raises(LinkLost, match="gate stopped answering"):
        transport.run(argv, sink=lambda _: relay.drop(), deadline=200)
    assert relay.tripped.is_set()


def test_local_work_imports_no_ssh_library():
    program = (
        "import sys\n"
        "from orchestrator.remote.transports.connections import Connections, Host\n"
        "from orchestrator.remote.jobs.workdir import Workdir\n"
        "Workdir(Connections().open(Host(name='local'))).list()\n"
        "sys.exit('paramiko' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
