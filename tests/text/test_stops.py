from hypothesis import given, settings
from hypothesis import strategies as st

from despina.text.stops import StopFilter, Words

words = st.text("ab", min_size=1, max_size=5)


def first_stop(text, stops):
    """The stop that a reader of one character at a time would meet first, and where it ends."""
    for end in range(len(text) + 1):
        if met := [stop for stop in stops if text[:end].endswith(stop)]:
            return max(met, key=len), end
    return None, len(text)


@settings(max_examples=300)
@given(st.lists(words), st.lists(words, max_size=4), st.booleans())
def test_the_text_ends_at_the_first_stop_and_only_a_stops_beginning_waits(tokens, stops, include):
    stop_filter = StopFilter(Words(stops), include)
    seen, shown, matched = "", "", None
    for token in tokens:
        text, matched = stop_filter.push(token, hidden=False, may_stop=True)
        seen, shown = seen + token, shown + text
        if matched:
            break
        waiting = [s[:n] for s in stops for n in range(len(s)) if seen.endswith(s[:n])]
        assert shown + ("" if include else max(waiting, key=len, default="")) == seen
    stop, end = first_stop("".join(tokens), stops)
    cut = end - len(stop) if stop and not include else end
    assert (shown + stop_filter.flush(), matched) == ("".join(tokens)[:cut], stop)
