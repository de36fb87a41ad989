from hypothesis import given
from hypothesis import strategies as st

from manymodal.parsing.stop import StopMatcher


@given(st.lists(st.text("abc", max_size=4), min_size=1), st.lists(st.text("abc", min_size=1, max_size=5), max_size=4))
def test_the_text_before_the_earliest_stop_comes_out_however_it_is_cut(pieces, stops):
    text = "".join(pieces)
    matches = [text.find(stop) for stop in stops if stop in text]
    matcher, sent = StopMatcher(stops), ""
    for index, piece in enumerate(pieces):
        sent += matcher.feed(piece, final=index == len(pieces) - 1)
        if matcher.found:
            break
    assert (sent, bool(matcher.found)) == (text[: min(matches, default=len(text))], bool(matches))


def test_only_text_that_could_start_a_stop_is_held_back():
    matcher = StopMatcher(["END"])
    assert [matcher.feed(piece) for piece in ("a E", "N", "x", "b")] == ["a ", "", "ENx", "b"]
