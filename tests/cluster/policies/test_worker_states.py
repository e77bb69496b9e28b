from hypothesis import given
from hypothesis import strategies as st

from moesaic.cluster.policies.worker_states import TRANSITIONS, Event, ReplacementPause, State, resize


def test_a_standby_steps_in_for_a_suspect():
    states = {"frozen": State.READY, "cut off": State.STANDBY, "well": State.STANDBY}
    events, _ = resize(states, 1, 2, may_shrink=False, suspects={"frozen", "cut off"})
    assert events == {"well": Event.NEEDED}


def test_only_a_loss_stops_a_worker_that_may_have_work():
    for state in (State.READY, State.DRAINING):
        assert [event for event, after in TRANSITIONS[state].items() if after is State.STOPPING] == [Event.LOST]


@given(st.lists(st.sampled_from(list(TRANSITIONS)), max_size=8), st.integers(1, 5), st.integers(0, 2))
def test_any_pool_reaches_its_size_and_nothing_shrinks_while_it_may_not(first, wanted, standby):
    states = {f"w{index}": state for index, state in enumerate(first)}
    assert Event.NOT_NEEDED not in resize(states, wanted, standby, may_shrink=False)[0].values()
    started = 0
    for _ in range(3):
        events, missing = resize(states, wanted, standby, may_shrink=True)
        states |= {name: TRANSITIONS[states[name]][event] for name, event in events.items()}
        states |= {f"n{started + number}": State.STARTING for number in range(missing)}
        started += missing
        kept = {name: state for name, state in states.items() if state is not State.STOPPING}
        states = {name: State.READY if state is State.READY else State.STANDBY for name, state in kept.items()}
    assert sorted(states.values()) == [State.READY] * wanted + [State.STANDBY] * standby
    assert started == max(wanted + standby - len(first), 0)


def test_replacements_that_keep_failing_come_ever_more_slowly():
    pause = ReplacementPause()
    pauses = [pause.after(served_s) for served_s in [60, *[0] * 8, 60, 0]]
    assert pauses == [0, 0.5, 1, 2, 4, 8, 16, 30, 30, 0, 0.5]
