from collections import Counter

import pytest

from moesaic.workers.attention.execution.micro_batches import MicroBatchPolicy, Timing


def choices(policy, tokens, totals_s, waited_s, experts_s, steps=200):
    chosen = Counter()
    for _ in range(steps):
        chosen[count := policy.choose(tokens)] += 1
        policy.record(tokens, count, Timing(totals_s[count - 1], waited_s, experts_s))
    return chosen


@pytest.mark.parametrize(("totals_s", "best"), [((10, 13, 16, 19), 1), ((10, 7, 6, 6.5), 3), ((10, 8, 7, 6), 4)])
def test_the_fastest_count_takes_nearly_all_steps(totals_s, best):
    assert choices(MicroBatchPolicy(4, shares_cores=False), 64, totals_s, waited_s=8, experts_s=3)[best] >= 194


def test_sizes_are_judged_apart_and_a_changed_link_is_noticed():
    policy = MicroBatchPolicy(4, shares_cores=False)
    assert choices(policy, 512, (10, 6, 7, 8), 8, 3).most_common(1)[0][0] == 2
    assert choices(policy, 8, (1, 2, 3, 4), 0.8, 0.3).most_common(1)[0][0] == 1
    choices(policy, 512, (5, 6, 7, 8), 3, 3, steps=1500)
    assert choices(policy, 512, (5, 6, 7, 8), 3, 3).most_common(1)[0][0] == 1


def test_with_nothing_to_hide_no_cut_is_even_tried():
    assert set(choices(MicroBatchPolicy(4, shares_cores=True), 64, (10, 1, 1, 1), waited_s=7, experts_s=6.8)) == {1}
    assert set(choices(MicroBatchPolicy(4, shares_cores=False), 1, (10, 1, 1, 1), waited_s=7, experts_s=3)) == {1}
