import pytest

from despina.clients.bench.report import BenchReport, Spread
from despina.clients.bench.timing import Timing


def timing(sent_at, event_times, num_tokens=None):
    return Timing(sent_at, event_times, event_times[-1], 10, 0, num_tokens or len(event_times))


def test_the_decode_rate_counts_only_the_time_in_which_every_stream_decodes():
    early, late = timing(0, [1, 2, 3, 4, 5]), timing(0, [3, 4, 5, 9])

    report = BenchReport.of("m", 2, [early, late], [])

    assert report.output_tokens_per_second == 9 / 9
    assert report.decode_tokens_per_second == 4 / 2
    assert report.time_to_first_token.mean == 2000
    assert (report.inter_token.p50, report.inter_token.max) == (1000, 4000)


def test_the_decode_rate_leaves_out_the_prefill_between_requests():
    report = BenchReport.of("m", 1, [timing(0, [5, 6, 7]), timing(7, [20, 21, 22])], [])
    assert report.decode_tokens_per_second == 1


def test_streams_that_never_overlap_have_no_decode_rate():
    report = BenchReport.of("m", 2, [timing(0, [1, 2]), timing(0, [3, 4])], [])
    assert report.decode_tokens_per_second is None
    assert "never" in str(report)


def test_events_of_several_tokens_count_in_full():
    report = BenchReport.of("m", 1, [timing(0, [1, 2, 3], num_tokens=9)], [])
    assert (report.decode_tokens_per_second, report.tokens_per_event) == (4, 3)


def test_percentiles_are_measured_values():
    spread = Spread.of([number / 1000 for number in range(200, 0, -1)])
    assert [spread.p50, spread.p90, spread.p99, spread.max] == pytest.approx([100, 180, 198, 200])
