"""A real one-node Kubernetes with a registry on its node, in namespaces of its own.

This machine reaches the node over one veth pair. Everything ends with the process that holds the
namespaces, which ends with the test run.
"""

import json
import os
import random
import secrets
import shutil
import subprocess
import tarfile
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from orchestrator.files import sha256_of
from tests.rigs.registry import Distribution
from tests.support.data import ROOT
from tests.support.jobs import eventually
from tests.support.requirements import require

PROGRAMS = ("kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet", "kubectl")
PROGRAMS += ("etcd", "containerd", "ctr", "runc", "ip", "nsenter", "unshare", "busybox")
CNI = Path("/usr/lib/cni")
NODE = "node-1"
PAUSE = "tests.invalid/pause:1"
HOLD = "mount -t tmpfs run /run && mount -t tmpfs log /var/log && echo ready && cat; :"


class Kubernetes:
    def __init__(self, gpus=2):
        self._gpus, self._servers = gpus, []

    def __enter__(self):
        missing = [name for name in PROGRAMS if not shutil.which(name)]
        require(not missing, f"{', '.join(missing)}, to start Kubernetes")
        require((CNI / "ptp").exists(), "containernetworking-plugins")
        require(os.geteuid() == 0, "root, to start Kubernetes")
        with ExitStack() as stack:
            # Not under pytest's folder, which is too long for a socket's path.
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kube-")))
            stack.callback(self._stop)
            self._make_namespaces()
            registry = Distribution(self.folder / "registry", self.address, self._inside)
            self.registry = stack.enter_context(registry)
            self._start_servers()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def kubectl(self, *arguments, check=True, stdin=None):
        argv = ["kubectl", f"--kubeconfig={self.admin}", f"--cache-dir={self.folder}/kubectl"]
        done = subprocess.run(
            [*argv, *map(str, arguments)], input=stdin, capture_output=True, text=True
        )
        assert not (check and done.returncode), done.stderr
        return done.stdout

    def items(self, kind, namespace):
        return json.loads(self.kubectl("get", kind, "-n", namespace, "-ojson"))["items"]

    def create(self, *resources):
        listing = {"apiVersion": "v1", "kind": "List", "items": resources}
        self.kubectl("create", "-f-", stdin=json.dumps(listing))

    def set_status(self, node, status):
        patch = json.dumps({"status": status})
        self.kubectl("patch", "node", node, "--subresource=status", "--type=merge", "-p", patch)

    def add_namespace(self, name):
        """One that allows only restricted pods. Return the kubeconfig of the shipped Role."""
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.create(
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}},
            {
                "apiVersion": "v1",
                "kind": "Secret",
                "metadata": {"name": "login", "namespace": name},
                "type": "kubernetes.io/dockerconfigjson",
                "stringData": {".dockerconfigjson": self.registry.docker_config},
            },
        )
        self.kubectl("apply", "-n", name, "-f", ROOT / "examples/kubernetes/role.yaml")
        eventually(lambda: self.kubectl("get", "serviceaccount/default", "-n", name, check=False))
        token = self.kubectl("create", "token", "orchestrate", "-n", name)
        return self._kubeconfig(name, token.strip())

    def _make_namespaces(self):
        namespaces = ["--net", "--mount", "--pid"]
        self._holder = subprocess.Popen(
            ["unshare", *namespaces, "--fork", "--mount-proc", "--kill-child", "bash", "-c", HOLD],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        require(self._holder.stdout.readline(), "the right to make namespaces")
        pid = self._holder.pid
        [init] = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        self._everywhere = ["nsenter", f"--target={init}", *namespaces, "env", "-C", self.folder]
        self._inside = ["nsenter", f"--target={init}", "--net"]
        # From the range that is reserved for tests of network devices.
        subnet = f"198.18.{random.SystemRandom().randrange(256)}"
        self.address, link = f"{subnet}.2", f"kube{pid}"
        for prefix, command in (
            ([], f"link add {link} type veth peer name eth0 netns {init}"),
            ([], f"address add {subnet}.1/30 dev {link}"),
            ([], f"link set {link} up"),
            (self._inside, f"address add {self.address}/30 dev eth0"),
            (self._inside, "link set eth0 up"),
            (self._inside, "link set lo up"),
        ):
            subprocess.run([*prefix, "ip", *command.split()], check=True)

    def _start_servers(self):
        folder, token = self.folder, secrets.token_hex(16)
        self.admin = self._kubeconfig("default", token)
        (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        form = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL
        key = rsa.generate_private_key(65537, 2048)
        (folder / "signing.key").write_bytes(key.private_bytes(*form, serialization.NoEncryption()))
        self._start("etcd", data_dir="etcd", unsafe_no_fsync="true")
        self._start(
            "kube-apiserver",
            etcd_servers="http://127.0.0.1:2379",
            advertise_address=self.address,
            cert_dir="certs",
            authorization_mode="RBAC",
            token_auth_file="tokens.csv",
            service_cluster_ip_range="10.96.0.0/24",
            service_account_issuer="tests",
            service_account_key_file="signing.key",
            service_account_signing_key_file="signing.key",
            kubelet_preferred_address_types="InternalIP",
        )
        self._start_containerd()
        self._await("get", "--raw=/readyz")
        common = {"kubeconfig": self.admin, "leader_elect": "false", "secure_port": 0}
        self._start("kube-scheduler", **common)
        self._start(
            "kube-controller-manager",
            **common,
            root_ca_file="certs/apiserver.crt",
            service_account_private_key_file="signing.key",
        )
        self._start_kubelet()
        self._await("wait", f"node/{NODE}", "--for=condition=Ready", "--timeout=1s")
        gpus = {"nvidia.com/gpu": str(self._gpus)}
        self.set_status(NODE, {"capacity": gpus, "allocatable": gpus})

    def _start_containerd(self):
        folder = self.folder
        ipam = {"type": "host-local", "subnet": "10.244.0.0/24", "dataDir": str(folder / "leases")}
        plugin = {"type": "ptp", "ipam": ipam | {"routes": [{"dst": f"{self.address}/32"}]}}
        (folder / "cni").mkdir()
        network = {"cniVersion": "0.4.0", "name": "pods", "plugins": [plugin]}
        (folder / "cni" / "pods.conflist").write_text(json.dumps(network))
        (folder / "containerd.toml").write_text(
            f'version = 2\nroot = "{folder}/containerd"\n'
            '[plugins."io.containerd.grpc.v1.cri"]\n'
            f'sandbox_image = "{PAUSE}"\nrestrict_oom_score_adj = true\n'
            f'cni = {{ bin_dir = "{CNI}", conf_dir = "{folder}/cni" }}\n'
        )
        self._start("containerd", config="containerd.toml")
        with tarfile.open(folder / "layer.tar", "w", dereference=True) as layer:
            layer.add(shutil.which("busybox"), "sleep")
        config = {
            "os": "linux",
            "architecture": "amd64",
            "config": {"Entrypoint": ["/sleep", "inf"], "User": "65535"},
            "rootfs": {"type": "layers", "diff_ids": [f"sha256:{sha256_of(folder / 'layer.tar')}"]},
        }
        index = [{"Config": "config.json", "RepoTags": [PAUSE], "Layers": ["layer.tar"]}]
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "manifest.json").write_text(json.dumps(index))
        with tarfile.open(folder / "pause.tar", "w") as image:
            for name in ("layer.tar", "config.json", "manifest.json"):
                image.add(folder / name, name)
        load = [*self._everywhere, "ctr", "--namespace=k8s.io", "images", "import", "pause.tar"]
        eventually(lambda: not subprocess.run(load, capture_output=True).returncode)

    def _start_kubelet(self):
        config = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "cgroupsPerQOS": False,
            "enforceNodeAllocatable": [],
            "evictionHard": {"nodefs.available": "0%"},
            "failCgroupV1": False,
            "failSwapOn": False,
            "imageGCHighThresholdPercent": 100,
            "makeIPTablesUtilChains": False,
            "resolvConf": "",
        }
        (self.folder / "kubelet.json").write_text(json.dumps(config))
        self._start(
            "kubelet",
            config="kubelet.json",
            kubeconfig=self.admin,
            root_dir=self.folder / "kubelet",
            cert_dir="kubelet-certs",
            hostname_override=NODE,
            node_ip=self.address,
        )

    def _kubeconfig(self, namespace, token):
        authority = str(self.folder / "certs" / "apiserver.crt")
        cluster = {"server": f"https://{self.address}:6443", "certificate-authority": authority}
        context = {"cluster": "tests", "user": "tests", "namespace": namespace}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "tests",
            "clusters": [{"name": "tests", "cluster": cluster}],
            "users": [{"name": "tests", "user": {"token": token}}],
            "contexts": [{"name": "tests", "context": context}],
        }
        (path := self.folder / f"{namespace}.kubeconfig").write_text(json.dumps(config))
        return path

    def _start(self, program, **flags):
        words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        env = {"PATH": os.environ["PATH"], "SSL_CERT_FILE": str(self.registry.ca)}
        with (self.folder / f"{program}.log").open("w") as log:
            argv = [*self._everywhere, program, *words]
            self._servers.append(subprocess.Popen(argv, env=env, stdout=log, stderr=log))

    def _await(self, *arguments):
        give_up = time.monotonic() + 120
        while not self.kubectl(*arguments, check=False):
            is_hopeful = time.monotonic() < give_up and all(s.poll() is None for s in self._servers)
            logs = (f"{log.name}: {log.read_text()[-500:]}" for log in self.folder.glob("*.log"))
            require(is_hopeful, "servers that start here:\n" + "\n".join(logs))
            time.sleep(0.3)

    def _stop(self):
        self._holder.communicate()
        for server in self._servers:
            server.wait()
