from hypothesis import given
from hypothesis import strategies as st

from moesaic.router.text.stop_strings import StopMatcher


def expected_text(text, stops):
    for end in range(len(text) + 1):
        if complete := [stop for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(map(len, complete))], True
    return text, False


@given(st.lists(st.text("abc", max_size=4)), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_the_text_does_not_depend_on_how_it_is_cut(pieces, stops):
    matcher = StopMatcher(stops)
    text = "".join(map(matcher.push, pieces)) + matcher.flush()
    assert (text, matcher.stopped) == expected_text("".join(pieces), stops)


def test_only_what_could_begin_a_stop_is_held_back():
    matcher = StopMatcher(["catalog"])
    assert [matcher.push(piece) for piece in ("a cab ca", "t", "ch c")] == ["a cab ", "", "catch "]
