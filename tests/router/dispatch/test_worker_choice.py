from moesaic.protos.contracts.kv_blocks import extend_block_keys
from moesaic.router.dispatch.worker_choice import WorkerChooser


def keys(*parts):
    return extend_block_keys([], tenant="", tokens=[token for token, count in parts for _ in range(count)])


def two_workers(cached_blocks=1000):
    chooser = WorkerChooser()
    chooser.keep_workers(dict.fromkeys("ab", cached_blocks))
    return chooser


def test_a_long_prefix_outweighs_some_load_but_not_any():
    chooser = two_workers()
    assert chooser.choose(keys((1, 8000)), {"a": 1, "b": 0}) == ["b"]
    assert chooser.choose(keys((1, 8000), (2, 50)), {"a": 0, "b": 7}) == ["b"]
    assert chooser.choose(keys((1, 8000), (3, 50)), {"a": 0, "b": 9}) == ["a"]


def test_a_short_shared_prefix_only_breaks_ties():
    chooser = two_workers()
    chooser.choose(keys((1, 48)), {"b": 0})
    assert chooser.choose(keys((1, 48), (2, 20)), {"a": 0, "b": 0}) == ["b"]
    assert chooser.choose(keys((1, 48), (3, 20)), {"a": 0, "b": 1}) == ["a"]


def test_a_prefix_is_forgotten_once_the_cache_must_have_lost_it():
    chooser = two_workers(cached_blocks=32)
    for token in (1, 2):
        chooser.choose(keys((token, 512)), {"a": 0})
    assert chooser.choose(keys((2, 512)), {"a": 1, "b": 0}) == ["a"]
    assert chooser.choose(keys((1, 512)), {"a": 1, "b": 0}) == ["b"]


def test_a_cluster_follows_prefixes_and_spreads_the_rest(scripted):
    cluster = scripted(workers=3)
    for _ in range(2):
        cached = [cluster.client.generate([token] * 400, max_tokens=1).usage.cached_tokens for token in (5, 6, 7)]
    assert cached == [384] * 3
    assert [len(script.prompts) for script in cluster.scripts] == [2, 2, 2]
