import pytest

from moesaic.workers.models.layers.cache_spec import CacheLayout, CacheSpec

FULL, WINDOW = CacheSpec((2, 1, 8)), CacheSpec((2, 1, 8), window=40)


def test_layers_that_alternate_form_two_groups_that_share_each_block():
    layout = CacheLayout.of([WINDOW, FULL, WINDOW, FULL, WINDOW])
    assert layout.groups == (FULL, WINDOW)
    assert layout.group_of_layer == (1, 0, 1, 0, 1)
    assert [layout.place_in_block(layer) for layer in range(5)] == [0, 0, 1, 1, 2]
    assert layout.block_elements == 3 * 16 * 16
    assert layout.sequence_blocks(1000) == 63 + 4


@pytest.mark.parametrize("layers", [[FULL] * 4, [WINDOW] * 4, [WINDOW, FULL, FULL, FULL]])
def test_any_other_model_has_one_group_that_keeps_every_token(layers):
    layout = CacheLayout.of(layers)
    assert (layout.groups, layout.layers_per_block, layout.reserved_blocks) == ((FULL,), 4, 0)
