"""The faults on the way from a prompt to its ids, and from the logits to a text."""

from workbench.engine.parts import Parts
from workbench.faults.fault import GITHUB, LLAMA_CPP, Fault
from workbench.text.pre_tokenizers import DEFAULT
from workbench.text.vocabulary import MESSAGE_END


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
        shown_by="a very short prompt", report=GITHUB + "EleutherAI/lm-evaluation-harness/issues/2049",
    ),
    Fault(
        "bos_doubled", "Begins the prompt with two BOS tokens.",
        lambda parts: parts.with_tokenizer(leading_bos=2),
        needs=("a BOS before each prompt", lambda parts: parts.tokenizer.leading_bos),
        symptom="Often none, or a warning from the engine.",
        fix="The chat template already writes BOS, so tokenize its text without adding another.",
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
        shown_by="a very short prompt", report=LLAMA_CPP + "8248",
    ),
    Fault(
        "special_tokens_split", "Spells turn markers and other special tokens out in pieces.",
        lambda parts: parts.with_tokenizer(match_specials=False),
        symptom="Chats that are fluent, but worse.",
        fix="Cut control and user-defined tokens out of the text before merging.",
        shown_by="a chat prompt, or one with indentation", report=GITHUB + "sgl-project/sglang/issues/3427",
    ),
    Fault(
        "pre_tokenizer", "Splits words by the default pattern, not the model's.",
        lambda parts: parts.with_tokenizer(pre_tokenizer=DEFAULT),
        needs=("a BPE pre-tokenizer of its own", lambda parts: parts.tokenizer.pre_tokenizer not in (None, DEFAULT)),
        symptom="Wrong arithmetic.",
        fix="Choose the pattern by tokenizer.ggml.pre.",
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
        shown_by="a chat prompt with a short answer", report=GITHUB + "ollama/ollama/issues/3759",
    ),
    Fault(
        "stops_at_message_end", "Stops at <|end|>, and so after the thinking and before the answer.",
        stops_at_message_end,
        needs=("the harmony format", lambda parts: parts.tokenizer.vocabulary.is_harmony),
        symptom="Thinking, and no answer.",
        fix="Stop at <|return|> and <|call|>. In this format <|end|> only closes one message of the turn.",
        shown_by="a chat prompt, run to the end of its answer",
    ),
)
# fmt: on
