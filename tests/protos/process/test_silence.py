from moesaic.protos.process.silence import SilenceTimer


def ticks_until_expired(timer):
    ticks = 0
    while not timer.has_expired:
        timer.tick()
        ticks += 1
    return ticks


def test_the_limit_counts_from_the_last_sign_of_life():
    timer = SilenceTimer(limit_s=2, tick_s=0.5)
    assert ticks_until_expired(timer) == 5
    timer.hear()
    assert timer.silent_s == 0
    assert ticks_until_expired(timer) == 5


def test_only_a_changed_count_is_progress():
    timer = SilenceTimer(limit_s=2, tick_s=0.5)
    timer.note_progress(7)
    timer.tick()
    timer.note_progress(7)
    assert timer.silent_s == 0.5
    timer.note_progress(8)
    assert timer.silent_s == 0
