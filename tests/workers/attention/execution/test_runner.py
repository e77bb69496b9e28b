"""A step is plain data: a runner needs nothing but the plans, in order."""

import pickle

import pytest
import torch

from bench.harness.bare_workers import attention_settings, new_job
from moesaic.workers.attention.execution.build_runner import largest_plan
from moesaic.workers.kernel_choice import load_kernels
from moesaic.workers.models.model import open_model
from tests.support.families import write_family
from tests.support.runners import assemble, scored_tokens

PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": 0.3, "repetition_penalty": 1.2, "logit_bias": {7: 3}}
JOBS = [
    new_job([3] * 40 + [index] * index, max_tokens=25, temperature=1, seed=index, logprobs=1, **PENALTIES)
    for index in range(1, 5)
]


@pytest.fixture(scope="module")
def new_runner(tmp_path_factory):
    model = open_model(write_family(tmp_path_factory.mktemp("windows"), "gpt_oss"))
    return lambda: assemble(model, load_kernels("auto", torch.float32, 1))


def test_plans_that_are_sent_to_another_runner_and_run_twice_there_give_the_same_bits(new_runner, monkeypatch):
    here, there, sent = new_runner(), new_runner(), []
    run = here.run

    def run_and_keep(plan):
        sent.append((pickle.dumps(plan), output := run(plan)))
        return output

    monkeypatch.setattr(here, "run", run_and_keep)
    assert list(map(len, scored_tokens(here, JOBS, batch_tokens=24))) == [25] * 4
    for message, output in sent:
        assert there.run(pickle.loads(message)) == there.run(pickle.loads(message)) == output


def test_the_rehearsal_fills_a_step_and_samples_every_sequence(new_runner):
    plan = largest_plan(attention_settings(max_batch_tokens=100), max_running=32, vocab_size=271)
    assert len(plan.token_ids) == 100
    assert [len(output.tokens) for output in new_runner().run(plan)] == [1] * 25
