"""A stop string is found wherever the chunks split, at a cost that follows the new text."""

import cProfile
import pstats

from hypothesis import example, given
from hypothesis import strategies as st

from streaming.stops import StopMatcher


def find_first_stop(text, stops):
    """Return where the longest of the stop strings that end first starts, or None."""
    for end in range(len(text) + 1):
        lengths = [len(stop) for stop in stops if text[:end].endswith(stop)]
        if lengths:
            return end - max(lengths)
    return None


@given(st.lists(st.text("abc", max_size=3)), st.lists(st.text("abc", min_size=1, max_size=4)))
@example(["AB", "CD", "EF", "GH"], ["DEFG"])
@example(["CD", "EF", "x"], ["DEFG"])
def test_stop_strings_are_found_however_the_text_is_split(chunks, stops):
    text = "".join(chunks)
    stop_start = find_first_stop(text, stops)
    matcher = StopMatcher(stops)
    assert "".join(map(matcher.feed, chunks)) + matcher.flush() == text[:stop_start]
    assert matcher.stopped == (stop_start is not None)


def test_a_near_miss_costs_no_more_for_being_long():
    def count_function_calls(held_length):
        matcher = StopMatcher(["a" * held_length + f"b{number}" for number in range(64)])
        assert matcher.feed("a" * held_length) == ""
        with cProfile.Profile() as profile:
            released = [matcher.feed("aaaa") for _ in range(20)]
            released.append(matcher.feed("c"))
        assert "".join(released) == "a" * (held_length + 80) + "c"
        return pstats.Stats(profile).total_calls

    # Each character that was held back is ruled out once, whatever the number of stops.
    assert count_function_calls(1000) - count_function_calls(10) < 10 * 1000
    assert count_function_calls(10) < 10 * 100
