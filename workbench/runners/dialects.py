"""How each kind of server departs from OpenAI's interface. No other module knows one by name."""

from typing import Any, NamedTuple

TOP = 20  # the most log-probabilities for one token that OpenAI's interface allows
STOP_INSIDE_A_TOKEN = "stop inside a token"
LAST_FLUSH = "a stream's last flush"  # of the text that it held back, as the start of a stop string
FLUSH_AT_THE_END = "a stream's last flush when the model ends by itself"


class Route(NamedTuple):
    path: str
    fields: dict[str, Any]  # that the request needs
    answer: tuple[str, ...]  # the keys that lead to it in the reply


class Dialect(NamedTuple):
    name: str = "the server"
    sign: str = ""  # is in its answer to a plain completion, or in its refusal of one
    lacks: frozenset[str] = frozenset()  # options that it takes in silence, and defects that every copy of it has
    top: int = TOP
    flags_logprobs: bool = False  # a completion asks for them as a chat does
    hides_choice: bool = False  # with the likeliest tokens, it gives one of those in place of the chosen one
    templates_text: bool = False  # by OpenAI's routes, so a text must go by ollama's own
    rendering: Route = Route("apply-template", {}, ("prompt",))  # of a chat. This is llama-server's.


# llama-server, vLLM and SGLang ignore each other's fields, so one request suits them all.
COMMON = Dialect()
LLAMA_SERVER = Dialect("llama-server", sign="predicted_per_token_ms", lacks=frozenset([LAST_FLUSH]))
OLLAMA = Dialect(
    "ollama",
    sign="fp_ollama",
    lacks=frozenset(["top_k", "min_p", "n", "logit_bias", "repeat_penalty", "tool_choice", "chat_template_kwargs"]),
    templates_text=True,
    rendering=Route(
        "v1/chat/completions", {"_debug_render_only": True, "max_tokens": 1}, ("_debug_info", "rendered_template")
    ),
)
MLX = Dialect(
    "mlx_lm.server",
    sign="logprobs must be of type bool",
    lacks=frozenset(["n", "tool_choice", STOP_INSIDE_A_TOKEN, FLUSH_AT_THE_END]),  # to it, a stop is a list of tokens
    top=11,
    flags_logprobs=True,
    hides_choice=True,
)


def dialect_of(answer: str) -> Dialect:
    return next(dialect for dialect in (OLLAMA, MLX, LLAMA_SERVER, COMMON) if dialect.sign in answer)


def penalties(repetition: float) -> dict[str, Any]:
    """Under each server's name for it, and with no other penalty."""
    return {
        "frequency_penalty": 0,
        "presence_penalty": 0,
        "repeat_penalty": repetition,
        "repetition_penalty": repetition,
    }
