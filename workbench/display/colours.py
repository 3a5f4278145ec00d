"""The colours that pages and plots share. Red means wrong, so nothing else comes near it."""

import zlib

GOOD, BAD, OTHER, FAINT = "#1f6fb4", "#d1342f", "#2e8b57", "#8a8a8a"
SERIES = (GOOD, "#b08800", OTHER, "#8e44ad", "#0e9aa7", "#5f6b7a")  # for things of which none is wrong
SCRIPT_COLOURS = {
    "Latin": "#1f6fb4", "Cyrillic": "#8e44ad", "Greek": "#0e9aa7", "Han": "#2e8b57", "Hiragana": "#6b9e1f",
    "Katakana": "#1d6b3f", "Hangul": "#9a86e8", "Arabic": "#b08800", "Hebrew": "#7a6a3a", "Devanagari": "#c05fd6",
    "Thai": "#4aa3e8", "Georgian": "#4b4fb0",
}  # fmt: skip
SPARE_COLOURS = ("#5f6b7a", "#6f8f5a", "#4f8a8b", "#9a6fb0", "#6a7fc0", "#8f8a4a")


def script_colour(script: str) -> str:
    return SCRIPT_COLOURS.get(script) or SPARE_COLOURS[zlib.crc32(script.encode()) % len(SPARE_COLOURS)]
