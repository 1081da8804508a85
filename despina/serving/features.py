"""Attaches a request's options to the engine's seams. A new option's behaviour is wired here."""

import numpy as np

from despina.engine import processors
from despina.engine.beams import BeamSearch
from despina.engine.choices import ChoiceScoring
from despina.engine.drafters import EditCursor, OwnTokens, Reference
from despina.engine.draws import Collector, Draws, LookAhead
from despina.engine.infill import end_when_unsure
from despina.engine.loops import LoopWatch
from despina.engine.processors import LogitsProcessor
from despina.engine.request import Drafter, Row, Search
from despina.engine.sampler import Candidates, Sampler, TopP
from despina.engine.thinking import ThinkingBudget
from despina.errors import check_token_ids, context_length_error, invalid
from despina.protocol.options import GenerationOptions
from despina.protocol.step import Floats
from despina.serving.checks import beam_width, scored_choices
from despina.serving.model import Model
from despina.text import Constraint, PreparedPrompt


def stop_token_ids(
    options: GenerationOptions, model: Model, prompt: PreparedPrompt
) -> frozenset[int]:
    return frozenset(options.stop_token_ids).union(
        () if options.ignore_eos else model.eos_token_ids | prompt.end_token_ids
    )


def build_search(
    options: GenerationOptions, model: Model, prompt: PreparedPrompt, prompt_ids: list[int]
) -> Search:
    shared = _shared_processors(options, model, prompt, prompt_ids)
    if width := beam_width(options):
        return BeamSearch(width, options.n, options.length_penalty, shared, options.logprobs or 0)

    top_p = TopP(
        options.top_p, options.top_p_decay, options.top_p_min, frozenset(options.top_p_reset_ids)
    )
    sampler = Sampler(options.temperature, options.top_k, top_p, options.min_p, options.seed or 0)
    num_alternatives = options.logprobs
    if options.return_cum_log_probs or options.return_softmax_probs:
        num_alternatives = num_alternatives or 0
    last, ends = [], stop_token_ids(options, model, prompt)
    if options.end_when_unsure:
        last.append(end_when_unsure(sampler, ends, model.text.tokenizer.token_bytes))
    constraints = [prompt.new_constraint() for _ in range(options.n)]
    by_choice = [_own_processors(prompt, each) + last for each in constraints]
    watches = [LoopWatch() for _ in by_choice if options.end_loops]
    look_aheads: list[LookAhead] = [each.look_ahead for each in constraints if each]
    collectors, mode = _collectors(options), model.settings.logprobs_mode
    draws = Draws(
        sampler, by_choice, num_alternatives, collectors, mode, shared, look_aheads, watches
    )
    if not options.return_choice_probs:
        return draws
    paths = _choice_paths(options, model, prompt, len(prompt_ids))
    return ChoiceScoring(draws, options.n, paths, ends)


def build_drafters(
    options: GenerationOptions, model: Model, prompt_ids: list[int]
) -> list[Drafter]:
    settings = model.settings
    if options.force_disable_sp_run or beam_width(options):
        return []
    reference = options.sp_advice_prompt_token_ids
    if options.prediction:
        # No reply outgrows the context, so the rest is not worth tokenizing.
        text = options.prediction[: 16 * model.description.max_model_len]
        token_ids = model.text.tokenizer.encode(text, add_special_tokens=False)
        reference = [each for each in token_ids if each < model.description.vocab_size]

    drafters: list[Drafter] = []
    if options.sp_edit:
        drafters.append(EditCursor(reference or prompt_ids))
    elif reference:
        drafters.append(Reference(reference))
    is_worth_it = model.runner.info.verifies_cheaply
    looks_up = is_worth_it if settings.spec_method == "auto" else settings.spec_method == "ngram"
    if looks_up if options.sp_input_lookup is None else options.sp_input_lookup:
        is_strict = model.drafter is not None and not options.sp_input_lookup
        drafters.append(OwnTokens(is_strict))
    if model.drafter is not None:
        drafters.append(model.drafter)
    return drafters


def _choice_paths(
    options: GenerationOptions, model: Model, prompt: PreparedPrompt, prompt_len: int
) -> dict[str, list[int]]:
    if prompt.thinking and (prompt.thinking.is_open or prompt.thinking.headers):
        raise invalid(
            "return_choice_probs needs a reply that begins with its answer, and this one begins "
            "by thinking. Turn thinking off.",
            "return_choice_probs",
        )
    encode = model.text.tokenizer.encode_inner
    paths = {choice: encode(choice, as_text=True) for choice in scored_choices(options)}
    description = model.description
    for path in paths.values():
        check_token_ids(path, "structured_outputs", description.vocab_size)
        if prompt_len + len(path) > description.max_model_len:
            raise context_length_error(prompt_len + len(path), description.max_model_len)
    return paths


def _shared_processors(
    options: GenerationOptions, model: Model, prompt: PreparedPrompt, prompt_ids: list[int]
) -> list[LogitsProcessor]:
    vocab_size = model.description.vocab_size
    chain = []
    if options.logit_bias:
        chain.append(processors.bias(options.logit_bias))
    window = None if options.repeat_last_n < 0 else options.repeat_last_n
    if options.repetition_penalty != 1 and window != 0:
        penalty = processors.repetition_penalty(options.repetition_penalty, prompt_ids, window)
        chain.append(processors.delayed(penalty, options.repeat_free_tokens))
    if (options.frequency_penalty or options.presence_penalty) and window != 0:
        chain.append(
            processors.usage_penalties(options.frequency_penalty, options.presence_penalty, window)
        )
    if options.dry_multiplier and (window := options.dry_penalty_last_n):
        dry = processors.Dry(
            options.dry_multiplier,
            options.dry_base,
            options.dry_allowed_length,
            model.description.max_model_len if window == -1 else window,
            model.text.spellings(tuple(options.dry_sequence_breakers)),
        )
        chain.append(dry.after(prompt_ids))
    if options.allowed_token_ids:
        chain.append(processors.allow_only(options.allowed_token_ids, vocab_size))
    if options.bad_words:
        spellings = (ids for word in options.bad_words for ids in model.text.word_token_ids(word))
        phrases = [ids for ids in spellings if ids and max(ids) < vocab_size]
        chain.append(processors.ban_phrases(phrases))
    if options.no_repeat_ngram_size:
        chain.append(processors.no_repeat_ngram(options.no_repeat_ngram_size, prompt_ids))
    if options.min_tokens:
        chain.append(
            processors.ban_until(options.min_tokens, stop_token_ids(options, model, prompt))
        )
    return chain


def _own_processors(prompt: PreparedPrompt, constraint: Constraint | None) -> list[LogitsProcessor]:
    """Those that follow one choice's tokens. The budget comes last, as it overrules the rest."""
    chain: list[LogitsProcessor] = [constraint] if constraint else []
    # A budget is a ceiling, which a model that does not think always meets.
    budget = prompt.thinking_budget
    if budget is not None and (follower := prompt.new_thought_follower()):
        chain.append(ThinkingBudget(budget, prompt.end_think_token_ids, follower))
    return chain


def _collectors(options: GenerationOptions) -> dict[str, Collector]:
    selection = np.array(options.select_tokens_id, np.intp)

    def logits(row: Row, candidates: Candidates) -> Floats:
        return row.logits[selection] if len(selection) else row.logits.copy()

    def hidden_states(row: Row, candidates: Candidates) -> Floats:
        return np.array(row.hidden_state, np.float32)

    def all_probs(row: Row, candidates: Candidates) -> Floats:
        return candidates.probabilities(len(row.logits))

    wanted = {
        logits: options.return_logits,
        hidden_states: options.return_hidden_states,
        all_probs: options.return_all_probs,
    }
    return {collect.__name__: collect for collect, is_wanted in wanted.items() if is_wanted}
