"""Refusing a pool whose nodes' labels show that they differ."""

import json
from collections import defaultdict

from orchestrator.config.pools import GPU_RESOURCE, PoolSettings
from orchestrator.errors import Blocked
from orchestrator.remote.kubernetes.cluster import Cluster, Resource
from orchestrator.text import first_few

PRODUCT_LABEL = "nvidia.com/gpu.product"
KIND_LABELS = (
    PRODUCT_LABEL,
    "cloud.google.com/gke-accelerator",
    "k8s.amazonaws.com/accelerator",
    "karpenter.k8s.aws/instance-gpu-name",
    "kubernetes.io/arch",
)


def common_labels(cluster: Cluster) -> dict[str, str] | None:
    """The labels that tell what kind the nodes are, or `None` if they may not be listed."""
    if (nodes := cluster.nodes()) is None:
        return None
    usable = [node for node in nodes if _takes_builds(node, cluster.settings)]
    common = {}
    for label in KIND_LABELS:
        kinds: dict[str, list[str]] = defaultdict(list)
        for node in usable:
            if value := node["metadata"].get("labels", {}).get(label):
                kinds[value].append(node["metadata"]["name"])
        if len(kinds) > 1:
            raise _mixed(cluster, label, kinds)
        if kinds:
            common[label] = next(iter(kinds))
    return common


def selector_with(settings: PoolSettings, label: str, value: str) -> str:
    """A line of TOML."""
    labels = settings.node_selector | {label: value}
    pairs = ", ".join(f"{json.dumps(key)} = {json.dumps(each)}" for key, each in labels.items())
    return f"node_selector = {{ {pairs} }}"


def _mixed(cluster: Cluster, label: str, kinds: dict[str, list[str]]) -> Blocked:
    name, commonest_first = cluster.host.name, sorted(kinds, key=lambda v: (-len(kinds[v]), v))
    found = "; ".join(f"{value} ({first_few(kinds[value], 3)})" for value in commonest_first)
    selectors = [selector_with(cluster.settings, label, value) for value in commonest_first]
    return Blocked(
        f"The nodes of {name} differ, and an engine runs on only one kind: {found}.",
        "\n".join([f"Put one of these in [hosts.{name}.kubernetes]:", *selectors]),
    )


def _takes_builds(node: Resource, settings: PoolSettings) -> bool:
    has_gpu = (node["status"].get("capacity") or {}).get(GPU_RESOURCE, "0") != "0"
    taints = node["spec"].get("taints") or ()
    return has_gpu and not any(_keeps_away(taint, settings) for taint in taints)


def _keeps_away(taint: Resource, settings: PoolSettings) -> bool:
    # Kubernetes' own taints are temporary, and many clusters tolerate the GPU's by themselves.
    key, effect = taint["key"], taint["effect"]
    if effect == "PreferNoSchedule" or key == GPU_RESOURCE or key.startswith("node.kubernetes.io/"):
        return False
    return not any(
        (toleration.get("key") or key) == key
        and (toleration.get("effect") or effect) == effect
        and (
            toleration.get("operator") == "Exists"
            or toleration.get("value", "") == taint.get("value", "")
        )
        for toleration in settings.tolerations
    )
