from itertools import combinations

from despina.protocol.step import PromptEmbeds, embeds_within


def test_the_embeds_within_some_positions_cover_just_those():
    embeds = [PromptEmbeds(start, length, b"") for start, length in [(1, 3), (4, 1), (7, 4)]]
    for start, end in combinations(range(13), 2):
        parts = embeds_within(embeds, start, end)
        covered = [at for part in parts for at in range(part.start, part.end)]
        assert covered == [at for at in (1, 2, 3, 4, 7, 8, 9, 10) if start <= at < end]


def test_the_embeds_that_lie_elsewhere_are_not_looked_at(monkeypatch):
    looked_at = []
    monkeypatch.setattr(PromptEmbeds, "within", lambda each, *_: looked_at.append(each.start))
    embeds_within([PromptEmbeds(10 * n, 1, b"") for n in range(1000)], 5000, 5016)
    assert looked_at == [5000, 5010]
