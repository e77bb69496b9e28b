from moesaic.protos.process.back_off import BackOff


def test_pauses_double_up_to_the_longest_until_a_reset():
    back_off = BackOff(first_s=0.5, longest_s=3)
    assert [back_off.next_pause_s() for _ in range(5)] == [0.5, 1, 2, 3, 3]
    back_off.reset()
    assert back_off.next_pause_s() == 0.5
