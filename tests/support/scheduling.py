"""Which tests share a worker, and which start first. `./test` has xdist follow both.

A server takes several CPU-seconds to start, and each worker has its own session fixtures and its
own cache. So the tests that use one server, or one real model, go to one worker.
"""

from collections import defaultdict

import pytest

#: A test joins the first group that has one of its fixtures, or a name that its file imports.
_GROUPS = {
    "shared servers": {
        *("tiny_server", "scripted_server", "drafting_server", "pieces_server"),
        *("minilm_server", "vision_server"),
    },
    "retrieval server": {"retrieval_server"},
    "narrow server": {"narrow_server"},
    "real model": {"smollm_server", "SMOLLM"},
}
#: A file with one of these takes long, however few its tests.
_SLOW = {"Server", "Triton", "Fleet", "Emulator"}


def schedule(items):
    """Marks each test with its group, and puts the longest work first, so that no worker idles."""
    fixtures_of_file, groups = defaultdict(set), defaultdict(list)
    for test in items:
        fixtures_of_file[test.module] |= _fixtures(test)
    for test in items:
        fixtures, in_file = _fixtures(test), vars(test.module).keys()
        if fixtures & in_file:  # Tests that may share a fixture of their file stay together.
            fixtures = fixtures_of_file[test.module]
        names = fixtures | in_file
        file = test.nodeid.partition("::")[0]
        group = next((group for group, signs in _GROUPS.items() if signs & names), file)
        test.add_marker(pytest.mark.xdist_group(group))
        groups[group].append(test)

    def length(group):
        tests = groups[group]
        return group in _GROUPS, not _SLOW.isdisjoint(vars(tests[0].module)), len(tests)

    order = sorted(groups, key=length, reverse=True)
    items[:] = [test for group in order for test in groups[group]]


def _fixtures(test):
    """A parameter may name one too."""
    parameters = test.callspec.params.values() if hasattr(test, "callspec") else ()
    return {*test.fixturenames, *(each for each in parameters if isinstance(each, str))}
