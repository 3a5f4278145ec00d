"""The faults on the way from a prompt to its ids, and from the logits to a text."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from workbench.engine.parts import Parts
from workbench.faults.fault import GITHUB, LLAMA_CPP, Fault
from workbench.text.handover import REASONING
from workbench.text.pre_tokenizers import DEFAULT
from workbench.text.vocabulary import MESSAGE_END

BARE_TEMPLATE = "{{ messages | map(attribute='content') | join('\n') }}"
PENALTY_WINDOW = 64  # tokens, in llama.cpp and ollama
HIGH_BYTE, BROKEN = re.compile(rb"[\x80-\xff]"), "\ufffd".encode()


def penalizing(recent: Callable[[Sequence[int], Sequence[int]], Sequence[int]]) -> Callable[[Parts, float], Parts]:
    """Each token among the `recent` ones of the prompt and the output has its logit pulled down by a factor."""

    def apply(parts: Parts, factor: float) -> Parts:
        def penalty(logits: Tensor, prompt: Sequence[int], output: Sequence[int]) -> Tensor:
            ids = torch.tensor(recent(prompt, output), dtype=torch.int64, device=logits.device)
            return logits.index_put([ids], torch.where(logits[ids] > 0, logits[ids] / factor, logits[ids] * factor))

        return replace(parts, penalty=penalty)

    return apply


def misprinting(misprint: Callable[[bytes], bytes]) -> Callable[[Parts], Parts]:
    return lambda parts: parts.with_tokenizer(misprint=misprint)


def handing(**mistake: Any) -> Callable[[Parts], Parts]:
    return lambda parts: parts.with_tokenizer(handover=parts.tokenizer.handover._replace(**mistake))


def dropping(*names: str) -> Callable[[Parts], Parts]:
    return lambda parts: handing(dropped=parts.tokenizer.handover.dropped | set(names))(parts)


def template_with(word: str) -> tuple[str, Callable[[Parts], bool]]:
    return f"a chat template that reads {word}", lambda parts: word in (parts.tokenizer.chat_template or "")


def stops_at_message_end(parts: Parts) -> Parts:
    return parts.with_tokenizer(stop_ids=parts.tokenizer.stop_ids | {parts.tokenizer.vocabulary.ids[MESSAGE_END]})


def stop_token_missing(parts: Parts) -> Parts:
    """Only the end of the document still stops generation."""
    stops, tokens = parts.tokenizer.stop_ids, parts.tokenizer.vocabulary.tokens
    turn_ends = ("<end_of_turn>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<turn|>", "<|return|>")
    return parts.with_tokenizer(stop_ids=frozenset(id for id in stops if tokens[id] not in turn_ends))


# fmt: off
TEXT = (
    Fault(
        "bos_missing", "Begins the prompt without BOS.",
        lambda parts: parts.with_tokenizer(bos_id=None),
        needs=("a BOS before each prompt", lambda parts: parts.tokenizer.leading_bos),
        symptom="A far higher perplexity, on Gemma above all.",
        fix="Begin with exactly one BOS.",
        stage="tokenizer",
        shown_by="a very short prompt", report=GITHUB + "EleutherAI/lm-evaluation-harness/issues/2049",
    ),
    Fault(
        "bos_doubled", "Begins the prompt with two BOS tokens.",
        lambda parts: parts.with_tokenizer(leading_bos=2),
        needs=("a BOS before each prompt", lambda parts: parts.tokenizer.leading_bos),
        symptom="Often none, or a warning from the engine.",
        fix="The chat template already writes BOS, so tokenize its text without adding another.",
        stage="tokenizer",
        shown_by="a very short prompt", report=GITHUB + "abetlen/llama-cpp-python/issues/1501",
    ),
    Fault(
        "space_prefix", "Puts a space before the text, and after each special token.",
        lambda parts: parts.with_tokenizer(space_prefix=True),
        needs=(
            "a SentencePiece tokenizer with no space prefix",
            lambda parts: not (parts.tokenizer.space_prefix or parts.tokenizer.pre_tokenizer),
        ),
        symptom="Decoding the prompt's ids gives an extra space.",
        fix="Obey add_space_prefix, and take it as false for Gemma.",
        stage="tokenizer",
        shown_by="a very short prompt", report=LLAMA_CPP + "8248",
    ),
    Fault(
        "special_tokens_split", "Spells turn markers and other special tokens out in pieces.",
        lambda parts: parts.with_tokenizer(match_specials=False),
        symptom="Chats that are fluent, but worse.",
        fix="Cut control and user-defined tokens out of the text before merging.",
        stage="tokenizer",
        shown_by="a chat prompt, or one with indentation", report=GITHUB + "sgl-project/sglang/issues/3427",
    ),
    Fault(
        "pre_tokenizer", "Splits words by the default pattern, not the model's.",
        lambda parts: parts.with_tokenizer(pre_tokenizer=DEFAULT),
        needs=("a BPE pre-tokenizer of its own", lambda parts: parts.tokenizer.pre_tokenizer not in (None, DEFAULT)),
        symptom="Wrong arithmetic.",
        fix="Choose the pattern by tokenizer.ggml.pre.",
        stage="tokenizer",
        shown_by="a prompt with digits, contractions and punctuation", report=LLAMA_CPP + "6914",
    ),
    Fault(
        "stop_token_missing", "Does not stop at the end-of-turn token.",
        stop_token_missing,
        needs=(
            "an end-of-turn token",
            lambda parts: stop_token_missing(parts).tokenizer.stop_ids != parts.tokenizer.stop_ids,
        ),
        symptom="A good answer, and then turn after turn.",
        fix="Stop at the template's end-of-turn token as well as at EOS.",
        stage="sampler",
        shown_by="a chat prompt with a short answer", report=GITHUB + "ollama/ollama/issues/3759",
    ),
    Fault(
        "stops_at_message_end", "Stops at <|end|>, and so after the thinking and before the answer.",
        stops_at_message_end,
        needs=("the harmony format", lambda parts: parts.tokenizer.vocabulary.is_harmony),
        symptom="Thinking, and no answer.",
        fix="Stop at <|return|> and <|call|>. In this format <|end|> only closes one message of the turn.",
        stage="sampler",
        shown_by="a chat prompt, run to the end of its answer",
    ),
    Fault(
        "merges_unranked", "Merges pairs from left to right, and not by their rank.",
        lambda parts: parts.with_tokenizer(ranked_merges=False),
        symptom="Fluent answers to a prompt that was misread.",
        fix="At each step, merge the pair that comes first in the list of merges, or that has the highest score.",
        stage="tokenizer", shown_by="a prompt with long words", report=GITHUB + "ztxz16/fastllm/issues/715",
    ),
    Fault(
        "template_not_applied", "Gives the model a chat's text bare, without the template.",
        lambda parts: parts.with_tokenizer(chat_template=BARE_TEMPLATE),
        needs=("a chat template", lambda parts: parts.tokenizer.chat_template),
        symptom="The question is continued, and not answered.",
        fix="Render tokenizer.chat_template, with add_generation_prompt.",
        stage="template", shown_by="a chat prompt", report=GITHUB + "ollama/ollama/issues/6371",
    ),
    Fault(
        "template_on_raw_text", "Wraps a raw prompt in the chat template.",
        lambda parts: parts.with_tokenizer(always_chat=True),
        needs=("a chat template", lambda parts: parts.tokenizer.chat_template),
        symptom="A text is answered, and not continued.",
        fix="Give a completion's prompt to the tokenizer as it is. In ollama, set raw.",
        stage="template", shown_by="a raw prompt",
    ),
    Fault(
        "system_message_dropped", "Leaves a chat's system message out of the prompt.",
        dropping("system"),
        needs=("a chat template", lambda parts: parts.tokenizer.chat_template),
        symptom="Fluent answers that ignore their instructions.",
        fix="Hand the template every message, in order.",
        stage="template", shown_by="a chat with a system message",
    ),
    Fault(
        "tools_dropped", "Does not hand a request's tools to the template.",
        dropping("tools"), needs=template_with("tools"),
        symptom="The model never calls a tool, or makes one up.",
        fix="Give the template the request's tools, as the variable `tools`.",
        stage="template", shown_by="a chat with tools",
    ),
    Fault(
        "tool_calls_dropped", "Leaves the earlier tool calls out of the assistant's turns.",
        dropping("tool_calls"), needs=template_with("tool_calls"),
        symptom="The same tool is called again and again.",
        fix="Keep each message's tool_calls, and not only its role and content.",
        stage="template", shown_by="a chat with an earlier tool call",
    ),
    Fault(
        "tool_arguments_unparsed", "Hands the template an earlier call's arguments as a string of JSON.",
        handing(parses_arguments=False), needs=template_with("arguments"),
        symptom="The first call is right, and later ones have doubled braces or quotes.",
        fix="Parse each call's function.arguments into an object before the template is rendered.",
        stage="template", shown_by="a chat with an earlier tool call",
        report=GITHUB + "Layr-Labs/d-inference/issues/249",
    ),
    Fault(
        "reasoning_dropped", "Leaves the earlier reasoning out of the assistant's turns.",
        dropping(*REASONING), needs=template_with("think"),
        symptom="Between tool calls, the model forgets its plan.",
        fix="Keep each message's reasoning_content. The template decides how much of it is written.",
        stage="template", shown_by="a chat with reasoning before a tool call",
    ),
    Fault(
        "thinking_switch_ignored", "Does not hand enable_thinking to the template.",
        dropping("enable_thinking"), needs=template_with("enable_thinking"),
        symptom="The model thinks though it was told not to, or the other way round.",
        fix="Give the template the request's chat_template_kwargs as variables.",
        stage="template", shown_by="a chat that sets enable_thinking",
    ),
    Fault(
        "repetition_penalty", "Penalizes repeated tokens, though the caller asked for greedy text.",
        penalizing(lambda prompt, output: [*prompt, *output]),
        variants={
            "last64": penalizing(lambda prompt, output: [*prompt, *output][-PENALTY_WINDOW:]),
            "output": penalizing(lambda prompt, output: output),
        },
        default=lambda parts: 1.1, values=(1.02, 1.05, 1.1, 1.15, 1.2, 1.3, 1.5, 2),
        symptom="Fluent text that avoids its own words, and code that renames its variables.",
        fix="Leave the penalty at 1 unless the caller sets it.",
        stage="sampler", shown_by="a text that repeats its words",
        report=GITHUB + "abetlen/llama-cpp-python/issues/878",
    ),
    Fault(
        "detokenizer_bytes", "Chooses the right tokens, and prints their bytes above 127 wrongly.",
        misprinting(lambda piece: HIGH_BYTE.sub(BROKEN, piece)),
        variants={
            "latin1": misprinting(lambda piece: piece.decode("latin-1").encode()),
            "dropped": misprinting(lambda piece: HIGH_BYTE.sub(b"", piece)),
            "each_token": misprinting(lambda piece: piece.decode(errors="replace").encode()),
        },
        symptom="English is right, and accents, other scripts and emoji are broken.",
        fix="Keep each token's bytes unsigned, join them, and decode them as UTF-8 once a character is whole.",
        stage="detokenizer", shown_by="an output with accents or in another script",
        report=GITHUB + "leehack/llamadart/issues/511",
    ),
)
# fmt: on
