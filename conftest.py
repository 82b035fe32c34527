import os

import pytest


def pytest_collection_modifyitems(items):
    if os.environ.get("TERCET_TEST_LONG", "0") in ("", "0"):
        for item in items:
            if item.get_closest_marker("long"):
                item.add_marker(pytest.mark.skip(reason="they take long; TERCET_TEST_LONG=1 runs them"))
