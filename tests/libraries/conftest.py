import pytest


def pytest_collection_modifyitems(items):
    """The libraries' warnings are theirs. One from this package is still an error."""
    for item in items:
        item.add_marker(pytest.mark.filterwarnings("ignore", "error:::lightning_snapshot"))
