import pytest

from moesaic.protos.inference_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, TokenLogprob
from moesaic.workers.attention.scheduling.step import ChunkOutput
from tests.support.clusters import wait_for
from tests.support.scripted import Script, ScriptedCluster
from tests.support.tokenizers import byte_level, write_tokenizer


class CountsInThrees(Script):
    def run(self, plan):
        self.steps += 1
        return [ChunkOutput([TokenLogprob(token_id=70 + chunk.end + i) for i in range(3)], []) for chunk in plan.chunks]


@pytest.mark.parametrize(
    ("options", "count", "reason"),
    [({"max_tokens": 8}, 8, FINISH_REASON_LENGTH), ({"stop_token_ids": [77]}, 7, FINISH_REASON_STOP)],
)
def test_a_step_may_give_several_tokens_and_none_past_the_end_is_kept(tmp_path, options, count, reason):
    with ScriptedCluster(write_tokenizer(tmp_path, byte_level()), workers=0) as cluster:
        cluster.add_worker(script=CountsInThrees())
        reply = cluster.client.generate([5], **options)
    assert (reply.token_ids, reply.finish_reason) == (list(range(71, 71 + count)), reason)
    assert cluster.script.steps == 3


class Launching(Script):
    """Tells the engine of each launch, as a real runner does, before it waits for its permit."""

    def run(self, plan):
        self.engine.on_launch()
        return super().run(plan)


def test_while_a_step_runs_the_last_is_reported_and_the_next_is_planned(tmp_path):
    with ScriptedCluster(write_tokenizer(tmp_path, byte_level()), workers=0) as cluster:
        cluster.add_worker(script=(script := Launching()))
        [script.engine] = [engine] = cluster.engines
        script.hold()
        replies = iter(cluster.client.stream([5], max_tokens=4))
        script.allow(1)
        assert len(next(replies).token_ids) == 1  # although the second step is held
        wait_for(lambda: [chunk.start for chunk in engine._scheduler._ahead.values()] == [2])
        assert script.steps == 1
        script.release()
        assert sum(len(reply.token_ids) for reply in replies) == 3  # the last report waits for no further step
