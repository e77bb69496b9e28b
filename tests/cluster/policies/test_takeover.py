from hypothesis import given
from hypothesis import strategies as st

from moesaic.cluster.policies.takeover import next_to_grow, next_to_shrink

SIZES = st.fixed_dictionaries(
    {"attention": st.integers(1, 9), "experts": st.integers(0, 9), "groups": st.integers(1, 3)}
)


@given(SIZES)
def test_a_deployment_grows_to_its_size_and_shrinks_back_with_its_pools_in_proportion(full):
    fewest = {key: min(size, 1) for key, size in full.items()}
    sizes = dict(fewest)
    while key := next_to_grow(sizes, full):
        other = "experts" if key == "attention" else "attention"
        assert key == "groups" or sizes[key] * full[other] <= sizes[other] * full[key] or sizes[other] == full[other]
        sizes[key] += 1
    assert sizes == full
    while key := next_to_shrink(sizes, full, fewest):
        assert key == "groups" or sizes["groups"] == 1
        sizes[key] -= 1
    assert sizes == fewest
