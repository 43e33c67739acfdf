import inspect

from tests import util  # It sets up the devices.


def pytest_collection_modifyitems(items):
    """`make test-fast` runs only the first case of each parameterized test."""
    if util.IS_FAST:
        first_cases = {}
        for item in items:
            first_cases.setdefault((item.cls, inspect.unwrap(item.function)), item)
        items[:] = first_cases.values()
