"""A pytest plugin for wide tables: `make test` samples their cases, and `make test-all` runs all.

`@pytest.mark.sweep(every=3)` keeps the first case and every third after it. With a table of two
axes, choose a step that shares no factor with the inner axis, so that both vary.

`@pytest.mark.extended` leaves a whole test to `make test-all`.
"""

from collections import Counter


def pytest_addoption(parser):
    parser.addoption("--all-cases", action="store_true", help="run every case of each sweep")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--all-cases"):
        return
    seen, kept, left_out = Counter(), [], []
    for item in items:
        marker = item.get_closest_marker("sweep")
        if item.get_closest_marker("extended"):
            left_out.append(item)
        elif marker is None or seen[item.function] % marker.kwargs["every"] == 0:
            kept.append(item)
        else:
            left_out.append(item)
        if marker:
            seen[item.function] += 1
    config.hook.pytest_deselected(items=left_out)
    items[:] = kept
