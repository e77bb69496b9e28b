from concurrent.futures import ThreadPoolExecutor

from moesaic.protos.inference_pb2 import Sampling
from moesaic.protos.worker_pb2 import Job, Load, Resumption
from moesaic.workers.attention.engine import Engine
from moesaic.workers.attention.scheduling.sequence import Sequence


def test_a_router_that_has_left_is_not_waited_for(monkeypatch):
    monkeypatch.setattr("moesaic.workers.attention.session._RECEIPT_TIMEOUT_S", 60)
    engine = Engine()
    session = engine.open()
    session.sequences[1] = Sequence(Job(prompt=[5], sampling=Sampling(max_tokens=4), resumption=Resumption()))
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(session.announce, {1}, Load())
        assert session.reports.get().at_work.wants_receipt
        engine.leave(session)
        waiting.result(30)
        threads.submit(session.announce, set(), Load()).result(30)
