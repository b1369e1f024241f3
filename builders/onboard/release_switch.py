"""Switching `current`, judging the result, and going back.

From before the link moves until there is a verdict, state.json has the switch as `pending`.
"""

from contextlib import suppress
from typing import Any, List, Optional

from builders.onboard import release_files
from builders.onboard.disk import Json
from builders.onboard.layout import announce
from builders.onboard.release_application import Application, Failure, Refusal
from builders.onboard.release_layout import DeploymentFolder, now

MAX_HOLDS = 100
CUT_SHORT = "the step was cut short"
_DEVICE_REMEDY = "The fault is the device's, not the release's. Mend it, and run this again."


class Switch:
    def __init__(self, deployment: DeploymentFolder, application: Application, pending: Json):
        self._deployment, self._application = deployment, application
        self._pending = pending
        self._old, self._new = pending["old"], pending["new"]

    def run(self) -> None:
        """The caller has saved it as pending."""
        announce("switching")
        self._deployment.point_at(self._new)
        failure = self._application.restart() or self._application.await_health()
        if failure:
            self._update(failure=failure.text, never_ran=failure.never_ran)
            self._go_back()
        state, is_rollback = self._deployment.state(), self._pending["action"] == "rollback"
        holds = [hold for hold in state["holds"] if hold["id"] not in self._pending["lifts"]]
        if is_rollback:  # For an operator who has not upgraded, and so does not read the ledger.
            holds += self._hold(self._old, self._new, reason="was rolled back", in_ledger=True)
        self._finish(
            "rolled back" if is_rollback else "installed",
            self._pending["detail"],
            holds=holds[-MAX_HOLDS:],
            owner=self._pending.get("owner") or state["owner"],
            unhealthy=None,
        )

    def recover(self, excused: bool) -> None:
        """End a switch that was interrupted. With `excused`, the release is not suspected of it."""
        if not self._pending["failure"]:
            if self._deployment.current() != self._new:  # The link never moved.
                self._finish("abandoned", CUT_SHORT)
                self._discard_new()
                return
            if self._may_resume():
                self._update(resumed=True)
                self.run()
                return
            self._update(failure=CUT_SHORT)
        if excused:
            self._update(excused=True)
        self._go_back()

    def interrupt(self, cancelled: bool) -> None:
        """Go back on a signal. Unless `cancelled`, as in a shutdown, the verdict comes later."""
        if self._may_resume() and not (cancelled or self._pending["failure"]):
            return
        self._update(failure=self._pending["failure"] or CUT_SHORT)
        self._deployment.point_at(self._old)
        self._application.restart()
        if cancelled and self._pending["failure"] == CUT_SHORT:
            self._finish("abandoned", CUT_SHORT)
            self._discard_new()

    def _may_resume(self) -> bool:
        """What a rollback leaves is worse than what it goes to, so that gets one more try."""
        return self._pending["action"] == "rollback" and not self._pending.get("resumed")

    def _go_back(self) -> None:
        announce("switching back")
        self._deployment.point_at(self._old)
        failure, application = self._pending["failure"], self._application
        not_started = application.restart()
        unhealthy = application.await_health() if self._old else None
        if self._old and not_started and not (application.has_health or not_started.never_ran):
            unhealthy = not_started
        was_broken_by_it = bool(unhealthy and self._pending.get("was_healthy"))
        is_to_blame = self._is_to_blame(not_started, unhealthy, was_broken_by_it)
        holds = self._deployment.state()["holds"]
        if is_to_blame:
            why = (
                "was cut short as it started" if failure == CUT_SHORT else "failed its health check"
            )
            holds += self._hold(self._new, self._old, reason=why)
        self._finish(
            "abandoned" if failure == CUT_SHORT else "failed",
            failure,
            holds=holds[-MAX_HOLDS:],
            unhealthy=unhealthy and unhealthy.text,
        )
        self._discard_new()
        ending = "back on release {}".format(self._old) if self._old else "none is live"
        still = unhealthy or not_started
        if self._old and still:
            ending += ", where " + still.text
        reason = "{}; {}".format(failure, ending)
        if is_to_blame or was_broken_by_it:
            raise Refusal("rejected", reason)
        raise Refusal("inconclusive", reason, _DEVICE_REMEDY)

    def _is_to_blame(
        self, not_started: Optional[Failure], unhealthy: Optional[Failure], was_broken_by_it: bool
    ) -> bool:
        """Whether the new release caused the failure, given how the old one fares."""
        if self._pending["failure"] == CUT_SHORT:
            return not self._pending.get("excused")
        if not self._old:
            return not self._pending.get("never_ran")
        if not_started and not_started.never_ran:
            return False
        return was_broken_by_it or not (not_started or unhealthy)

    def _hold(self, held: str, other: Optional[str], **details: Any) -> List[Json]:
        """A hold lists what the release added, so that no later release deploys that."""
        record, before = self._deployment.release(held), self._deployment.release(other)
        if not record:
            return []
        old = list(before["engines"].values()) if before else []
        new = [e for e in record["engines"].values() if all(e["key"] != o["key"] for o in old)]
        networks = {e.get("network") for e in new} - {None, *(o.get("network") for o in old)}
        hold = {
            "id": record["id"],
            "release": record.get("release"),
            "fingerprint": record.get("fingerprint"),
            "keys": sorted(engine["key"] for engine in new),
            "networks": sorted(networks),
        }
        return [dict(hold, by=self._pending["by"], at=now(), **details)]

    def _update(self, **changes: Any) -> None:
        self._pending.update(changes)
        with suppress(OSError):  # A full disk must not keep it from going back.
            self._deployment.save(pending=self._pending)

    def _finish(self, event: str, detail: str, **changes: Any) -> None:
        self._deployment.note(event, self._new, self._pending["by"], detail)
        revision = self._deployment.state()["revision"] + 1
        self._deployment.save(pending=None, revision=revision, **changes)

    def _discard_new(self) -> None:
        if self._pending["action"] == "install":
            release_files.discard(self._deployment, self._new)
