import pytest


@pytest.fixture(scope="module")
def repo(project):
    """A workspace beside the module's own `project`."""
    with project.workspace() as repo:
        yield repo
