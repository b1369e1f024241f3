from tests.rigs.fixtures import *  # noqa: F403
