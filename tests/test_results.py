"""What every result shows, and that untrusted text stays text in it."""

import io
import json
import math

import pytest
import torch
from matplotlib.colors import rgb_to_hsv, to_rgb
from support import edited

import workbench as wb
from workbench.diagnostics.judge.scripts import SCRIPTS
from workbench.diagnostics.probes import probe
from workbench.diagnostics.symptoms import symptoms
from workbench.display.colours import script_colour
from workbench.display.document import Table
from workbench.display.markdown import to_markdown
from workbench.engine.taps import tap_names
from workbench.kernels.quantized import QuantizedTensor

NASTY = "<script>alert(1)</script> $\\bad{$ \x1b[2J ![x](http:x) | ``` 語"


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    path = tmp_path_factory.mktemp("nasty") / "<script>$\\bad{$.gguf"
    tensors = {f"v.blk.0.{NASTY.replace('.', '')}norm.weight": QuantizedTensor.of(torch.rand(32).numpy())}
    model = wb.load(edited(path, keys={"general.name": NASTY, "gemma2.attn_logit_softcapping": None}, tensors=tensors))
    fault = wb.Fault(NASTY, NASTY, wb.FAULTS["rope_pairing"].apply)
    return [
        wb.inspect(path),
        model.load_report,
        model.generate(NASTY, 4),
        wb.judge(NASTY),
        wb.doctor(path),
        wb.doctor(path, probe=False).repair(path.with_suffix(".out")),
        wb.compare(model, model.with_fault(fault), NASTY),
        wb.blame(model, [{"prompt": NASTY, "output": NASTY[:9]}]),
        wb.perplexity(model, NASTY, 16),
        wb.benchmark(model, 8, 2, repeats=1),
        symptoms(model, [NASTY], ["norm_plus_one"], 8),
        wb.check(model, model.with_fault(fault), context=20),
        wb.diagnose(model, model.with_fault(fault).trace(NASTY)),
    ]


def test_every_result_shows_itself_safely(results):
    from nbconvert.filters import markdown2html

    for result in results:
        assert repr(result).startswith(result.summary[:8]) and "\x1b" not in repr(result)
        for page in result._repr_html_(), markdown2html(result.to_markdown()):
            assert "<script" not in page and "<img" not in page and "\x1b" not in page
        assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["summary"] == result.summary
        assert len(result.table)
        with pytest.raises(AttributeError):
            result.summary = ""


@pytest.mark.filterwarnings("error")
def test_every_plot_draws_with_no_missing_glyph(results):
    figures = [result.plot() for result in results if hasattr(result, "plot")] + [
        results[0].plot(0),
        results[6].plot(0),
        results[6].plot_inside(),
    ]
    assert len(figures) == 10
    for figure in [*figures, *(figure.draw_narrow() for figure in figures)]:
        figure.savefig(image := io.BytesIO())
        assert len(image.getvalue()) > 3000
        left, _, width, _ = figure.get_tightbbox().bounds
        assert left > -0.02 and left + width < figure.get_figwidth() + 0.02, f"cut off: {figure.description}"


def test_a_layers_map_shows_the_tokens_that_differ(gemma2):
    def from_the_ninth(x):
        return torch.cat([x[:8], 2 * x[8:]])

    faulty = gemma2.with_fault(wb.Fault("late", "", lambda parts: parts.at("blk.1.ffn_out", from_the_ninth)))
    comparison = wb.compare(gemma2, faulty, list(range(300, 320)))
    axes = comparison.plot(layer=1).axes[0]
    taps, warm = [tick.get_text() for tick in axes.get_yticklabels()], axes.collections[0].get_array() > 0
    assert warm[taps.index("ffn_out")].tolist() == [False] * 8 + [True] * 12 and not warm[: taps.index("ffn_out")].any()
    with pytest.raises(wb.WorkbenchError, match="0, 1, 2, 3"):
        comparison.plot(layer=4)


def test_no_script_is_painted_in_the_colour_of_errors():
    for script in SCRIPTS:
        hue = 360 * rgb_to_hsv(to_rgb(script_colour(script)))[0]
        assert 40 < hue < 300, script


def test_perplexity_scores_the_second_half_of_each_chunk(gemma2):
    model, text = gemma2.on("reference"), probe("story")
    ids, losses = model.tokenizer.encode(text), []
    for start in range(0, len(ids) - 63, 64):
        chunk = [2, *ids[start + 1 : start + 64]]
        losses += [-model.logits(chunk).log_softmax(-1)[at, chunk[at + 1]].item() for at in range(32, 63)]
    assert wb.perplexity(model, text, 64).value == pytest.approx(math.exp(sum(losses) / len(losses)), rel=1e-4)
    with pytest.raises(wb.WorkbenchError, match="too short"):
        wb.perplexity(model, "Hello")


def test_markdown_fits_a_pull_request_and_says_what_it_left_out(results):
    taps = {tap: torch.rand(4, 8) for tap in tap_names(30)}
    comparison = wb.compare(taps, taps | {"blk.23.ffn_out": torch.rand(4, 8)}, precision="float32")
    long_text = wb.judge("語`*" * 9000)
    for result in *results, comparison, long_text, wb.inspect("specimen:gemma3"):
        assert len(result.to_markdown().encode()) < 4000
    above, _, folded = comparison.to_markdown().partition("<details>")
    assert "blk.23.ffn_out" in above and "| blk.23.ffn_out |" in folded and " of 303 rows" in folded
    assert "…" in long_text.to_markdown() and long_text.to_markdown().count("```") == 2


def test_markdown_of_very_many_parts_keeps_the_first():
    text = to_markdown("Damage", [f"Error in tensor {index}." for index in range(900)])
    assert len(text) < 4000 and "Error in tensor 0." in text and "more parts are left out" in text


def test_short_markdown_is_whole():
    assert to_markdown("Fine", [Table("All", [{"n": n} for n in range(100)], folded=True)]).count("\n| ") == 102
