import pytest
from hypothesis import given
from hypothesis import strategies as st

from moesaic.cluster.config.loader import config_keys
from moesaic.cluster.planning.hardware.hardware_file import load_hardware
from moesaic.protos.suggestions import did_you_mean
from moesaic.router.client import Client, MoesaicError

KEYS = list(config_keys())


@given(st.sampled_from(KEYS), st.integers(0, 1000))
def test_two_swapped_letters_lead_back_to_the_key(key, place):
    start = key.rfind(".") + 1
    at = start + place % (len(key) - start - 1)
    typed = key[:at] + key[at + 1] + key[at] + key[at + 2 :]
    if len(key) - start > 5:  # a shorter one may be as close to another
        assert did_you_mean(typed, KEYS) == f": did you mean '{key}'?"


@pytest.mark.parametrize(
    ("prompt", "options", "ending"),
    [
        ("a", {"lora": 1}, "'lora' is not an option"),
        ("a", {"max_new_tokens": 1}, "did you mean 'max_tokens'?"),
        ([{"role": "user", "contnet": "a"}], {}, "did you mean 'content'?"),
        ([{"role": "user", "content": "a", "audio": "a"}], {}, "'audio' is not supported"),
    ],
)
def test_the_client_suggests_only_a_close_name(prompt, options, ending):
    with Client("127.0.0.1:0") as client, pytest.raises(MoesaicError) as error:
        client.stream(prompt, **options)
    assert str(error.value).endswith(ending)


@pytest.mark.parametrize(("typed", "ending"), [("gpu_memroy", "did you mean 'gpu_memory'"), ("rack", "the keys are")])
def test_a_hardware_file_gets_a_close_key_or_all_of_them(tmp_path, typed, ending):
    (tmp_path / "hardware.yaml").write_text(f"gpu: L4\n{typed}: 1")
    with pytest.raises(MoesaicError, match=ending):
        load_hardware(str(tmp_path / "hardware.yaml"), "bfloat16", "auto", None, None, None)
