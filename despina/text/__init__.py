"""Everything between a request's text and the engine's token ids, in both directions.

`TextModel.prepare` turns a request into a `PreparedPrompt`, on a worker thread. Each choice then
takes from it a `Constraint`, which masks logits, and a `ReplyReader`, which turns tokens into
`Piece`s of text, reasoning and tool calls.
"""

from despina.text.masks import Constraint
from despina.text.model import PreparedPrompt, TextModel
from despina.text.reader import Piece, ReplyReader
from despina.text.tokenizer import Tokenizer

__all__ = [
    "Constraint",
    "Piece",
    "PreparedPrompt",
    "ReplyReader",
    "TextModel",
    "Tokenizer",
]
