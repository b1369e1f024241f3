from tests.building.conftest import board, project  # noqa: F401
