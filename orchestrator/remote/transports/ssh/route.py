"""How to reach one host, as its address and ssh_config say together."""

import os
from dataclasses import dataclass
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.remote.transports.address import Address, parse_address
from orchestrator.remote.transports.ssh.config_file import ConfigFile, SshOptions

CONNECT_SECONDS = 15
KEEPALIVE_SECONDS = 5
MISSED_KEEPALIVES = 3
MAX_JUMPS = 8
_DEFAULT_IDENTITIES = ("~/.ssh/id_ed25519", "~/.ssh/id_ecdsa", "~/.ssh/id_rsa")
_KNOWN_HOSTS = {
    "userknownhostsfile": ["~/.ssh/known_hosts", "~/.ssh/known_hosts2"],
    "globalknownhostsfile": ["/etc/ssh/ssh_known_hosts"],
}


@dataclass(frozen=True)
class SshRoute:
    hostname: str
    port: int
    user: str
    jump: "SshRoute | None"
    proxy_command: str | None
    identities: tuple[Path, ...]
    identities_only: bool
    agent_socket: str | None
    batch_mode: bool
    key_name: str
    """The host's name in known_hosts."""
    user_known_hosts: tuple[Path, ...]
    system_known_hosts: tuple[Path, ...]
    hash_known_hosts: bool
    host_key_checking: str
    connect_seconds: int
    keepalive_seconds: int
    silence_seconds: int
    """How long the host may say nothing, though asked, before the link counts as dead."""

    def __str__(self) -> str:
        return f"{self.user}@{self.hostname}" + (f":{self.port}" if self.port != 22 else "")


def find_route(config: ConfigFile, address: Address) -> SshRoute:
    return _find(config, address, (), 0)


def _find(config: ConfigFile, address: Address, hops: tuple[Address, ...], depth: int) -> SshRoute:
    """`hops` come from a ProxyJump chain, and override the host's own proxy."""
    options = config.options_for(address.host, address.user, address.port)
    proxy_command = None
    proxy = options.first("proxy")
    if proxy and not hops and proxy.text.lower() != "none":
        if proxy.keyword == "proxycommand":
            proxy_command = options.expand(proxy.text)
        else:
            try:
                hops = tuple(map(parse_address, options.expand(proxy.words[0]).split(",")))
            except InputError as error:
                raise proxy.error(error.cause.rstrip(".")) from error
    if hops and depth == MAX_JUMPS:
        raise InputError(
            f"The way to {address.host} has more than {MAX_JUMPS} jump hosts, or is a loop.",
            "In ~/.ssh/config, give the jump host itself `ProxyJump none`.",
        )
    hostname, port = options.hostname, options.port
    plain_name = hostname if port == 22 else f"[{hostname}]:{port}"
    identities = [directive.words[0] for directive in options.every("identityfile")]
    keepalive = options.number("serveraliveinterval", KEEPALIVE_SECONDS)
    return SshRoute(
        hostname=hostname,
        port=port,
        user=options.user,
        jump=_find(config, hops[-1], hops[:-1], depth + 1) if hops else None,
        proxy_command=proxy_command,
        identities=tuple(map(options.path, identities or _DEFAULT_IDENTITIES)),
        identities_only=options.flag("identitiesonly"),
        agent_socket=_agent_socket(options),
        batch_mode=options.flag("batchmode"),
        key_name=options.word("hostkeyalias", plain_name).lower(),
        user_known_hosts=_known_hosts(options, "userknownhostsfile"),
        system_known_hosts=_known_hosts(options, "globalknownhostsfile"),
        hash_known_hosts=options.flag("hashknownhosts"),
        host_key_checking=options.word("stricthostkeychecking", "ask").lower(),
        connect_seconds=options.number("connecttimeout", CONNECT_SECONDS),
        keepalive_seconds=keepalive,
        silence_seconds=keepalive * (options.number("serveralivecountmax", MISSED_KEEPALIVES) + 1),
    )


def _known_hosts(options: SshOptions, keyword: str) -> tuple[Path, ...]:
    directive = options.first(keyword)
    names = directive.words if directive else _KNOWN_HOSTS[keyword]
    return tuple(options.path(name) for name in names if name != "none")


def _agent_socket(options: SshOptions) -> str | None:
    chosen = options.word("identityagent", "SSH_AUTH_SOCK")
    if chosen == "SSH_AUTH_SOCK":
        return os.environ.get(chosen)
    return None if chosen == "none" else str(options.path(chosen))
