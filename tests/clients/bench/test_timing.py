import pytest

from despina.clients.bench.timing import ReplyError, Timing

ROLE = b'data: {"choices": [{"delta": {"role": "assistant", "content": ""}}]}\r\n\r\n'
TEXT = b'data: {"choices": [{"delta": {"content": "a"}}]}\n\n'
FINISH = b'data: {"choices": [{"delta": {}, "finish_reason": "length"}]}\n\n'
USAGE = b'data: {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 2}}\n\n'


def test_only_text_is_timed_and_only_once_it_has_all_come():
    pieces = [ROLE, b": keep-alive\n\n", TEXT[:9], TEXT[9:], TEXT, FINISH, USAGE, b"data: [DONE]\n"]

    timing = Timing.of_stream(0, list(enumerate(pieces)))

    assert timing == Timing(0, [3, 4], 7, 7, 0, 2)


@pytest.mark.parametrize(
    ("stream", "cause"),
    [
        (TEXT + b'data: {"error": {"message": "gone"}}\n\n', "gone"),
        (TEXT + USAGE, "finish reason"),
        (TEXT + FINISH, "usage"),
        (b"data: <html>\n", "format"),
    ],
)
def test_a_reply_that_is_not_whole_is_an_error(stream, cause):
    with pytest.raises(ReplyError, match=cause):
        Timing.of_stream(0, [(1, stream)])
