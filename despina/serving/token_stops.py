"""Stops that are runs of token ids."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class PhraseTrie:
    children: dict[int, "PhraseTrie"] = field(default_factory=dict)
    depth: int = 0
    is_phrase: bool = False

    @classmethod
    def of(cls, phrases: list[list[int]]) -> "PhraseTrie":
        root = cls()
        for phrase in phrases:
            node = root
            for token_id in phrase:
                node = node.children.setdefault(token_id, cls(depth=node.depth + 1))
            node.is_phrase = True
        return root


class TokenStops:
    """Follows one choice, and holds back the tokens that could still become a stop."""

    def __init__(self, phrases: PhraseTrie) -> None:
        self._root = phrases
        #: The matches under way, longest first.
        self._matches: list[PhraseTrie] = []
        self.held: list[int] = []

    def push(self, token_id: int, may_stop: bool) -> tuple[list[int], bool]:
        """The tokens that are now safe to show, and whether `held` is a whole stop."""
        nodes = (node.children.get(token_id) for node in (*self._matches, self._root))
        self._matches = [node for node in nodes if node is not None]
        stops = [node for node in self._matches if node.is_phrase and may_stop]
        longest = next(iter(stops or self._matches), self._root)
        tokens = [*self.held, token_id]
        num_safe = len(tokens) - longest.depth
        self.held = tokens[num_safe:]
        return tokens[:num_safe], bool(stops)
