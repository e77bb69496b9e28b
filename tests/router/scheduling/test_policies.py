"""The pure policies: predicted lengths, the learned order and placement, and the degrees of a split."""

import random
from pathlib import Path
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.harness.queue_model import AGEING_S, Request, queue_times, step_s_for_load
from moesaic.protos.contracts.settings import DeploymentSettings
from moesaic.router.scheduling import lengths
from moesaic.router.scheduling.learned import MOST_DELAY, LearnedScheduler, Offer, priority_level_s
from moesaic.router.scheduling.lengths import Features, LengthPredictor
from moesaic.router.scheduling.split_degrees import choose_degrees
from moesaic.router.scheduling.worker_speed import WorkerSpeed

SHORT, LONG = Features("a", False, False, 4096, 100), Features("a", True, False, 4096, 100)


def offer(uncached=100, running=0, waiting=0, step_s=0.02, round_trip_s=0.001):
    speed = WorkerSpeed()
    speed.note_step(1, 1, step_s)
    speed.note_step(512, 1, 0.5)
    speed.note_round_trip(round_trip_s)
    return Offer(speed, uncached, running, waiting)


def teach(scheduler, length_of, count=200):
    rng = random.Random(0)
    for _ in range(count):
        features = rng.choice([SHORT, LONG])
        scheduler.place(key := object(), features, {"only": offer()}, 0, 1, AGEING_S)
        scheduler.end(key, length_of(features, rng))
    return scheduler


def trained():
    return teach(LearnedScheduler(), lambda features, rng: 500 if features.is_chat else 10)


def place(scheduler, features, offers):
    return scheduler.place(object(), features, offers, 1, 1, AGEING_S)


@pytest.mark.parametrize(
    "other", [{"tenant": "b"}, {"has_grammar": True}, {"max_tokens": 9000}, {"prompt_tokens": 140}, {"opening": b"x"}]
)
def test_each_feature_tells_two_kinds_of_answer_apart(other):
    predictor, first = LengthPredictor(), SHORT._replace(opening=b"first")
    for _ in range(100):
        predictor.observe(first, 10)
        predictor.observe(first._replace(**other), 1000)
    assert predictor.predict(first) < 50
    assert predictor.predict(first._replace(**other)) > 950


def test_a_prediction_follows_a_change_and_never_passes_the_limit():
    predictor = LengthPredictor()
    for tokens in [1000] * 1000 + [100] * 1000:
        predictor.observe(SHORT, tokens)
    assert predictor.predict(SHORT) == pytest.approx(100, rel=0.1)
    assert predictor.predict(SHORT._replace(max_tokens=7)) == 7


def test_clients_cannot_make_it_grow(monkeypatch):
    monkeypatch.setattr(lengths, "_MOST_CLASSES", 50)
    predictor = LengthPredictor()
    for number in range(1000):
        predictor.observe(SHORT._replace(opening=number.to_bytes(2)), 10)
    assert (len(predictor._means), round(predictor.predict(SHORT))) == (50, 10)


def test_it_delays_nothing_until_it_predicts_well_and_stops_when_it_no_longer_does():
    assert place(LearnedScheduler(), LONG, {"only": offer()}).delay_s == 0
    scheduler = trained()
    assert (
        place(scheduler, LONG, {"only": offer()}).delay_s > 5 * place(scheduler, SHORT, {"only": offer()}).delay_s > 0
    )
    teach(scheduler, lambda features, rng: rng.randrange(1, 500), count=400)
    assert (scheduler.is_trusted, place(scheduler, LONG, {"only": offer()}).delay_s) == (False, 0)


def test_an_answer_that_is_cut_short_teaches_nothing_and_leaves_nothing():
    scheduler = teach(LearnedScheduler(), lambda features, rng: None)
    assert not any([scheduler._open, scheduler._work, scheduler._lengths._means, scheduler.accuracy])


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(1, 1 << 30), st.floats(0.1, 100))
def test_no_cost_outweighs_a_level_of_priority(tokens, ageing_s):
    placed = trained().place(1, LONG._replace(prompt_tokens=tokens), {"only": offer(tokens)}, 0, 1, ageing_s)
    assert 0 < placed.delay_s <= priority_level_s("learned", ageing_s) - ageing_s
    assert priority_level_s("fair", ageing_s) == ageing_s


@pytest.mark.parametrize(
    "worse", [{"uncached": 3000}, {"running": 4, "waiting": 9}, {"step_s": 0.03}, {"round_trip_s": 0.05}], ids=str
)
def test_it_picks_the_worker_that_should_finish_soonest(worse):
    assert place(trained(), LONG, {"worse": offer(**worse), "better": offer()}).worker == "better"


def test_prompts_that_wait_for_the_prefill_pool_do_not_count_against_their_worker():
    def chosen(prefill):
        scheduler = trained()
        scheduler.place("long", SHORT, {"first": offer(50_000)._replace(prefill=prefill)}, -100, 1, AGEING_S)
        return place(scheduler, SHORT, {"first": offer(), "second": offer(300)}).worker

    assert (chosen(None), chosen(offer().speed)) == ("second", "first")


def test_a_burst_is_spread_although_one_worker_seems_a_little_faster():
    scheduler, offers = trained(), {"faster": offer(1), "slower": offer(1, step_s=0.022)}
    chosen = [place(scheduler, LONG, offers).worker for _ in range(40)]
    assert 15 <= chosen.count("slower") <= 20


def test_a_worker_that_was_once_slow_gets_another_try():
    scheduler, offers = trained(), {"busy": offer(running=1), "once slow": offer(step_s=0.1)}
    chosen = []
    for _ in range(100):
        chosen.append(scheduler.place("key", LONG, offers, 1, 1, AGEING_S).worker)
    assert (chosen[0], chosen[-1]) == ("busy", "once slow")


def test_the_time_of_a_step_is_learned_for_every_size():
    speed = WorkerSpeed()
    for sequences in [4, 30, 12, 21] * 50:
        speed.note_step(sequences, sequences, 0.02 + 0.003 * sequences)
    assert [speed.decode_step_s(own) for own in (1, 50)] == pytest.approx([0.023, 0.17], rel=0.05)


def test_a_cache_hit_is_worth_a_queue_only_while_the_queue_is_shorter_than_the_prompt():
    def chosen(waiting):
        return place(trained(), SHORT, {"cached": offer(0, 8, waiting), "idle": offer(20_000)}).worker

    assert (chosen(2), chosen(200)) == ("cached", "idle")


@pytest.mark.parametrize("seed", range(2))
def test_in_a_simulated_queue_it_shortens_the_mean_and_starves_nobody(seed):
    rng, now_s, requests = random.Random(seed), 0.0, []
    for _ in range(3000):
        is_chat = rng.random() < 0.3
        now_s += rng.expovariate(5)
        requests.append(Request(now_s, is_chat, 100, 1 + int(rng.expovariate(1 / (400 if is_chat else 20)))))
    step_s = step_s_for_load(requests, 4, 0.9)
    fair, learned = (queue_times(requests, policy, 2, 2, step_s) for policy in ("fair", "learned"))
    assert fmean(learned) < 0.7 * fmean(fair)
    assert max(learned) < max(fair) + MOST_DELAY * AGEING_S


@settings(derandomize=True)
@given(st.integers(1, 8), st.integers(1, 16), st.integers(0, 100_000), st.integers(0, 100_000), st.integers(0, 9))
def test_degrees_keep_to_the_limit_the_idle_siblings_and_the_heads(most, heads, uncached, cached, idle):
    deployment = DeploymentSettings("", "", Path(), 1, 1, separable_heads=heads, split=most)
    by_tokens, by_heads = choose_degrees(deployment, uncached, uncached + cached, idle)
    assert 1 <= min(by_tokens, by_heads) <= max(by_tokens, by_heads) <= min(most, 1 + idle)
    assert not heads % by_heads
    assert (by_tokens > 1) == (uncached >= 512 and most > 1 and idle > 0)
    assert by_heads == 1 or uncached + cached >= 4096 * by_heads
