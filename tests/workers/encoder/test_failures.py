"""Encoder workers that are lost, absent or slow."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from moesaic.protos.errors import DeadlineExceededError, InvalidRequestError, MoesaicError, UnavailableError
from moesaic.protos.process.network import CHANNEL_OPTIONS
from moesaic.protos.worker_pb2 import EncodeRequest
from moesaic.protos.worker_pb2_grpc import EncoderWorkerStub
from moesaic.workers.encoder.worker import EncoderWorker
from tests.support.clusters import bits, start_cluster, wait_for
from tests.support.images import OPTIONS, encoded_images, noise, turn, vision_model


@pytest.fixture(scope="module")
def cluster():
    with start_cluster(vision_model(), {"recovery_timeout_s": 2, "peer_timeout_s": 1}) as cluster:
        yield cluster


@pytest.fixture
def use(cluster):
    """A function that gives the attention worker these encoder workers, for one test."""

    def use(*encoders):
        cluster.workers["attention-0"].use_encoders({str(own): own.info.address for own in encoders})

    yield use
    use(cluster.workers["encoder-0"])


def new_encoder(cluster, before_image):
    worker = EncoderWorker(cluster.layout.first("encoder").settings, cluster.layout.deployment.images)
    encode = worker._tower.encode
    worker._tower.encode = lambda picture: (before_image(worker), encode(picture))[1]
    cluster.callback(worker.close)
    return worker


def dying(worker):
    threading.Event().wait(0.5)  # so that a heartbeat has said that it is at work
    worker._server.close()


def ask(cluster, seed, **options):
    return cluster.client.generate([turn(noise(seed), "What is this?")], **OPTIONS | options)


def test_an_image_whose_worker_dies_on_it_goes_to_another(cluster, use):
    use(new_encoder(cluster, lambda worker: (use(cluster.workers["encoder-0"]), dying(worker))))
    assert bits(ask(cluster, 1)) == bits(ask(cluster, 1, cache_salt="again"))


def test_an_image_that_ends_every_worker_is_given_up(cluster, use):
    use(*(new_encoder(cluster, dying) for _ in range(3)))
    with pytest.raises(MoesaicError, match="has ended 3 encoder workers"):
        ask(cluster, 2)


def test_an_image_on_which_the_tower_fails_is_not_blamed_on_its_client(cluster, use):
    use(new_encoder(cluster, lambda worker: 1 / 0))
    with pytest.raises(MoesaicError, match="failed on an image: division by zero") as failure:
        list(cluster.client.stream([turn(noise(3))], n=2))
    assert not isinstance(failure.value, InvalidRequestError)


def test_an_image_that_the_encoder_finds_invalid_is_refused(cluster, use):
    def refuse(worker):
        raise InvalidRequestError("it is too large")

    use(new_encoder(cluster, refuse))
    with pytest.raises(InvalidRequestError, match="cannot be encoded: it is too large"):
        ask(cluster, 3)


def test_without_an_encoder_text_and_cached_images_are_served_and_a_new_image_waits_only_so_long(cluster, use):
    known = [turn(noise(4), "x" * 40)]
    first = cluster.client.generate(known, **OPTIONS)
    use()
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(ask, cluster, 5)
        wait_for(lambda: cluster.workers["attention-0"]._images._holds)
        assert cluster.client.generate("text", max_tokens=3, ignore_eos=True).usage.completion_tokens == 3
        assert bits(cluster.client.generate(known, **OPTIONS)) == bits(first)
        with pytest.raises(UnavailableError, match="no encoder worker answered within 2 s"):
            waiting.result()


def test_a_client_that_leaves_stops_the_work_on_its_image(cluster, use):
    may_go_on = threading.Event()
    use(encoder := new_encoder(cluster, lambda worker: may_go_on.wait(30)))
    with pytest.raises(DeadlineExceededError):
        ask(cluster, 6, timeout_s=0.5)
    wait_for(lambda: not cluster.workers["attention-0"]._images._holds and not encoder.measure().encoder.open_images)
    may_go_on.set()
    ask(cluster, 7)
    assert encoder.measure().encoder.images == 1
    cluster.wait_until_idle()


def test_a_call_without_the_secret_is_refused(cluster):
    before = encoded_images(cluster)
    with grpc.insecure_channel(str(cluster.workers["encoder-0"].info.address), CHANNEL_OPTIONS) as channel:
        call = EncoderWorkerStub(channel).Encode(EncodeRequest())
        assert (call.code(), encoded_images(cluster)) == (grpc.StatusCode.UNAUTHENTICATED, before)
