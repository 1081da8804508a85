"""Stops that are runs of token ids. Each id is taken as a character, so that they are words."""

from despina.text.stops import Words


def as_words(phrases: list[list[int]]) -> Words:
    return Words("".join(map(chr, phrase)) for phrase in phrases)


class TokenStops:
    """Follows one choice, and holds back the tokens that could still become a stop."""

    def __init__(self, phrases: Words) -> None:
        self._phrases = phrases
        self._held = ""

    @property
    def held(self) -> list[int]:
        return list(map(ord, self._held))

    def push(self, token_id: int, may_stop: bool) -> tuple[list[int], bool]:
        """The tokens that are now safe to show, and whether `held` is a whole stop."""
        tail = self._held + chr(token_id)
        stop = self._phrases.find(tail, len(self._held)) if may_stop else None
        num_safe = stop.start if stop else self._phrases.undecided_from(tail)
        self._held = tail[num_safe:]
        return list(map(ord, tail[:num_safe])), stop is not None
