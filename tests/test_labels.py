"""A plot's labels tell its files apart, however long their names are."""

import pandas as pd
import pytest

from workbench.display.measure_plots import kl_against_size, quality_against_cost, score_intervals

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
    line = {"benchmark": "mmlu", "score": 0.5, "low": 0.4, "high": 0.6, "correct": 5, "verdict": "matches"}
    table = pd.DataFrame({"model": names, **line})
    rows = score_intervals(table, {}, "")
    keyed = (
        quality_against_cost(table, dict.fromkeys(names, (1, 1.0))),
        kl_against_size(pd.DataFrame({"file": names, "size": 1, "kl": 0.2, "kl_low": 0.1, "kl_high": 0.3}), None),
    )
    ticks = [figure.axes[0].get_yticklabels() for figure in (rows, rows.draw_narrow())]
    for texts in *ticks, *(figure.legends[0].texts for figure in keyed):
        labels = [text.get_text().replace("\n", "") for text in texts]
        assert len(set(labels)) == len(names) and max(map(len, labels)) <= 48
        assert not any("u2026" in label for label in labels)
        assert all(part in label for part, label in zip(telling, labels, strict=True)), labels
