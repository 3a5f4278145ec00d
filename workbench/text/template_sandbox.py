"""A program that renders chat templates: one JSON request a line in, one reply a line out.

Jinja's sandbox keeps a template from Python's internals. It does not bound time or memory; this process does.
"""

import functools
import json
import resource
import signal
import sys
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

MEMORY = 512 << 20
ADDED_CHARACTERS = 1 << 20  # the most that the output may exceed the request by


def raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


@pass_context
def strftime_now(context: Context, pattern: str) -> str:
    date = context.get("fixed_date")
    return (datetime.fromisoformat(date) if date else datetime.now()).strftime(pattern)


def tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own escapes HTML, and templates are not written for that."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training, and prints what it encloses."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def serve(seconds: float) -> None:
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, GenerationTag]
    )
    jinja.globals.update(raise_exception=raise_exception, strftime_now=strftime_now)
    jinja.filters["tojson"] = tojson
    compiled = functools.lru_cache(jinja.from_string)
    for line in sys.stdin:
        request = json.loads(line)
        # Processor time, which a busy machine does not stretch. Its signal ends the process, inside C calls too.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            reply = {"text": compiled(request["template"]).render(request["variables"])}
            if len(reply["text"]) > len(line) + ADDED_CHARACTERS:
                reply = {"error": f"its output is over the limit of {ADDED_CHARACTERS:,} added characters"}
        except MemoryError:
            reply = {"error": f"it ran past the memory limit of {MEMORY >> 20} MB"}
        except Exception as error:
            reply = {"error": f"{type(error).__name__}: {str(error)[:300]}"}
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    serve(float(sys.argv[1]))
