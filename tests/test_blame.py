"""The text comes from the reference back end or another program, and is judged on the cpu back end."""

import ast
import json
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from support import edited, peer

import workbench as wb
from workbench.diagnostics.blame.doubts import signs
from workbench.diagnostics.blame.pasted import unpasted
from workbench.diagnostics.blame.replay import Routes
from workbench.diagnostics.blame.samples import read_samples
from workbench.diagnostics.blame.walk import Spelling
from workbench.faults.fault import FaultSpec
from workbench.kernels.quantized import Quant, QuantizedTensor

PROMPTS = ["Everyone has the right to", "The weather in the hills was", "Каждый человек 12"]


def printed(model, *faults, prompts=PROMPTS, tokens=32, **options):
    engine = model.on("reference").with_fault(*faults)
    kept = {key: options[key] for key in ("chat", "temperature") if key in options}
    return [
        {"prompt": p, "output": g.text, **kept}
        for p, g in zip(prompts, engine.generate_many(prompts, tokens, **options), strict=True)
    ]


def names(result):
    return {FaultSpec.parse(fault).fault for fault in result.faults}


def test_a_healthy_engine(specimen):
    result = wb.blame(specimen, printed(specimen))
    assert (result.verdict, result.faults, result.unexplained) == ("healthy", [], 0)
    assert "chat" in result.not_excluded["stop_token_missing"]


def test_short_samples_cannot_show_the_window(gemma2):
    result = wb.blame(gemma2, printed(gemma2, "sliding_window_ignored", tokens=8))
    assert (
        result.verdict == "healthy"
        and "longer than the sliding window" in result.not_excluded["sliding_window_ignored"]
    )


@pytest.mark.parametrize("fault", ["norm_plus_one", "rope_pairing", "activation_swapped"])
def test_one_fault(gemma2, fault):
    result = wb.blame(gemma2, printed(gemma2, fault))
    assert (result.verdict, result.faults, result.table["hypothesis"][0]) == ("fault", [fault], fault)
    assert wb.FAULTS[fault].fix in repr(result)
    assert result._repr_html_().count("<mark") == result.unexplained > 0


def test_a_fault_that_no_single_token_shows(gemma2):
    result = wb.blame(gemma2, printed(gemma2, "bos_missing"))
    assert (result.verdict, result.faults, result.unexplained) == ("fault", ["bos_missing"], 0)
    assert "misses slightly, but too often" in result.summary and "<mark" not in result._repr_html_()


def test_a_value_is_fitted(gemma2):
    result = wb.blame(gemma2, printed(gemma2, "rope_base:600"))
    ((name, value),) = (fault.split(":") for fault in result.faults)
    assert name == "rope_base" and float(value) == pytest.approx(600, rel=0.15)
    curve = list(result.curves["rope_base"].values())
    assert curve[0] > min(curve) < curve[-1]


def test_two_faults(gemma3):
    result = wb.blame(gemma3, printed(gemma3, "activation_swapped", "rope_local_base_ignored"))
    assert (result.verdict, names(result)) == ("fault", {"activation_swapped", "rope_local_base_ignored"})


def test_an_unknown_fault_until_the_user_adds_it(gemma2, monkeypatch):
    fault = wb.Fault("layer_skipped", "Skips layer 1.", lambda parts: parts.at("blk.1.*_out", lambda x: 0 * x))
    samples = printed(gemma2, fault)
    result = wb.blame(gemma2, samples)
    assert (result.verdict, result.faults) == ("unknown", [])
    monkeypatch.setitem(wb.FAULTS, fault.name, fault)
    assert wb.blame(gemma2, samples).faults == ["layer_skipped"]


def test_faults_that_fit_equally_are_a_tie(gemma2, monkeypatch):
    monkeypatch.setitem(wb.FAULTS, "twin", wb.Fault("twin", "The same.", wb.FAULTS["rope_pairing"].apply))
    result = wb.blame(gemma2, printed(gemma2, "rope_pairing"))
    assert (result.verdict, names(result)) == ("ambiguous", {"rope_pairing", "twin"})


@pytest.mark.parametrize("faults", [(), ("rope_pairing",)])
def test_sampled_text(gemma2, faults):
    assert wb.blame(gemma2, printed(gemma2, *faults, temperature=0.8, top_p=0.95, seed=1)).faults == list(faults)


@pytest.mark.parametrize("faults", [(), ("stop_token_missing",)])
def test_chat(gemma2, faults):
    samples = printed(
        gemma2,
        *faults,
        prompts=["No one shall be held in slavery", "No one shall be subjected to arb"],
        tokens=70,
        chat=True,
    )
    result = wb.blame(gemma2, samples)
    assert (result.verdict, result.faults) == ("fault" if faults else "healthy", list(faults))


def test_log_probabilities_show_what_greedy_text_cannot(gemma2):
    engine, samples = gemma2.on("reference").with_fault("final_softcap_missing"), []
    for prompt in PROMPTS:
        made = engine.generate(prompt, 32)
        logprobs = torch.tensor(engine.losses(made.prompt_ids + made.ids, len(made.prompt_ids))).neg().tolist()
        samples.append({"prompt": prompt, "output": made.text, "ids": made.ids, "logprobs": logprobs})
    assert wb.blame(gemma2, samples).faults == ["final_softcap_missing"]
    assert "final_softcap_missing" in wb.blame(gemma2, [s | {"logprobs": None} for s in samples]).not_excluded


def detailed(model, prompts=PROMPTS):
    engine = model.on("reference")
    return [
        {"prompt": prompt, "output": made.text, "ids": np.array(made.ids), "prompt_ids": made.prompt_ids,
         "logprobs": -engine.losses(made.prompt_ids + made.ids, len(made.prompt_ids))}
        for prompt, made in zip(prompts, engine.generate_many(prompts, 32), strict=True)
    ]  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "healthy"),
    [
        (lambda logprobs: logprobs.round(2), True),
        (lambda logprobs: logprobs - 0.16, False),
        (lambda logprobs: logprobs - 0.03, False),
        (lambda logprobs: -abs(logprobs + np.random.default_rng(0).normal(0, 0.1, len(logprobs))), False),
    ],
    ids=["two decimals", "lower", "a little lower", "noisy"],
)
def test_log_probabilities_must_agree_too(gemma2, change, healthy):
    result = wb.blame(gemma2, [sample | {"logprobs": change(sample["logprobs"])} for sample in detailed(gemma2)])
    assert result.ok == (result.verdict == "healthy") == healthy
    assert healthy or result.logprob_error > 0.02


@pytest.mark.parametrize(
    ("change", "healthy"),
    [
        (str.strip, True),
        (lambda text: "Something else altogether", False),
        (lambda text: text.replace(" ", "▁"), False),
        (lambda text: text[:20], False),
        (lambda text: text + " and more", False),
    ],
)
def test_ids_must_spell_the_output(gemma2, change, healthy):
    (sample,) = detailed(gemma2, PROMPTS[:1])
    result = wb.blame(gemma2, [sample | {"output": change(sample["output"])}])
    assert (result.verdict, "do not spell" in result.summary) == ("healthy" if healthy else "unknown", not healthy)


def test_prompt_ids_must_be_the_prompts(gemma2):
    result = wb.blame(gemma2, detailed(gemma2.with_fault("bos_missing"), PROMPTS[:1]))
    assert (result.verdict, result.faults) == ("fault", ["bos_missing"])
    assert wb.blame(gemma2, detailed(gemma2, PROMPTS[:1])[0] | {"prompt": "Another text"}).verdict == "unknown"


@pytest.mark.parametrize("template", [None, "{{ messages[0].content }}!"])
def test_a_chat_in_the_engines_own_template_is_replayed_from_its_ids(gemma2, template):
    model = replace(gemma2, parts=gemma2.parts.with_tokenizer(chat_template=template))
    result = wb.blame(model, detailed(gemma2, PROMPTS[:1])[0] | {"prompt": "Everyone has", "chat": True})
    assert result.verdict == "healthy" and result.summary.endswith("Not checked: the chat template")


def test_a_count_of_tokens_names_no_fault_that_the_text_refutes(gemma3):
    samples = [s | {"prompt_tokens": len(s["prompt_ids"]) - 1, "prompt_ids": None} for s in detailed(gemma3)]
    result = wb.blame(gemma3, samples)
    assert result.verdict == "healthy" and result.summary.endswith("Not checked: the prompts' tokens")


def test_log_probabilities_of_other_tokens_are_no_evidence(gemma2):
    (sample,) = printed(gemma2, prompts=PROMPTS[:1])
    result = wb.blame(gemma2, sample | {"logprobs": [{"token": "zz", "logprob": -0.1}] * 32})
    assert result.undecided and "Not checked: log-probabilities" in result.summary


def test_text_past_the_context_is_not_called_healthy(gemma2):
    short = replace(gemma2, parts=gemma2.parts.with_config(context_length=24))
    (sample,) = printed(gemma2, prompts=PROMPTS[:1])
    result = wb.blame(short, sample | {"output": sample["output"] + " zq#" * 9})
    assert (result.verdict, result.undecided) == ("unknown", True) and "past the model's context" in result.summary


@pytest.mark.parametrize(("name", "verdict"), [("engine", "healthy"), ("temprature", "unknown")])
def test_a_field_that_is_not_read_is_named(gemma2, name, verdict):
    result = wb.blame(gemma2, printed(gemma2, prompts=PROMPTS[:1], tokens=8)[0] | {name: 1})
    assert result.verdict == verdict and f'"{name}"' in result.summary


@pytest.mark.parametrize("output", ["", "\ufffd\ufffd🦙", " " * 9, "\udc80"])
@pytest.mark.slow
def test_odd_outputs_are_not_called_healthy(gemma2, output):
    assert (
        wb.blame(
            gemma2, [{"prompt": prompt, "output": output} for prompt in ("All human", "Everyone has the", "No one")]
        ).verdict
        != "healthy"
    )


def test_samples_as_people_save_them(tmp_path):
    records = [{"prompt": "é\u2028", "output": "a\r\nb"}, {"prompt": "c", "output": "", "extra": 1}]
    text = "\r\n\r\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    (tmp_path / "s.jsonl").write_bytes(b"\xef\xbb\xbf" + text.encode() + b"\r\n  \r\n")
    assert list(read_samples(tmp_path / "s.jsonl").values()) == list(read_samples(records).values())
    for indent in None, 2:
        (tmp_path / "s.json").write_text(json.dumps(records, indent=indent))
        assert list(read_samples(tmp_path / "s.json").values()) == list(read_samples(records).values())


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{oops", "not a line of JSON"),
        ("[1]", "must be an object"),
        ('{"prompt": "a", "completion": "b"}', 'no "output", and "completion"'),
        ('{"prompt": "a", "output": 5}', "must be text"),
        ('{"prompt": "a", "output": "b", "ids": [99999]}', "out of range"),
        ('{"prompt": "a", "output": "b", "logprobs": ["x"]}', "logprobs"),
    ],
)
def test_a_bad_line_is_named(tmp_path, gemma2, line, cause):
    (tmp_path / "s.jsonl").write_text('{"prompt": "a", "output": "b"}\n\n' + line)
    with pytest.raises(wb.WorkbenchError, match=f"line 3: .*{cause}"):
        wb.blame(gemma2, tmp_path / "s.jsonl")


@pytest.mark.benchmark
@pytest.mark.parametrize("case", ["case-02.jsonl", "case-07.jsonl", "case-10.jsonl", "case-12.jsonl"])
def test_text_from_other_engines(shared, case):
    answer = json.loads((shared / "cases/blame/answers.json").read_text())[case]
    result = wb.blame(peer("models/smol-Q8_0.gguf"), shared / "cases/blame" / case)
    assert (result.verdict, names(result)) == (answer["verdict"], set(answer["faults"]))


def test_a_file_that_gives_nan_clears_no_engine(tmp_path):
    model = wb.load(edited(tmp_path / "m.gguf", tensors={"blk.1.ffn_up.weight": lambda w: w * float("nan")}))
    result = wb.blame(model, [{"prompt": "All human", "output": model.generate("All human", 8).text}])
    assert result.verdict == "unknown" and result.undecided and "gives NaN" in result.summary


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault", ["position_offset:-prompt", "gate_up_swapped@decode", "gate_up_swapped@prefill", "rope_pairing@blk.0"]
)
def test_a_scope_or_a_value_is_found(gemma2, fault):
    assert wb.blame(gemma2, printed(gemma2, fault)).faults == [fault]


@pytest.mark.slow
def test_unknown_says_what_the_text_shows_and_what_to_run(gemma2):
    def in_decoding(parts):
        return replace(parts, decoding=parts.at("blk.*.attn_out", lambda x: x.flip(1)))

    result = wb.blame(gemma2, printed(replace(gemma2, parts=in_decoding(gemma2.parts))))
    assert (result.verdict, result.faults, list(result.table["hypothesis"])) == ("unknown", [], ["healthy"])
    assert "first token is right and the second wrong" in repr(result) and "wb.check(" in repr(result)


@pytest.mark.slow
def test_a_temperature_that_was_not_given_is_estimated(gemma2):
    samples = printed(gemma2, prompts=PROMPTS * 2, tokens=48, temperature=1.2, seed=1)
    result = wb.blame(gemma2, [sample | {"temperature": None} for sample in samples])
    assert result.undecided and result.faults == [] and result.temperature == pytest.approx(1.2, abs=0.2)


@pytest.mark.slow
def test_the_quantization_that_the_engine_ran_is_found(gemma2, tmp_path):
    matrices = {name: t for name, t in gemma2.parts.tensors.items() if t.shape[1:]}
    rng = np.random.default_rng(0)
    noisy = {n: t.values() * rng.normal(1, 0.15, t.shape).astype(np.float32) for n, t in matrices.items()}
    other = edited(tmp_path / "other.gguf", tensors={n: QuantizedTensor.of(w, Quant.Q4_0) for n, w in noisy.items()})
    result = wb.blame(gemma2, printed(wb.load(other)), quantizations=[other])
    assert (result.verdict, result.file) == ("healthy", "other.gguf") and "other.gguf" in result.summary


def test_a_loop_does_not_make_a_loud_fault_look_quiet():
    def share(tokens):
        route = SimpleNamespace(sample=SimpleNamespace(prompt="", chat=False), tokens=tokens, positions=range(1, 41))
        return list(signs(Routes(only=route), np.arange(40) < 4))[-1]

    assert share(list(range(40))).startswith("90% of the tokens are right")
    assert share([1, 2] * 20).startswith("80% of the tokens outside its loops are wrong")


PASTES = {
    "echo": lambda prompt, output: (prompt, prompt + output),
    "echo with BOS": lambda prompt, output: (prompt, f"<bos>{prompt}{output}"),
    "newline": lambda prompt, output: (prompt + "\n", output),
    "CRLF": lambda prompt, output: (prompt + "\r\n", output + "\r\n"),
    "all of llama.cpp's": lambda prompt, output: (prompt + "\n", f" {prompt}{output}\n\n"),
}


def pasted(samples, paste):
    return [dict(zip(("prompt", "output"), paste(s["prompt"], s["output"]), strict=True)) for s in samples]


@pytest.mark.parametrize("paste", PASTES)
def test_what_pasting_adds_is_no_fault(gemma2, paste):
    samples = printed(gemma2, tokens=16)
    result = wb.blame(gemma2, pasted(samples, PASTES[paste]))
    assert (result.verdict, result.unexplained) == ("healthy", 0) and result.tokens >= 45
    assert "Sample 1" in result.notes[0]


def test_tidying_a_paste_indexes_the_vocabulary_once(gemma2, monkeypatch):
    indexed = Mock(wraps=Spelling)
    monkeypatch.setattr("workbench.diagnostics.blame.replay.Spelling", indexed)
    _, notes, _ = unpasted(gemma2, read_samples(pasted(printed(gemma2, tokens=8), PASTES["all of llama.cpp's"])))
    assert notes and indexed.call_count == 1


def test_a_fault_is_named_behind_an_echo(gemma2):
    samples = pasted(printed(gemma2, "rope_pairing", tokens=16), PASTES["all of llama.cpp's"])
    assert wb.blame(gemma2, samples).faults == ["rope_pairing"]


def test_llama_cpps_mark_for_the_end_is_a_stop(gemma3):
    made = gemma3.on("reference").generate("No one shall be subjected to arbitrary arrest", 200, chat=True)
    sample = {"prompt": "No one shall be subjected to arbitrary arrest", "chat": True}
    result = wb.blame(gemma3, sample | {"output": f"{made.text} [end of text]\n\n\n"})
    assert made.stop_reason == "stop" and (result.verdict, result.unexplained) == ("healthy", 0)
    early = made.text[: made.text.index(" ", 12)]
    assert [wb.blame(gemma3, sample | {"output": early + end}).unexplained for end in ("", " [end of text]")] == [0, 1]


def test_a_real_newline_and_a_real_repetition_are_kept(gemma3):
    samples = printed(gemma3, prompts=["Article 3\n", "Everyone has the right to life.\n"], tokens=16)
    samples += printed(gemma3, prompts=["Everyone has the right"], tokens=16, chat=True)
    result = wb.blame(gemma3, samples)
    assert samples[-1]["output"].startswith(samples[-1]["prompt"])
    assert (result.verdict, result.unexplained, result.notes) == ("healthy", 0, [])


QUIET_PROMPTS = ["Everyone", "In 1948 the General Assembly didn't meet until 10 December, when"]


def test_a_fault_that_flips_only_close_choices_is_undecided_until_the_sample_that_decides(gemma2):
    samples = printed(gemma2, "bos_doubled", prompts=QUIET_PROMPTS, tokens=40)
    result = wb.blame(gemma2, samples)
    assert result.undecided and "whether it has bos_doubled" in result.summary
    asked = ast.literal_eval(result.unchecked[0].reason.partition(" after ")[2][:-1].replace("' and '", "', '"))
    assert wb.blame(gemma2, samples + printed(gemma2, "bos_doubled", prompts=asked)).faults == ["bos_doubled"]
    assert wb.blame(gemma2, printed(gemma2, prompts=[*QUIET_PROMPTS, *asked], tokens=40))


def test_a_chat_that_is_cut_off_at_its_stop_token_is_undecided(gemma3):
    made = gemma3.generate(prompt := "No one shall be subjected to arbitrary arrest", 200, chat=True)
    sample = {"prompt": prompt, "chat": True, "output": f"{made.text}<end_of_turn>"}
    assert "stop_token_missing" in wb.blame(gemma3, sample | {"finish_reason": "length"}).unchecked[0].check
    assert wb.blame(gemma3, sample | {"output": made.text, "finish_reason": "stop"})


@pytest.mark.parametrize("more", [{}, {"finish_reason": "length"}, {"finish_reason": "stop"}])
def test_an_empty_output_clears_no_engine(gemma2, more):
    empty = {"prompt": "All human beings are", "output": "", **more}
    assert not wb.blame(gemma2, empty) and not wb.blame(gemma2, [*printed(gemma2, tokens=16), empty])


@pytest.mark.parametrize("more", [{}, {"finish_reason": "length"}])
def test_an_output_that_may_have_been_lost_accuses_no_fault(gemma2, more):
    result = wb.blame(
        gemma2, [*printed(gemma2, tokens=8)[:1], {"prompt": "All human beings are", "output": "", **more}]
    )
    assert result.undecided and not result.faults and "an empty output" in result.summary


def test_a_wrong_word_is_not_forgiven_in_a_short_text(gemma2):
    sample = {"prompt": "All human beings are born", "temperature": 0}
    assert wb.blame(gemma2, sample | {"output": " free and"})
    assert not wb.blame(gemma2, sample | {"output": " free the"})


def test_a_noisy_back_end_clears_no_engine(gemma2):
    class Lossy(wb.kernels.CpuBackend):
        def linear(self, x, *matrices):
            return super().linear(x if self.is_precise else x * (torch.arange(x.shape[1]) % 4 > 0), *matrices)

    samples = printed(gemma2, "attention_scale:0.5")
    assert not wb.blame(gemma2, samples) and not wb.blame(wb.load("specimen:gemma2", Lossy()), samples)
    assert wb.blame(gemma2, printed(gemma2, tokens=8)).backend == "cpu"


def test_a_prompt_that_a_fault_makes_the_model_repeat_is_no_echo(gemma3):
    samples = printed(gemma3, "template_on_raw_text", prompts=["Everyone has the right", "No one shall"], tokens=16)
    assert all(sample["output"].startswith(sample["prompt"]) for sample in samples)
    assert wb.blame(gemma3, samples).faults == ["template_on_raw_text"]


def test_a_word_that_a_broken_model_repeats_is_no_echo(gemma2):
    samples = printed(gemma2, "nibble_sign", prompts=QUIET_PROMPTS)
    assert samples[0]["output"].startswith(samples[0]["prompt"])
    assert wb.blame(gemma2, samples).notes == []


def test_one_sample_may_have_an_echo(gemma2):
    first, *others = printed(gemma2, tokens=16)
    result = wb.blame(gemma2, [*pasted([first], PASTES["echo"]), *others])
    assert (result.verdict, result.unexplained) == ("healthy", 0) and "Sample 1" in result.notes[0]


@pytest.mark.slow
def test_log_probabilities_do_not_make_a_fault_look_chaotic(gemma3):
    engine, samples = replace(gemma3, parts=gemma3.parts.at("blk.3.ffn_out", torch.zeros_like)), []
    for prompt in "Say hello to my cat", "The capital of France":
        made = engine.generate(prompt, 32)
        logprobs = -engine.losses(made.prompt_ids + made.ids, len(made.prompt_ids))
        samples.append({"prompt": prompt, "ids": made.ids, "logprobs": logprobs})
    result = wb.blame(gemma3, samples)
    assert (result.verdict, result.faults) == ("unknown", [])


def test_samples_hold_what_python_programs_have_at_hand():
    record = {"prompt": np.arange(3), "output": "a\udcff", "token_ids": (np.int64(4), 5), "temperature": 1}
    (sample,) = read_samples(record).values()
    assert (sample.prompt_ids, sample.output, sample.ids, sample.chat) == ([0, 1, 2], "a\udcff", [4, 5], False)
