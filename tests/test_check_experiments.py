"""`history`, `request`, `stream` and `batch`, on a toy server with each kind of bug that has been reported."""

import itertools
import json
import subprocess
import sys
import time
import urllib.request

import pytest
from real_servers import llama_server
from servers import serve
from support import run
from test_check_servers import server
from toy_server import Toy

import workbench as wb
from workbench.files.source import resolve

STAGES = ["history", "request", "stream", "batch"]
BUGS = {
    "history": [
        "the cache loses a token", "an endless cache loses a token", "a state is not rolled back",
        "a full block is run twice", "long prefixes are trimmed wrongly", "a short prompt keeps the slot's state",
        "an aborted stream leaves tokens", "the last reply is cached a token short", "a block's key ignores its parent",
        "the key ignores the system message", "the last request's stop stays", "an endless cache reuses a whole block",
        "a penalty counts the last reply", "ignore_eos stays in the slot", "the end token is listed but never run",
        "a far fork keeps the old tail",
    ],
    "request": [
        "a temperature of 0 means 1", "max_tokens is off by one", "the count is one short", "an end is called length",
        "cached tokens are not counted", "drafts are not verified", "stop is ignored", "a stop must lie in one token",
        "the stop string is printed", "a stop is called length", "seed is ignored", "a seed of 0 means none",
        "every seed is the same", "top_k is ignored", "top_k keeps one more", "top_p is ignored", "min_p is too lax",
        "a bias acts once", "later choices lose the prompt", "a stop in the prompt counts", "no seed means 0",
        "a draft from the prompt is not verified", "a penalty is a reward",
    ],
    "stream": [
        "half of each stream is lost", "the last chunk is lost", "every stream ends with stop", "a stream miscounts",
        "each token is decoded alone", "a stream's stop must lie in one token", "a stop's start leaks",
        "held text is never flushed", "the end of thinking is missed", "every call has index 0",
        "a call's last brace is lost", "held text is lost at the end token", "the token that holds a stop is lost",
        "every choice streams as the first", "blank chunks are dropped", "every finish has index 0",
    ],
    "batch": [
        "padding is not masked", "a late joiner takes another's position", "rows shift when one leaves",
        "the batch shares one sampler", "batches are greedy", "the batch shares its stop strings",
        "the batch shares a generator", "a batch breaks it", "the fifth row is another's",
        "blocks are shared before they are computed", "a long neighbour takes the window",
        "a joiner's bias goes to the first row", "the batch shares one cut", "top_p is lost in a batch",
    ],
}  # fmt: skip
BFLOAT16 = 0.08  # logits of noise, as real servers have on SmolLM2


def checked(toy, **options):
    with serve(toy) as url:
        return wb.check(None, url, **options)


def outcomes(result):
    return {row["stage"]: row["result"] for row in result.stages}


def exit_status(script, url):
    """With no site-packages, and so no workbench."""
    return subprocess.run([sys.executable, "-I", "-S", script, url], capture_output=True, check=False).returncode


@pytest.mark.slow
def test_a_sound_server_passes_with_no_source_and_says_what_needs_one(capsys):
    result = checked(Toy())
    assert result.ok and outcomes(result) == dict.fromkeys(STAGES, "passes"), result
    assert [skipped.check.split(", ")[:3] for skipped in result.unchecked] == [
        ["tokenizer", "template", "single_token"]
    ]
    assert [line for line in capsys.readouterr().err.splitlines() if line] == [f"{stage}: passes" for stage in STAGES]
    assert result.script is None and json.dumps(result.to_dict()) and result.plot().axes


@pytest.mark.slow
@pytest.mark.parametrize("logprobs", [True, False])
def test_rounding_is_no_bug(logprobs):
    result = checked(Toy(noise=BFLOAT16 if logprobs else 1e-3, logprobs=logprobs))
    assert result.ok and outcomes(result) == dict.fromkeys(STAGES, "passes"), result
    assert logprobs or "small differences" in result.summary


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "bug"), [(stage, bug) for stage in BUGS for bug in BUGS[stage]])
def test_each_bug_fails_its_own_stage_and_no_other(stage, bug):
    for _ in range(2):  # the prompts are random, and on a busy machine requests may miss each other
        result = checked(Toy(bug, batches=stage == "batch", caches=stage == "history" or "cached" in bug))
        if result.stage:
            break
    assert result.stage == stage and list(outcomes(result).values()).count("fails") == 1, result


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bug", "requests"),
    [
        ("a full block is run twice", 2),
        ("stop is ignored", 2),
        ("a call's last brace is lost", 2),
        ("padding is not masked", 4),  # three, unless a race is lost
    ],
)
def test_a_failure_is_shrunk_and_its_script_tells_the_bug_from_its_twin(tmp_path, monkeypatch, bug, requests):
    monkeypatch.setenv("WORKBENCH_API_KEY", "secret-key")
    script = tmp_path / "bug.py"
    with serve(Toy(bug, BFLOAT16)) as url, serve(Toy(noise=BFLOAT16)) as sound:
        result = wb.check(None, url, served_model='it\'s\n"""); raise SystemExit(7) # {url}')
        result.save_script(script)
        assert [exit_status(script, each) for each in (url, url, sound)] == [1, 1, 0]
    assert exit_status(script, url) == 2
    assert len(result.input) <= requests and "secret-key" not in script.read_text() + repr(result)
    assert "The fewest requests" in result._repr_html_() and result.plot().draw_narrow().axes


@pytest.mark.slow
def test_the_command_needs_no_source_and_saves_the_script(tmp_path):
    with serve(Toy("the cache loses a token")) as url:
        done = run("check", "--endpoint", url, "--save-script", tmp_path / "bug.py", "--json")
    printed = json.loads(done.stdout)
    assert (done.returncode, printed["stage"], printed["script"]) == (1, "history", (tmp_path / "bug.py").read_text())


@pytest.mark.slow
def test_a_seed_of_0_is_shown_among_the_options():
    assert "seed=0" in repr(checked(Toy("a seed of 0 means none", batches=False, caches=False)))


@pytest.mark.slow
def test_a_streams_bug_that_needs_one_text_is_shown_with_that_text():
    sound, lossy = (Toy(bug, batches=False, caches=False) for bug in ("", "half of each stream is lost"))
    unlucky = []

    def answer(request):
        body = json.loads(request.body or "{}")
        unlucky.extend([body["prompt"]] if "stream_options" in body and not unlucky else [])
        return (lossy if body.get("prompt") in unlucky else sound)(request)

    result = checked(answer)
    assert result.stage == "stream" and unlucky[0] in result.script, result


def test_the_front_door_takes_a_server_alone():
    with serve(Toy("the cache loses a token", batches=False)) as url:
        diagnosis = wb.diagnose(url)
    assert diagnosis.check.stage == "history" and "history" in diagnosis.summary and not diagnosis.assumed
    assert "The GGUF that the server runs" in repr(diagnosis)


@pytest.mark.slow
def test_a_short_context_loses_no_stage():
    sound = Toy(batches=False, caches=False)
    with serve(lambda request: (400, b"too long", {}) if len(request.body) > 550 else sound(request)) as url:
        result = wb.check(None, url)
    assert outcomes(result) == dict.fromkeys(STAGES, "passes") and "too long" in repr(result), result


def test_only_a_server_can_do_without_a_source(gemma2, tmp_path):
    with pytest.raises(wb.WorkbenchError, match="Only a server"):
        wb.check(None, gemma2)
    with pytest.raises(wb.WorkbenchError, match="There is no script"):
        wb.check(gemma2, context=8).save_script(tmp_path / "bug.py")


def breaking(sound, how, at):
    """It answers as `sound` does, but for one request."""
    numbers = itertools.count()

    def answer(request):
        if next(numbers) != at:
            return sound(request)
        if how == "dropped":
            request.connection.shutdown(2)
        time.sleep(1.5 if how == "slow" else 0)
        return 500, b'{"error": "out of luck"}', {}

    return answer


@pytest.mark.slow
@pytest.mark.parametrize(("how", "at"), [("slow", 1), ("slow", 60), ("dropped", 150), ("500", 0), ("500", 230)])
def test_one_lost_reply_is_reported_and_costs_at_most_its_stage(how, at):
    result = checked(breaking(Toy(), how, at), timeout=1)
    assert result.undecided and list(outcomes(result).values()).count("passes") >= 3, result
    assert {"slow": "timed out", "dropped": "Cannot reach", "500": "out of luck"}[how] in repr(result)


@pytest.mark.slow
@pytest.mark.parametrize("back", [1, 8, 150])
def test_nor_does_one_in_the_stages_that_have_a_source_lose_the_others(gemma2, back):
    sound, seen = server(gemma2), itertools.count()

    def with_ids(request):
        """Those that hold ids are counted from the first, which only asks whether it takes them."""
        has_ids = isinstance(json.loads(request.body or "{}").get("prompt"), list)
        return (500, b"out of luck", {}) if has_ids and next(seen) == back - 1 else sound(request)

    with serve(with_ids) as url:
        result = wb.check(gemma2, url, context=100)
    assert result.undecided and "out of luck" in repr(result) and len(result._passed) >= 10, result


@pytest.mark.slow
def test_a_server_that_hangs_costs_a_few_timeouts():
    sound, began = Toy(), time.monotonic()

    def hangs_on_streams(request):
        sound.hung = getattr(sound, "hung", False) or b"include_usage" in request.body
        time.sleep(1.5 * sound.hung)
        return sound(request)

    result = checked(hangs_on_streams, timeout=1)
    assert result.undecided and result._passed == ["history", "request"] and time.monotonic() - began < 12, result


def proxy(url, faults):
    waiting = []

    def answer(request):
        body = json.loads(request.body or "null")
        if body and "drops stop strings" in faults:
            body.pop("stop", None)
        if body and "prompt" in body and "swaps simultaneous prompts" in faults:
            waiting.append(body["prompt"])
            place = len(waiting) - 1
            time.sleep(0.005)
            body["prompt"] = waiting[place + 1] if waiting[place + 1 :] else body["prompt"]
        passed = urllib.request.Request(url + request.path, body and json.dumps(body).encode(), dict(request.headers))
        passed.remove_header("Content-length")
        try:
            reply = urllib.request.urlopen(passed)
        except urllib.error.HTTPError as refusal:
            reply = refusal
        with reply:
            events = reply.read().split(b"\n\n")
        lossy = "drops half of each stream" in faults
        return reply.status, b"\n\n".join(events[: -4 : 1 + lossy] + events[-4:]), {}

    return answer


PROXIES = {
    "drops stop strings": "request",
    "drops half of each stream": "stream",
    "swaps simultaneous prompts": "batch",
}


@pytest.mark.slow
@pytest.mark.parametrize("faults", [[], *([fault] for fault in PROXIES), list(PROXIES)], ids=str)
def test_a_real_llama_server_behind_a_proxy(faults):
    with llama_server(resolve("specimen:gemma2")) as url:
        result = checked(proxy(url, faults))
    failed = [stage for stage, outcome in outcomes(result).items() if outcome == "fails"]
    assert (failed, result.ok) == ([PROXIES[fault] for fault in faults], not faults), result
