from hypothesis import given
from hypothesis import strategies as st

from despina.text.stops import TokenStops, as_words

runs = st.lists(st.integers(0, 2), min_size=1, max_size=4)


@given(st.lists(runs, max_size=3), st.lists(st.integers(0, 2), max_size=12))
def test_only_what_could_become_a_stop_is_held_back(phrases, tokens):
    stops, shown = TokenStops(as_words(phrases)), []
    for count in range(1, len(tokens) + 1):
        safe, is_stop = stops.push(tokens[count - 1], may_stop=True)
        shown += safe
        tails = [tokens[start:count] for start in range(count)]
        whole = [tail for tail in tails if tail in phrases]
        begun = [tail for tail in tails if any(each[: len(tail)] == tail for each in phrases)]
        assert (is_stop, stops.held) == (bool(whole), (whole or begun or [[]])[0])
        assert shown + stops.held == tokens[:count]
        if is_stop:
            break
