import pytest

from orchestrator.fleet import refresh
from tests.rigs.fleet import XAVIER, Fleet, statuses


@pytest.fixture(scope="session")
def deployed_pair(tmp_path_factory):
    with (
        Fleet(tmp_path_factory.mktemp("flëet"), {"gate-1": XAVIER, "gate-2": XAVIER}) as fleet,
        pytest.MonkeyPatch.context() as patch,
    ):
        fleet.activate(patch)
        fleet.old = fleet.train(seed=0)
        fleet.declare()
        assert statuses(refresh()) == ["updated", "updated"]
        fleet.save()
        patch.undo()
        yield fleet


@pytest.fixture
def pair(deployed_pair, monkeypatch):
    """Two boards on release 1, of the weights `.old`. The project has moved on to `.new`."""
    deployed_pair.new = deployed_pair.retrained(monkeypatch, seed=1)
    return deployed_pair
