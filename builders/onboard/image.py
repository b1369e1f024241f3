"""The job that pulls an image, and may build a Dockerfile on it, with Docker's own client.

job.json has `base`, `platform` and, for a build, `tag`, `dockerfile`, `labels`, `digest_label` and
`network`. The files in in/ are the build's context. An index and a proxy come in the environment.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from typing import Dict, List, Optional
from urllib.parse import unquote, urlsplit

from builders.onboard.disk import Json, read_json
from builders.onboard.layout import announce

INDEX, PROXY = "ORCHESTRATE_INDEX", "ORCHESTRATE_PROXY"
CONTEXT = "context"
BUILDKIT_NETWORKS = (None, "default", "host", "none")
SHORTEST_TOKEN = 16


def main(spec: Json) -> None:
    # Another user of this host may have made it while this job waited its turn.
    if spec.get("tag") and inspect(spec["tag"]):
        return
    platform = ["--platform", spec["platform"]] if spec["platform"] else []
    base = inspect(spec["base"])
    if not base or (platform and spec["platform"] != "{Os}/{Architecture}".format(**base)):
        announce("pulling " + spec["base"])
        docker(["pull", *platform, spec["base"]], {})
    if spec.get("tag"):
        announce("building the image")
        build(spec, platform)


def build(spec: Json, options: List[str]) -> None:
    # Inputs may be links, which Docker would not follow.
    shutil.copytree("in", CONTEXT)
    with open(os.path.join(CONTEXT, "Dockerfile"), "w", encoding="utf-8") as stream:
        stream.write(spec["dockerfile"])
    labels = dict(spec["labels"], **{spec["digest_label"]: registry_digest(spec["base"])})
    options = options + ["--label={}={}".format(*label) for label in sorted(labels.items())]
    if spec["network"]:
        options.append("--network=" + spec["network"])

    # Passed by name, so that no value shows in the process list. The Dockerfile says why
    # the index goes by this name; it is always set, or Docker's own settings could fill it in.
    variables = {"ftp_proxy": os.environ.get(INDEX, "")}
    if os.environ.get(PROXY):
        variables.update(http_proxy=os.environ[PROXY], https_proxy=os.environ[PROXY])
        variables["no_proxy"] = os.environ.get("no_proxy", "localhost,127.0.0.1")
    options += ["--build-arg=" + name for name in sorted(variables)]
    # BuildKit keeps a build's arguments in its records, and knows no named networks.
    if credentials() or spec["network"] not in BUILDKIT_NETWORKS:
        variables["DOCKER_BUILDKIT"] = "0"
    docker(["build", "--force-rm", "--tag", spec["tag"], *options, CONTEXT], variables)


def inspect(reference: str) -> Optional[Json]:
    argv = ["docker", "image", "inspect", reference]
    done = subprocess.run(argv, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    return None if done.returncode else dict(json.loads(done.stdout.decode())[0])


def registry_digest(reference: str) -> str:
    """The image's digest, or "" if it never came from a registry."""
    name, _, locked = reference.partition("@")
    repository = re.sub(r":[^/]*$", "", name)
    known = dict(entry.split("@") for entry in (inspect(reference) or {}).get("RepoDigests") or ())
    return locked or str(known.get(repository) or next(iter(known.values()), ""))


def credentials() -> List[str]:
    """Whatever may be a password or a token in the index's and proxy's addresses."""
    found = set()
    for address in (urlsplit(os.environ.get(name, "")) for name in (INDEX, PROXY)):
        found.add(address.password or address.username or "")
        parts = [address.username or "", *re.split("[/&=]", address.path + "/" + address.query)]
        found.update(part for part in parts if len(part) >= SHORTEST_TOKEN)
    return sorted((found | set(map(unquote, found))) - {""}, key=len, reverse=True)


def docker(arguments: List[str], variables: Dict[str, str]) -> None:
    """Run Docker, pass on its output without the credentials, and end this job if it fails."""
    hidden = [secret.encode("utf-8", "surrogateescape") for secret in credentials()]
    with subprocess.Popen(
        ["docker", *arguments],
        env=dict(os.environ, **variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as client:
        for line in client.stdout or ():
            line = re.sub(rb"\x1b\[[\d;]*m", b"", line)
            for secret in hidden:
                line = line.replace(secret, b"****")
            os.write(1, line)
    if client.returncode:
        sys.exit("docker {} failed".format(arguments[0]))


if __name__ == "__main__":
    main(read_json("job.json"))
