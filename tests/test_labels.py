"""A plot's labels tell its files apart, however long their names are."""

import pytest

from workbench.display.measure_plots import Dot, quality_against_cost, score_intervals
from workbench.display.quant_plots import kl_against_size

STEM, TAIL = "Meta-Llama-3.1-8B-Instruct-abliterated-long-context", "imatrix-calibrated-on-wikitext-and-code.gguf"


@pytest.mark.parametrize(
    ("names", "telling"),
    [
        ([f"{STEM}-{quant}.gguf" for quant in ("Q4_K_M", "Q4_K_S")], ["Q4_K_M", "Q4_K_S"]),
        ([f"{STEM}-{quant}-{TAIL}" for quant in ("Q4_K_M", "Q8_0", "Q4_K_S")], ["K_M", "Q8_0", "K_S"]),
        ([f"{STEM}-{a}-{STEM}-{b}-{TAIL}" for a in "12" for b in "12"], [""] * 4),
        ([f"{'模型' * 20}{end}{'文件' * 20}.gguf" for end in "甲乙"], ["", ""]),
    ],
)
def test_long_names_keep_what_tells_them_apart(names, telling):
    panels = {"mmlu": [Dot(name, (0.5, 0.4, 0.6), "matches", True, []) for name in names]}
    rows = score_intervals(panels, "")
    keyed = (
        quality_against_cost(panels, dict.fromkeys(names, (1, 1.0))),
        kl_against_size(dict.fromkeys(names, (1, 0.2, 0.1, 0.3)), None),
    )
    ticks = [figure.axes[0].get_yticklabels() for figure in (rows, rows.draw_narrow())]
    for texts in *ticks, *(figure.legends[0].texts for figure in keyed):
        labels = [text.get_text().replace("\n", "") for text in texts]
        assert len(set(labels)) == len(names) and max(map(len, labels)) <= 48
        assert not any("u2026" in label for label in labels)
        assert all(part in label for part, label in zip(telling, labels, strict=True)), labels
