import signal

import pytest

# A shell starts background jobs with SIGINT ignored, which the commands under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def orchestrate_home(tmp_path_factory, monkeypatch):
    """Keep each test away from the user's own store and registry."""
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("ORCHESTRATE_HOME", str(home))
    monkeypatch.setenv("ORCHESTRATE_LOCKS", str(home / "locks"))
    for name in ("ORCHESTRATE_REGISTRY", "ORCHESTRATE_REGISTRY_READ_ONLY"):
        monkeypatch.delenv(name, raising=False)
    return home
