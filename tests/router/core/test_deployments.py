"""A router with several deployments, each of which is a script that answers with a letter of its own."""

import json
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moesaic.protos.contracts.settings import DeploymentSettings, FallbackSettings, Traffic
from moesaic.protos.errors import InvalidRequestError, UnavailableError
from moesaic.router.messages.served_models import ServedModel, find_model, key_of_body
from tests.support.clusters import wait_for
from tests.support.scripted import MODEL, VOCAB_SIZE, Script, ScriptedCluster

OLD, NEW, SMALL = f"{MODEL}@1", f"{MODEL}@2", "small 猫@3"
CHAT = [{"role": "user", "content": "Hello"}]
BODIES = {
    "chat/completions": {"messages": CHAT, "max_tokens": 1},
    "completions": {"prompt": "a", "max_tokens": 1},
    "responses": {"input": "Hello", "max_output_tokens": 1},
    "messages": {"messages": CHAT, "max_tokens": 1},
}


def set_shares(cluster, shares):
    cluster.router.set_traffic([Traffic(own, own.rpartition("@")[0], share) for own, share in shares.items()])


@pytest.fixture
def cluster(tiny):
    with ScriptedCluster(tiny, router={"fallback": FallbackSettings(model="small 猫")}) as cluster:
        for name, number, context in ((MODEL, 2, 4096), ("small 猫", 3, 64)):
            settings = DeploymentSettings(name, name, tiny, VOCAB_SIZE, context, number=number)
            cluster.router.add_deployment(settings)
            cluster.owners[f"attention-{number - 1}"] = settings.id
            cluster.add_worker(script=Script())
        for number, script in enumerate(cluster.scripts):
            script.tokens = [71 + number] * 50
        set_shares(cluster, {NEW: 0.25, OLD: 0.75, SMALL: 1})
        yield cluster


def post(cluster, route, **fields):
    body = json.dumps({"model": MODEL} | BODIES[route] | fields).encode()
    request = urllib.request.Request(f"{cluster.url}/v1/{route}", body, {"content-type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return response.headers["x-moesaic-deployment"], response.read()


def answered_by(cluster, prompt="a", **options):
    reply = cluster.client.generate(prompt, max_tokens=1, **options)
    assert list(reply.token_ids) == [70 + int(reply.deployment[-1])]
    return reply.deployment


def take_out_of_service(cluster, *workers):
    in_service = [name for name in cluster.addresses if name not in workers]
    cluster.router.set_workers(cluster.addresses, in_service, {}, cluster.owners)


def test_a_name_is_split_and_an_id_is_not(cluster):
    assert {answered_by(cluster) for _ in range(100)} == {OLD, NEW}
    assert [answered_by(cluster, model=own) for own in (OLD, NEW, "small 猫")] == [OLD, NEW, SMALL]
    described = cluster.client.describe()
    assert (described.deployment, list(described.models)) == (OLD, [MODEL, "small 猫"])
    assert [own.id for own in cluster.openai().models.list()] == [MODEL, "small 猫"]
    with pytest.raises(InvalidRequestError, match="serves 'scripted', 'small 猫', not 'other'"):
        answered_by(cluster, model="other")


@pytest.mark.parametrize("route", BODIES)
@pytest.mark.parametrize("stream", [False, True])
def test_every_route_says_which_deployment_answered_and_a_user_has_the_same_everywhere(cluster, route, stream):
    for user in map(str, range(8)):
        named = {"metadata": {"user_id": user}} if route == "messages" else {"user": user}
        assert post(cluster, route, stream=stream, **named)[0] == answered_by(cluster, user=user)
    assert post(cluster, route, model=SMALL)[0] == "small%20%E7%8C%AB@3"


def test_a_conversation_stays_with_its_deployment(cluster):
    for opening in map(str, range(12)):
        first, content = post(cluster, "responses", input=opening)
        assert post(cluster, "responses", previous_response_id=json.loads(content)["id"])[0] == first
        messages = [{"role": "user", "content": opening}, {"role": "assistant", "content": "a"}, *CHAT]
        assert answered_by(cluster, messages) == post(cluster, "messages", messages=messages)[0] == first


def test_a_stream_ends_on_the_deployment_that_it_began_on(cluster):
    cluster.scripts[0].hold()
    with ThreadPoolExecutor() as threads, ExitStack() as held:
        held.callback(cluster.scripts[0].release)
        stream = threads.submit(cluster.client.generate, "a", model=OLD, max_tokens=50)
        wait_for(lambda: cluster.router.poll().open_jobs["attention-0"])
        set_shares(cluster, {NEW: 1, OLD: 0, SMALL: 1})
        assert {answered_by(cluster) for _ in range(10)} == {NEW}
        with pytest.raises(InvalidRequestError, match=f"not '{OLD}'"):
            answered_by(cluster, model=OLD)
        assert cluster.router.poll().deployments[OLD].open_requests == 1
        cluster.scripts[0].release()
        assert list(stream.result().token_ids) == [71] * 50
    wait_for(lambda: not cluster.router.poll().deployments[OLD].open_requests)
    cluster.router.remove_deployment(OLD)
    set_shares(cluster, {NEW: 1, SMALL: 1})
    assert answered_by(cluster, "a" * 20_000, truncate_prompt_tokens=9) == NEW  # which is parsed in a sandbox


def test_a_deployment_without_workers_leaves_its_requests_to_a_sibling_and_then_to_the_fallback(cluster):
    take_out_of_service(cluster, "attention-0")
    assert {answered_by(cluster) for _ in range(20)} == {NEW}
    take_out_of_service(cluster, "attention-0", "attention-1")
    assert (answered_by(cluster), cluster.get("/health")[0]) == (SMALL, 200)
    assert json.loads(post(cluster, "completions")[1])["model"] == "small 猫"
    with ThreadPoolExecutor() as threads:
        too_long = threads.submit(answered_by, cluster, "a" * 100, model=OLD)
        wait_for(lambda: cluster.client.status().requests_waiting)
        take_out_of_service(cluster)
        assert too_long.result() == OLD


def test_a_router_that_has_yet_to_load_a_model_does_not_call_it_unknown(cluster):
    set_shares(cluster, {OLD: 1, "late@4": 1})
    with pytest.raises(UnavailableError, match="still loading"):
        cluster.client.describe("late")
    set_shares(cluster, {"late@4": 1, OLD: 1})
    with pytest.raises(UnavailableError, match="still loading"):
        cluster.client.describe()


def test_users_are_split_by_the_shares_and_stay_when_the_new_share_grows():
    def chosen(share):
        models = [ServedModel("m", 1, 1, 1, False, *own) for own in (("new", share), ("old", 1 - share))]
        return [find_model(models, "m", f"user {number}").id for number in range(10_000)]

    pairs = Counter(zip(chosen(0.1), chosen(0.3), strict=True))
    assert pairs == pytest.approx({("new", "new"): 1000, ("old", "new"): 2000, ("old", "old"): 7000}, abs=120)


FIELDS = st.sampled_from(["user", "metadata", "user_id", "role", "content", "text"])
JSON = st.recursive(st.none() | st.integers() | FIELDS, lambda own: st.lists(own) | st.dictionaries(FIELDS, own))


@given(st.dictionaries(FIELDS, JSON), JSON)
def test_any_body_has_a_key(body, messages):
    assert isinstance(key_of_body(body, messages), str)
