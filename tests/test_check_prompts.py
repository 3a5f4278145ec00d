"""The stages `tokenizer` and `template`, on a server that renders chats with transformers, and `blame` on chats."""

import json
import subprocess
import unicodedata
from dataclasses import replace
from functools import partial

import pytest
import transformers as hf
from servers import program, serve
from support import ROOT, peer
from transformers.utils.chat_template_utils import render_jinja_template

import workbench as wb
from workbench.diagnostics.check.prober import Prober
from workbench.diagnostics.check.prompts import CHATS, TOOLS, plan, sound_texts, why_not
from workbench.diagnostics.check.reading import split
from workbench.diagnostics.check.serving import Serving, with_serving
from workbench.files.source import resolve
from workbench.runners.runner import Options
from workbench.runners.server import Server
from workbench.text.handover import REASONING

TEMPLATE = (
    "{{ bos_token }}{% if tools %}<start_of_turn>system\n{{ tools | tojson }}<end_of_turn>\n{% endif %}"
    "{% for m in messages %}<start_of_turn>{{ m.role }}\n{{ m.reasoning_content }}{{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "<end_of_turn>\n{% endfor %}<start_of_turn>model\n{% if enable_thinking is not false %}<think>{% endif %}No one"
)
LLAMA_CPP = "src/*/vendor/llama.cpp/models"
PUBLISHED = [
    "Qwen-Qwen2.5-7B-Instruct", "Qwen3.5-4B", "google-gemma-4-31B-it", "meta-llama-Llama-3.1-8B-Instruct", "GLM-4.6",
    "mistralai-Mistral-Nemo-Instruct-2407", "openai-gpt-oss-120b", "deepseek-ai-DeepSeek-V3.1",
    "meetkai-functionary-medium-v3.1",
]  # fmt: skip


@pytest.fixture(scope="module")
def model(gemma2):
    return replace(gemma2, parts=gemma2.parts.with_tokenizer(chat_template=TEMPLATE))


@pytest.fixture(scope="module")
def baseline(model):
    return with_serving(wb.check(model, context=20)._baseline)


def rendered(request, template=TEMPLATE, parses=True):
    request = json.loads(json.dumps(request))
    for call in [call for message in request["messages"] for call in message.get("tool_calls", ()) if parses]:
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    variables = {"bos_token": "<bos>", "eos_token": "<eos>", **request.get("chat_template_kwargs", {})}
    options = {"tools": request.get("tools"), "chat_template": template, "add_generation_prompt": True}
    return render_jinja_template([request["messages"]], **options, **variables)[0][0].removeprefix("<bos>")


def without(*names):
    """A renderer that loses fields of the request, keys of each message, or the messages of a role."""

    def kept(fields):
        return {key: value for key, value in fields.items() if key not in names}

    def render(request):
        return rendered(kept(request) | {"messages": [kept(m) for m in request["messages"] if m["role"] not in names]})

    return render


def with_tools(change):
    return lambda request: rendered(request | {"tools": list(map(change, request.get("tools", ())))})


def server(model, render=rendered, read=str, tells="count", refuses=None):
    def answer(request):
        if not request.path.endswith("completions"):
            return 404, b"{}", {}
        asked = json.loads(request.body)
        if refuses and "tools" in asked:
            return *refuses, {}
        ids = asked.get("prompt") or render(asked)
        ids = model.tokenizer.encode(read(ids)) if isinstance(ids, str) else ids
        top = model.logits(ids)[-1].log_softmax(0).topk(20)
        top = [{"id": id, "token": "", "logprob": p} for p, id in zip(*(x.tolist() for x in top), strict=True)]
        choice = {"text": "", "message": {"content": ""}, "logprobs": {"content": [top[0] | {"top_logprobs": top}]}}
        told = {"ids": {"prompt_token_ids": ids}, "count": {"usage": {"prompt_tokens": len(ids)}}, "nothing": {}}
        return 200, json.dumps({"choices": [choice]} | told[tells]).encode(), {}

    return answer


def checked(baseline, answer, noise=1e-4):
    """The first failure of the two stages, and their record."""
    with serve(answer) as url:
        client = Server(url, Options())
        Prober(baseline, client)  # which tells the client the vocabulary
        serving = Serving(baseline, client, noise)
        return serving.prompts("tokenizer") or serving.prompts("template"), serving


@pytest.mark.parametrize(
    "render",
    [
        rendered,
        with_tools(lambda tool: json.loads(json.dumps(tool, sort_keys=True))),
        with_tools(lambda tool: tool | {"function": tool["function"] | {"strict": None}}),
    ],
)
def test_sound_servers_pass_every_probe(model, baseline, render):
    failure, serving = checked(baseline, server(model, render, tells="ids"))
    assert (failure, serving.passed, serving.skipped) == (None, ["tokenizer", "template"], [])


@pytest.mark.slow
@pytest.mark.parametrize(("tells", "noise"), [("ids", 1e-4), ("count", 1e-4), ("nothing", 1e-4), ("count", None)])
@pytest.mark.parametrize(
    ("render", "fault", "shown"),
    [
        (without("system"), "system_message_dropped", "Answer in French"),
        (without("tools"), "tools_dropped", '"type"'),
        (without("tool_calls"), "tool_calls_dropped", "get_weather"),
        (without(*REASONING), "reasoning_dropped", "I must look"),
        (without("chat_template_kwargs"), "thinking_switch_ignored", "<think>"),
        (partial(rendered, parses=False), "tool_arguments_unparsed", "Oslo"),
    ],
)
def test_a_part_of_a_chat_that_is_lost_is_named_and_shown(model, baseline, render, fault, shown, tells, noise):
    failure, _ = checked(baseline, server(model, render, tells=tells), noise)
    assert (failure.stage, failure.faults) == ("template", [fault]) and shown in failure.detail


def test_a_server_may_keep_earlier_reasoning_by_default(gemma2):
    template = "{% for m in messages %}{{ '<think></think>' if preserve_thinking }}{{ m.content }}{% endfor %}"
    request = CHATS[1].request
    kept = rendered(request | {"chat_template_kwargs": {"preserve_thinking": True}}, template)
    sound = sound_texts(replace(gemma2.tokenizer, chat_template=template), request)
    assert sound == [rendered(request, template), kept]


def test_a_mistake_that_has_no_name_is_shown(model, baseline):
    escaping = server(model, lambda request: rendered(request).replace("'", "\\u0027"), tells="ids")
    failure, _ = checked(baseline, escaping)
    assert (failure.faults, failure.prompt["tools"]) == ([], TOOLS) and "u0027" in failure.detail


@pytest.mark.parametrize(
    ("refuses", "essential"),
    [((400, b"no parser"), False), ((500, b"tools param requires --jinja flag"), False), ((500, b"crash"), True)],
)
def test_a_refused_probe_loses_no_other(model, baseline, refuses, essential):
    failure, serving = checked(baseline, server(model, without(*REASONING), tells="ids", refuses=refuses))
    gaps = {gap.check: gap.essential for gap in serving.skipped}
    assert gaps == {"the template on tools": essential, "the template on two tool calls at once": essential}
    assert failure.faults == ["reasoning_dropped"]


def test_what_a_template_does_not_use_is_listed(gemma2):
    unasked = {what for _, what, _ in plan(gemma2.tokenizer, 1000)["unasked"]}
    assert {"the template on tools", "the template on the switch for thinking"} <= unasked
    assert "the template on several turns" not in unasked


@pytest.mark.parametrize(
    ("read", "culprit"),
    [
        (str.rstrip, "\n"),
        (lambda text: text.replace("\r\n", "\n"), "\r\n"),
        (lambda text: text.replace("\u00a0", " "), "\u00a0"),
        (lambda text: text.replace("\u200d", ""), "\u200d"),
        (partial(unicodedata.normalize, "NFC"), "\u0301\u0323\u0302"),
        (lambda text: text.replace("<eos>", ""), "<eos>"),
    ],
)
def test_a_misread_text_is_shrunk(model, baseline, read, culprit):
    failure, _ = checked(baseline, server(model, read=read, tells="ids"))
    assert failure.stage == "tokenizer" and len(failure.prompt) <= 5 and set(culprit) & set(failure.prompt)


@pytest.mark.parametrize(("tells", "read"), [("nothing", str), ("count", lambda text: f"{text} and more")])
def test_counts_that_tell_nothing_neither_pass_nor_fail(model, baseline, tells, read):
    failure, serving = checked(baseline, server(model, read=read, tells=tells), noise=None)
    assert (failure, serving.passed) == (None, [])
    assert [gap.check for gap in serving.skipped] == ["the tokenizer", "the template"]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_baseline_checks_what_it_holds(gemma2, version):
    stored = wb.check(ROOT / f"tests/stored/baseline-{version}.npz")._baseline
    render = partial(rendered, template=gemma2.tokenizer.chat_template)
    failure, serving = checked(stored, server(gemma2, render))
    assert (failure, serving.passed) == (None, ["tokenizer", "template"])
    assert sum("Save it again" in gap.reason for gap in serving.skipped) == (2 if version == 1 else 0)
    assert checked(stored, server(gemma2, lambda request: "Hello"))[0].stage == "template"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("render", "faults"),
    [
        (rendered, []),
        (with_tools(lambda tool: tool | {"function": tool["function"] | {"strict": None}}), []),
        (partial(rendered, parses=False), ["tool_arguments_unparsed"]),
        (without("tools"), ["tools_dropped"]),
    ],
)
def test_blame_renders_tools_and_calls_as_servers_do(model, render, faults):
    request = next(chat.request for chat in CHATS if chat.name == "two tool calls at once")
    made = model.generate(model.tokenizer.encode(render(request)), 24)
    result = wb.blame(model, request | {"output": made.text, "prompt_tokens": len(made.prompt_ids)})
    assert (result.verdict, result.faults, result.unchecked) == ("fault" if faults else "healthy", faults, [])


@pytest.mark.parametrize(("printed", "text"), [("'' + ARGUMENTS", '{"city":"Oslo"}'), ("ARGUMENTS.city", "Oslo")])
def test_arguments_are_parsed_unless_the_template_was_written_for_strings(gemma2, printed, text):
    template = f"{{{{ {printed} }}}}".replace("ARGUMENTS", "messages[1].tool_calls[0].function.arguments")
    call = {"function": {"name": "f", "arguments": '{"city":"Oslo"}'}}
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": None, "tool_calls": [call]}]
    assert replace(gemma2.tokenizer, chat_template=template).render_chat(messages) == text


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_templates_render_as_in_llama_server_and_transformers(gemma2, name):
    path = peer(f"{LLAMA_CPP}/templates/{name}.jinja")
    tokenizer = replace(gemma2.tokenizer, chat_template=path.read_text())
    requests = [chat.request for chat in CHATS if not why_not(tokenizer, chat)]
    command = [peer("llama/bin/llama-server"), "-m", resolve("specimen:gemma2"), "--host", "127.0.0.1", "-t", 1]
    assert len(requests) >= 5
    with program([*command, "--jinja", "--chat-template-file", path], "/health") as url:
        for request in requests:
            (messages, fields), sound = split(request), sound_texts(tokenizer, request)
            assert Server(url, Options()).reading_of(messages, **fields) in sound
            assert rendered(request, tokenizer.chat_template) in sound


def planned_texts(path):
    return [(text, ids) for _, text, ids in plan(wb.load_tokenizer(path), 1000)["prompts"] if isinstance(text, str)]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama-spm", "phi-3", "qwen2"])
def test_llama_cpp_reads_the_texts_soundly(tmp_path, name):
    path = peer(f"{LLAMA_CPP}/ggml-vocab-{name}.gguf")
    command = [peer("llama/bin/llama-tokenize"), "-m", path, "-f", tmp_path / "text", "--ids", "--no-escape"]
    for text, sound in planned_texts(path):
        (tmp_path / "text").write_bytes(text.encode())
        assert json.loads(subprocess.run(command, capture_output=True, check=True).stdout) in sound, text


@pytest.mark.slow
def test_transformers_reads_the_texts_soundly():
    tokenizer = hf.AutoTokenizer.from_pretrained(peer("models/smol"))
    for text, sound in planned_texts(peer("models/smol-Q8_0.gguf")):
        assert tokenizer.encode(text) in sound, text
