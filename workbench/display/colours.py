"""The colours that pages and plots share. Each is legible as text on white."""

import zlib

GOOD, BAD, OTHER, FAINT = "#1f6fb4", "#d1342f", "#2e8b57", "#8a8a8a"
SCRIPT_COLOURS = {
    "Latin": "#1f6fb4", "Cyrillic": "#d1342f", "Greek": "#0e9aa7", "Han": "#2e8b57", "Hiragana": "#6b9e1f",
    "Katakana": "#145a32", "Hangul": "#8e44ad", "Arabic": "#e07b00", "Hebrew": "#8c564b", "Devanagari": "#d6409f",
    "Thai": "#a69500", "Georgian": "#3b3f8f",
}  # fmt: skip
SPARE_COLOURS = ("#5f6b7a", "#b0567a", "#7a6a3a", "#4f8a8b", "#9a6fb0", "#b5651d")


def script_colour(script: str) -> str:
    return SCRIPT_COLOURS.get(script) or SPARE_COLOURS[zlib.crc32(script.encode()) % len(SPARE_COLOURS)]
