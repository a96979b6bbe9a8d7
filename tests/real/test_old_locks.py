"""`torchld fix` on old locks of uv and Poetry. Its commands are pasted, synced and imported."""

from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import old_lock_trials, tools
from harness.old_lock_trials import FIXED, GREEN_BUT_FAILS, HOME, NEEDLESS
from harness.old_locks import CASES

pytestmark = pytest.mark.exhaustive


@pytest.fixture(scope="module")
def trials(request):
    """The selected cases by name, or all if none is selected. Two of them run at a time."""
    items = (item for item in request.session.items if item.path == request.path)
    chosen = [item.callspec.params["case"] for item in items if hasattr(item, "callspec")]
    tools.development_python()  # Once, before the threads need it.
    pool = ThreadPoolExecutor(2)
    yield {case.name: pool.submit(old_lock_trials.trial, case) for case in chosen or CASES}
    pool.shutdown(cancel_futures=True)


def test_there_are_enough_locks():
    counts = Counter(case.tool for case in CASES)
    assert counts["uv"] >= 100 and counts["poetry"] >= 20


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(case, trials):
    outcome, evidence = trials[case.name].result()
    message = f"{outcome}: {evidence}\nSee {HOME / 'runs' / case.name}"
    assert outcome not in (GREEN_BUT_FAILS, NEEDLESS), message
    if outcome != FIXED:
        pytest.xfail(message)  # `test_thresholds` allows one in twenty.


def test_thresholds(trials, record_property):
    """It also puts the counts by tool and by kind of break into pytest's summary."""
    names = defaultdict(list)
    for case in (case for case in CASES if case.name in trials):
        outcome, _ = trials[case.name].result()
        names[outcome].append(case.name)
        record_property("corpus", f"old {case.lock} | all | {outcome}")
        record_property("corpus", f"old {case.lock} | {case.fault.kind} | {outcome}")
    assert not names[GREEN_BUT_FAILS]
    assert not names[NEEDLESS]
    assert len(names[FIXED]) >= 0.95 * len(trials)
