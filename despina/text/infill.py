"""Writes a fill-in-the-middle prompt, for models whose tokenizer has the tokens for one."""

from dataclasses import dataclass
from typing import Self

from despina.errors import invalid
from despina.protocol.calls import Infill
from despina.protocol.options import GenerationOptions
from despina.text.tokenizer import Tokenizer

#: The tokens before the prefix, the suffix and the middle.
_MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # noqa: RUF001 (DeepSeek)
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    ("<|prefix|>", "<|suffix|>", "<|middle|>"),  # Falcon-H1
    ("[PREFIX]", "[SUFFIX]", "[MIDDLE]"),  # Codestral
)
#: Codestral reads the suffix first, and goes straight on from the prefix.
_SUFFIX_FIRST = "[SUFFIX]"
_REPOSITORY = ("<|repo_name|>", "<repo_name>")
_FILE = ("<|file_sep|>", "<|file_separator|>", "<file_sep>")
#: A model may end the middle with one of these, or any of the above, and no end-of-text token.
_ENDINGS = ("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "▁<EOT>", "<|endoftext|>")

#: Other files give way to this much of the reply.
_REPLY_TOKENS = 256


def find_markers(tokenizer: Tokenizer) -> tuple[str, str, str] | None:
    return next((each for each in _MARKERS if len(tokenizer.ids_of(each)) == len(each)), None)


@dataclass(frozen=True)
class InfillWriter:
    tokenizer: Tokenizer
    markers: tuple[str, str, str]

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Self:
        if markers := find_markers(tokenizer):
            return cls(tokenizer, markers)
        raise invalid(
            "This model cannot fill in the middle: its tokenizer has no tokens for that, such as "
            "<|fim_prefix|>. Serve a code model that has, or send a prompt with no suffix.",
            "suffix",
        )

    @property
    def end_token_ids(self) -> frozenset[int]:
        return frozenset(self.tokenizer.ids_of((*self.markers, *_REPOSITORY, *_FILE, *_ENDINGS)))

    def encode(
        self, prefix: str | list[int], infill: Infill, options: GenerationOptions, max_tokens: int
    ) -> list[int]:
        """Code stays text, whatever it spells. Files that do not fit are left out, oldest first."""
        tokenizer = self.tokenizer
        before_prefix, before_suffix, before_middle = tokenizer.ids_of(self.markers)
        if isinstance(prefix, str):
            prefix = tokenizer.encode(prefix, add_special_tokens=False, as_text=True)
        own = [before_prefix, *prefix, before_suffix, *self._text(infill.suffix), before_middle]
        if self.markers[1] == _SUFFIX_FIRST:
            own = [before_suffix, *self._text(infill.suffix), before_prefix, *prefix]

        bos = tokenizer.ids_of([tokenizer.named_tokens.get("bos_token", "")])
        start = bos if options.add_special_tokens and tokenizer.encode("")[:1] == bos else []
        separator = tokenizer.ids_of(_FILE)[:1]
        if separator and infill.files:
            if repository := tokenizer.ids_of(_REPOSITORY)[:1]:
                start += repository + self._text("project\n")
            own = separator + self._text("current\n") + own

        room = max_tokens - min(options.max_tokens or _REPLY_TOKENS, _REPLY_TOKENS) - len(start)
        for file in reversed(infill.files):
            text = f"{file.filename}\n{file.text}" if separator else f"{file.text}\n\n"
            too_long = len(text) > room * tokenizer.longest_token_chars
            if too_long or len(more := separator + self._text(text)) + len(own) > room:
                break
            own = more + own
        return start + own

    def _text(self, text: str) -> list[int]:
        return self.tokenizer.encode_inner(text, as_text=True)
