"""The experiments. Each has a design, which builds two sets of requests, and the rules by which they must agree."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from workbench.diagnostics.check.experiments import batch, designs, history, rules
from workbench.diagnostics.check.experiments.designs import STREAMED, ending, in_chat, options, repeated, stops
from workbench.diagnostics.check.experiments.rules import Rule
from workbench.diagnostics.check.experiments.survey import HOT, Survey
from workbench.diagnostics.check.experiments.trial import Answer, Trial
from workbench.runners.dialects import FLUSH_AT_THE_END, LAST_FLUSH, STOP_INSIDE_A_TOKEN


class Sign(NamedTuple):
    """What the answers must show for an experiment to count."""

    shown: Callable[..., Any]
    otherwise: str
    tries: int = 3


def has_stop(a: Answer, b: Answer) -> bool:
    return any(stop[:-1] in a.text for stop in rules.stops_of(b))


def splits_a_character(a: Answer, b: Answer) -> bool:
    """Then the text has one that no token has, or the server has left its pieces out of the list."""
    spelt = "".join(token for token, _ in a.steps)
    unlisted = sum(bool(token) for token, _ in a.steps) < a.usage.get("completion_tokens", 0) - 1
    wide = [each for each in a.text if not each.isascii() and each != "\ufffd"]
    return any(unlisted or each not in spelt for each in wide)


def has_white_space(a: Answer, b: Answer) -> bool:
    return any(rules.spelt(token).isspace() for token, _ in a.steps) or (not a.steps and "\n" in a.text)


PRINTS = Sign(lambda a, b: a.text or a.thinking, "The model printed nothing.")
ANYTHING = Sign(lambda *answers: True, "")
STOPS = Sign(has_stop, "The model printed nothing to stop at.", 5)
ACTS = Sign(lambda a, b: a.whole != b.whole, "It had no effect, so the server seems to lack it.", 2)
CHOICES = Sign(lambda a, b: a.others or b.others, "The server gave one choice.", 1)
LISTS = Sign(lambda a, b: any(len(top) > 1 for _, top in b.steps), "The server lists no rivals of a drawn token.", 1)
RESUMES = Sign(lambda twin, a, b: rules.resumed(a, b).steps, "A reply's text did not give its own tokens again.")
SPLITS = Sign(
    lambda a, b: splits_a_character(a, b) or a.text != b.text, "The model spelt no character in several tokens.", 2
)
SPACES = Sign(
    lambda a, b: has_white_space(a, b) or a.text != b.text, "The model chose no token that is only white space."
)
CALLS = Sign(lambda a, b: a.calls or (b.calls and a.finish == "stop"), "The model called no tool.", 1)


class Experiment(NamedTuple):
    stage: str
    name: str
    build: Callable[[Survey], Trial]
    rules: Sequence[Rule]
    sign: Sign = PRINTS
    needs: Sequence[str] = ()  # of the server: options, and what `Survey.lack` knows
    after: str = ""  # another, whose failure would fail this one too
    spoils: bool = False  # if it fails, the stages that have a reference would fail by it too


SAME = (rules.answered, rules.same_odds, rules.same_text)
COUNTED = (*SAME, rules.same_counts)
STREAM = (rules.answered, rules.same_text, rules.same_odds, rules.same_counts)  # a lost chunk shifts the odds too
BUDGET = (rules.true_counts, rules.cut_short, rules.same_counts)
TWINS = (rules.like_its_twins,)
STOPPED, DRAWN, CUT = (rules.stopped,), (rules.same_draws,), (rules.within_the_cut,)
NO_PATTERN = "§|."  # a stop that is in no text, unless it is taken for a regular expression

# fmt: off
EXPERIMENTS = [
    Experiment("history", "a prompt after others that share its start", history.short_prefixes, SAME, ANYTHING),
    Experiment("history", "a prompt of whole blocks, again", history.whole_blocks, SAME, ANYTHING),
    Experiment("history", "a prompt that goes past cached blocks", history.past_the_blocks, SAME, ANYTHING),
    Experiment("history", "a prompt that forks inside a block", history.inside_a_block, TWINS, ANYTHING, ["logprobs"]),
    Experiment("history", "a prompt that forks after 512 tokens", history.far_fork, SAME, ANYTHING, ["room"]),
    Experiment("history", "a very short prompt after a long one", history.short_after_long, SAME, ANYTHING),
    Experiment("history", "one text after two openings", history.other_openings, SAME, ANYTHING),
    Experiment("history", "a prompt that holds the last reply", history.continued, [rules.goes_on], RESUMES,
               ["raw", "logprobs"]),
    Experiment("history", "a chat's next turn", history.next_turn, SAME, ANYTHING, ["chat"]),
    Experiment("history", "a chat that holds its own last reply", history.after_its_own_reply, TWINS, ANYTHING,
               ["chat", "logprobs", "an end"]),
    Experiment("history", "a chat after another system message", history.other_system, SAME, ANYTHING, ["chat"]),
    Experiment("history", "a request after one with other options", history.after_other_options, SAME, ANYTHING),
    Experiment("history", "a request that leaves its options unset", history.after_its_defaults, DRAWN,
               after="a temperature of 0"),
    Experiment("history", "a request with penalties, again", history.penalized_again, DRAWN,
               after="a temperature of 0"),
    Experiment("history", "a request after an abandoned stream", history.after_hanging_up, SAME, ANYTHING),

    Experiment("request", "a temperature of 0", repeated({}), DRAWN, spoils=True),
    Experiment("request", "max_tokens", options({"tokens": 1}, {"tokens": 6}), BUDGET, spoils=True),
    Experiment("request", "max_tokens in a chat", in_chat({"tokens": 3}), BUDGET, needs=["chat"], spoils=True),
    Experiment("request", "the counts of a cached prompt", options(*[{"cache": "{salt}", "tokens": 1}] * 2),
               [rules.same_counts, rules.true_counts], spoils=True),
    Experiment("request", "a reply that ends by itself", ending({}), [rules.true_counts], ANYTHING,
               ["chat", "an end"]),
    Experiment("request", "a request without logprobs", options({"top": 0}), [rules.same_text, rules.same_counts],
               needs=["logprobs"]),
    Experiment("request", "a prompt that invites wrong drafts", designs.lured,
               [rules.takes_the_likeliest, rules.same_text], needs=["raw", "logprobs"]),
    Experiment("request", "stop", options({"stop": [NO_PATTERN, "{words}", "{a}"]}), STOPPED, STOPS),
    Experiment("request", "stop in a chat", in_chat({"stop": "{words}"}), STOPPED, STOPS, ["chat"]),
    Experiment("request", "a text's stop outside a list", options({"stop": "{words}"}), STOPPED, ACTS),
    Experiment("request", "stop inside a token",
               stops(["{end}", "{inside}"], ["{end}"], ["{end}§"], ["{within}"], ["{start}"]), STOPPED, STOPS,
               [STOP_INSIDE_A_TOKEN]),
    Experiment("request", "penalties", designs.penalized, [rules.takes_the_likeliest], ACTS, ["raw", "logprobs"],
               after="a prompt that invites wrong drafts"),
    Experiment("request", "seed", repeated({}, temperature=HOT, seed=7), DRAWN, needs=["sampling"]),
    Experiment("request", "a seed of 0", repeated({}, temperature=HOT, seed=0), DRAWN, needs=["sampling"]),
    Experiment("request", "another seed", options({"seed": 8}, temperature=HOT, seed=7), [rules.other_draws],
               needs=["sampling"]),
    Experiment("request", "no seed", options({}, temperature=HOT), [rules.other_draws], needs=["sampling"]),
    Experiment("request", "a top_k of 1", options({"temperature": HOT, "top_k": 1, "top": 0}), [rules.same_text],
               needs=["sampling", "top_k"]),
    Experiment("request", "top_k", designs.cut(top_k=2), CUT, LISTS, ["sampling", "top_k"]),
    Experiment("request", "top_p", designs.cut(top_p=0.2), CUT, LISTS, ["sampling", "repeat_penalty"]),
    Experiment("request", "min_p", designs.cut(min_p=0.7), CUT, ACTS, ["sampling", "min_p"]),
    Experiment("request", "logit_bias", designs.with_bias, [rules.biased], ACTS, ["logit_bias"]),
    Experiment("request", "n", options({"n": 2, "temperature": 0.01, "top": 0}), [rules.choices_alike], CHOICES, ["n"],
               after="prompts of mixed lengths at once"),  # the choices are a batch

    Experiment("stream", "a streamed text", options(STREAMED), STREAM),
    Experiment("stream", "a streamed chat", in_chat(STREAMED), STREAM, needs=["chat"]),
    Experiment("stream", "a stream that ends by itself", ending(STREAMED), STREAM, ANYTHING, ["chat", "an end"]),
    Experiment("stream", "characters that span chunks", designs.wide_characters, STREAM, SPLITS),
    Experiment("stream", "white space in a streamed chat", designs.white_space, STREAM, SPACES, ["chat"]),
    Experiment("stream", "a stop that spans chunks", designs.stops_in_stream, STOPPED, STOPS, after="stop"),
    Experiment("stream", "a stop that spans a chat's chunks", in_chat(STREAMED | {"stop": ["{words}"]}), STOPPED, STOPS,
               ["chat"], after="stop in a chat"),
    Experiment("stream", "text that is held back for a stop", stops(["{end}§"], ["{words}§"], **STREAMED), STOPPED,
               STOPS, [LAST_FLUSH], after="stop"),
    Experiment("stream", "text that is held back when the model ends", ending(STREAMED | {"stop": ["{end}§"]}),
               STOPPED, STOPS, ["chat", "an end", FLUSH_AT_THE_END], after="stop in a chat"),
    Experiment("stream", "streamed choices", options(STREAMED | {"top": 0}, n=2, temperature=0.01),
               [rules.choices_alike], CHOICES, ["n"], after="n"),
    Experiment("stream", "streamed choices of a chat", in_chat(STREAMED | {"top": 0}, n=2, temperature=0.01),
               [rules.choices_alike], CHOICES, ["chat", "n"], after="n"),
    Experiment("stream", "streamed thinking", designs.thinking, STREAM, needs=["chat", "thinking"]),
    Experiment("stream", "streamed calls of tools", designs.tool_call, STREAM, CALLS, ["chat"],
               after="a request without logprobs"),

    Experiment("batch", "prompts of mixed lengths at once", batch.mixed_lengths, COUNTED, ANYTHING),
    Experiment("batch", "requests that join and leave a batch", batch.late_joiners, COUNTED, ANYTHING),
    Experiment("batch", "many requests at once", batch.crowd, COUNTED, ANYTHING),
    Experiment("batch", "prompts that share a prefix, at once", batch.shared_prefix, COUNTED, ANYTHING),
    Experiment("batch", "a new prefix, twice in one step", batch.new_prefix, TWINS, ANYTHING, ["logprobs"]),
    Experiment("batch", "a long prompt beside a short one", batch.long_among_short, COUNTED, ANYTHING),
    Experiment("batch", "a request beside an abandoned stream", batch.beside_hanging_up, COUNTED, ANYTHING),
    Experiment("batch", "a request among others with other options", batch.among_other_options, COUNTED, ANYTHING),
    Experiment("batch", "a request that others with options join", batch.joined_by_other_options, COUNTED, ANYTHING),
    Experiment("batch", "top_k among requests with none", batch.cut_in_company(temperature=HOT, top_k=2), CUT, LISTS,
               ["sampling", "top_k"], after="top_k"),
    Experiment("batch", "top_p among requests with none", batch.cut_in_company(temperature=1, top_p=0.2), CUT, LISTS,
               ["sampling", "repeat_penalty"], after="top_p"),
    Experiment("batch", "streams at once", batch.streams_at_once, COUNTED, ANYTHING, after="a streamed text"),
    Experiment("batch", "a seeded request among others", batch.draws_in_company,
               [rules.same_draws, rules.still_draws], needs=["sampling"], after="seed"),
]
# fmt: on
