"""The calls to a cluster's API server, and its refusals as errors with a remedy."""

import json
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from urllib3.exceptions import HTTPError

from orchestrator.config.hosts import Host
from orchestrator.errors import Blocked, InputError, OrchestrateError, Unreachable
from orchestrator.text import printable

RIGHTS = {
    "jobs": ("create", "get", "list", "patch", "delete"),
    "pods": ("list",),
    "pods/log": ("get",),
    "events": ("list",),
}
"""What examples/kubernetes/role.yaml grants."""
TIMEOUT_SECONDS = (10, 30)
"""To connect, and between bytes."""
RETRY_SECONDS = (0.2, 1, 3)
_SERVICE_ACCOUNT_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")

Resource = dict[str, Any]
"""An object as the API server's JSON has it."""


class ApiDown(Unreachable):
    """The API server did not answer, which may pass."""


class _Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        self.status, self.message = status, message


class Cluster:
    """One pool's namespace. Thread-safe."""

    def __init__(self, host: Host, shut_down: threading.Event) -> None:
        assert host.kubernetes
        self.host, self.settings, self._shut_down = host, host.kubernetes, shut_down
        try:
            from kubernetes import client
        except ImportError:
            raise Blocked(
                f"{host.name} is a Kubernetes pool, and the client library is not installed.",
                "In orchestrate's source folder, run: pip install '.[kubernetes]'",
            ) from None
        configuration = client.Configuration()
        own_namespace = _load_credentials(host, configuration)
        configuration.retries = 0
        self.server: str = configuration.host
        self.namespace = self.settings.namespace or own_namespace or "default"
        self._api = client.ApiClient(configuration)
        self._batch, self._core = client.BatchV1Api(self._api), client.CoreV1Api(self._api)
        self._api_exception: Any = client.ApiException

    def pause(self, seconds: float) -> None:
        if self._shut_down.wait(seconds):
            raise Unreachable(f"The connection to {self.host.name} was closed.")

    def job(self, name: str) -> Resource | None:
        return self._call(self._batch.read_namespaced_job, name=name, ignore=(404,))

    def jobs(self, labels: str) -> list[Resource]:
        return self._items(self._batch.list_namespaced_job, label_selector=labels)

    def create_job(self, job: Resource, *, dry_run: bool = False) -> None:
        """Do nothing if one of that name exists."""
        checks: dict[str, Any] = {
            "field_validation": "Strict",
            "dry_run": "All" if dry_run else None,
        }
        self._call(self._batch.create_namespaced_job, body=job, ignore=(409,), **checks)

    def patch_job(self, job: Resource, change: Resource) -> None:
        # A list is a JSON patch in every version of the library.
        patch = [{"op": "test", "path": "/metadata/uid", "value": job["metadata"]["uid"]}]
        patch += [{"op": "add", "path": path, "value": value} for path, value in change.items()]
        name = job["metadata"]["name"]
        self._call(self._batch.patch_namespaced_job, name=name, body=patch, ignore=(404, 422))

    def delete_job(self, job: Resource) -> None:
        """With its pod. Another Job that has since taken its name is left."""
        options: Resource = {"propagationPolicy": "Background"}
        if uid := job["metadata"].get("uid"):
            options["preconditions"] = {"uid": uid}
        name = job["metadata"]["name"]
        self._call(self._batch.delete_namespaced_job, name=name, body=options, ignore=(404, 409))

    def pods(self, labels: str) -> list[Resource]:
        return self._items(self._core.list_namespaced_pod, label_selector=labels)

    def events(self, about: Resource) -> list[Resource]:
        """Oldest first."""
        fields = f"involvedObject.uid={about['metadata']['uid']}"
        events = self._items(self._core.list_namespaced_event, field_selector=fields)
        return sorted(events, key=lambda event: event.get("lastTimestamp") or "")

    def log(self, pod: Resource, *, follow: bool = False) -> Iterator[str]:
        """Its lines so far, or those until it ends. The stream may break off at any time."""
        unfinished = b""
        try:
            read = self._core.read_namespaced_pod_log
            name = pod["metadata"]["name"]
            with self._send(read, name=name, namespace=self.namespace, follow=follow) as response:
                for chunk in response.stream():
                    *lines, unfinished = (unfinished + chunk).split(b"\n")
                    yield from (line.decode(errors="replace") for line in lines)
        except (ApiDown, HTTPError):
            return
        except _Refusal as refusal:
            if refusal.status in (401, 403):
                raise self._explain(refusal) from None

    def nodes(self) -> list[Resource] | None:
        """Those of the selector, or `None` without the right, which no Role can grant."""
        labels = ",".join(f"{key}={value}" for key, value in self.settings.node_selector.items())
        found = self._request(self._core.list_node, (403,), label_selector=labels)
        return None if found is None else list(found["items"])

    def missing_rights(self) -> list[str]:
        from kubernetes import client

        review = client.AuthorizationV1Api(self._api).create_self_subject_access_review
        missing = []
        for name, verb in ((name, verb) for name, verbs in RIGHTS.items() for verb in verbs):
            resource, _, part = name.partition("/")
            asked = {"namespace": self.namespace, "verb": verb, "resource": resource}
            asked |= {"subresource": part, "group": "batch" if resource == "jobs" else ""}
            answer = self._request(review, (403,), body={"spec": {"resourceAttributes": asked}})
            if answer and not answer["status"]["allowed"]:
                missing.append(f"{verb} {name}")
        return missing

    def lacks(self, rights: list[str]) -> Blocked:
        return Blocked(
            f"This account may not {', '.join(rights)} in the namespace {self.namespace}.",
            "Have an administrator bind it to the Role of examples/kubernetes/role.yaml: "
            f"kubectl apply --namespace {self.namespace} --filename role.yaml",
        )

    def _items(self, method: Callable[..., Any], **arguments: Any) -> list[Resource]:
        return list((self._call(method, **arguments) or {}).get("items") or ())

    def _call(
        self, method: Callable[..., Any], ignore: tuple[int, ...] = (), **arguments: Any
    ) -> Resource | None:
        return self._request(method, ignore, namespace=self.namespace, **arguments)

    def _request(
        self, method: Callable[..., Any], ignore: tuple[int, ...], **arguments: Any
    ) -> Resource | None:
        """`None` for a status in `ignore`. Every call here is safe to repeat."""
        pauses = iter(RETRY_SECONDS)
        while True:
            try:
                return self._read(method, **arguments)
            except _Refusal as refusal:
                if refusal.status in ignore:
                    return None
                raise self._explain(refusal) from None
            except ApiDown:
                if (seconds := next(pauses, None)) is None:
                    raise
                time.sleep(seconds)

    def _read(self, method: Callable[..., Any], **arguments: Any) -> Resource:
        try:
            return dict(json.loads(self._send(method, **arguments).data))
        except (HTTPError, ValueError) as error:
            raise self._down(error) from None

    def _send(self, method: Callable[..., Any], **arguments: Any) -> Any:
        self.pause(0)
        try:
            return method(_preload_content=False, _request_timeout=TIMEOUT_SECONDS, **arguments)
        except HTTPError as error:
            raise self._down(getattr(error, "reason", None) or error) from None
        except ValidationError as error:  # Later versions of the library check a body themselves.
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"]))
            raise _Refusal(HTTPStatus.BAD_REQUEST, f"{place}: {first['msg']}") from None
        except ValueError:  # Its text quotes the header that has the token.
            raise Blocked(
                f"The credentials for the cluster of {self.host.name} cannot be sent.",
                "Remove any line break from the token in the kubeconfig.",
            ) from None
        except self._api_exception as error:
            message = error.reason
            with suppress(ValueError, KeyError, TypeError):
                message = json.loads(error.body)["message"]
            if not error.status or error.status == 429 or error.status >= 500:
                raise self._down(message) from None
            raise _Refusal(error.status, printable(str(message))) from None

    def _down(self, why: object) -> ApiDown:
        reason = re.sub(r"^(<.*?>|\w+\(.*?\)): ", "", str(why))  # urllib3 names its connection.
        return ApiDown(
            f"The cluster of {self.host.name}, at {self.server}, did not answer: "
            f"{printable(reason)[:300]}",
            "Check that `kubectl get jobs` works with the same context.",
        )

    def _explain(self, refusal: _Refusal) -> OrchestrateError:
        table = f"`kubernetes` under [hosts.{self.host.name}]"
        cause = f"The cluster of {self.host.name} refused: {refusal.message}"
        # The library goes on with no login when a credential plugin fails.
        if refusal.status == HTTPStatus.UNAUTHORIZED or "system:anonymous" in refusal.message:
            return Unreachable(cause, "Log in to it again, until `kubectl get jobs` works.")
        if "exceeded quota" in refusal.message:
            return Blocked(cause, "Let other Jobs end, or raise the namespace's ResourceQuota.")
        if refusal.status == HTTPStatus.FORBIDDEN:
            if missing := self.missing_rights():
                return self.lacks(missing)
            return Blocked(cause, f"Ask its administrator, or change {table}.")
        return InputError(cause, f"Check {table}.")


def _load_credentials(host: Host, configuration: Any) -> str | None:
    """From the kubeconfig, else a pod's service account. Return the namespace that they name."""
    from kubernetes import config

    assert host.kubernetes
    chosen, files = host.kubernetes.context, os.environ.get("KUBECONFIG") or "~/.kube/config"
    has_file = any(os.path.exists(os.path.expanduser(file)) for file in files.split(os.pathsep))
    try:
        if not has_file and "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(client_configuration=configuration)
            return _SERVICE_ACCOUNT_NAMESPACE.read_text().strip()
        merged = config.kube_config.KubeConfigMerger(files)
        if merged.config is None:
            raise config.ConfigException(f"{files} is missing or empty")
        loader = config.kube_config.KubeConfigLoader(
            merged.config, chosen, config_persister=merged.save_changes, config_base_path=None
        )
        loader.load_and_set(configuration)
        namespace: str | None = loader.current_context["context"].get("namespace")
        return namespace
    except Exception as error:  # Of many kinds, from YAML and plugins, that may quote a token.
        is_safe = isinstance(error, config.ConfigException | OSError)
        why = str(error).partition(" in {")[0] if is_safe else f"{files} cannot be read"
        raise Blocked(
            f"There are no credentials for the cluster of {host.name}: {printable(why)[:300]}.",
            "Set KUBECONFIG, and give `context` a name from `kubectl config get-contexts`.",
        ) from None
