"""Reads real text for fitting and measuring the judge, and holds some of its languages back."""

import csv
import gettext
import gzip
import html
import json
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import regex

CODE = {
    "py",
    "go",
    "rs",
    "hpp",
    "h",
    "c",
    "js",
    "sql",
    "css",
    "json",
    "yml",
    "toml",
    "sh",
    "pl",
    "xml",
    "html",
    "s",
    "php",
}
# These are always fitted, but not on their declarations, which the test suite reads.
WIDELY_WRITTEN = [
    "am", "ar", "bg", "bn", "ca", "cs", "da", "de", "el", "en", "eo", "es", "fa", "fr", "ga", "he", "hi", "hr", "id",
    "it", "ja", "ka", "ko", "nb", "nl", "pl", "pt", "ro", "ru", "sv", "ta", "th", "tr", "uk", "vi", "zh",
]  # fmt: skip
# And so are these, or their scripts would be seen only in junk.
OWN_SCRIPT = ["bo", "chr", "dv", "gu", "hy", "iu", "km", "kn", "lo", "ml", "my", "or", "pa", "si", "te"]
ALWAYS_TESTED = regex.compile(r"q[uvwx].?|krl|olo")  # the Quechuan and Karelian languages


def part_of(kind: str, tag: str) -> str | None:
    """Of the less written languages, a sixth is for the test and a sixth for development."""
    language = regex.split("[-_@]", tag)[0]
    if kind == "browser":  # a genre that is never fitted
        return "test"
    if kind == "declarations" and language in WIDELY_WRITTEN:
        return None
    if kind not in ("declarations", "messages", "names") or language in [*WIDELY_WRITTEN, *OWN_SCRIPT, "people"]:
        return "training"
    lot = 0 if ALWAYS_TESTED.fullmatch(language) else zlib.crc32(language.encode()) % 6
    return {0: "test", 1: "development"}.get(lot, "training")


def untagged(page: str) -> str:
    """A line for each paragraph or heading."""
    blocks = regex.split(r"</(?:p|h\d|div|title|li)>", page)
    return "\n".join(filter(None, (" ".join(html.unescape(regex.sub("<[^>]+>", "", each)).split()) for each in blocks)))


def plain(messages: list[str]) -> str:
    """Those with no markup."""
    return "\n".join(text for text in messages if isinstance(text, str) and not regex.search(r"[][{}<>$|&]|''", text))


def read(path: Path) -> Iterator[tuple[str, str, str]]:
    """A file's kind of text, its language or type, and the text."""
    suffix = Path(path.name.removesuffix(".gz")).suffix[1:]
    if suffix == "mo":
        with path.open("rb") as stream:
            catalogue = vars(gettext.GNUTranslations(stream))["_catalog"]
        text = "\n".join(regex.sub("[_~&]", "", text) for key, text in catalogue.items() if key)
        yield "names" if path.name.startswith("iso_") else "messages", path.parts[-3], text
        return
    if suffix == "xpi":
        with zipfile.ZipFile(path) as archive:
            text = "".join(archive.read(name).decode() for name in archive.namelist() if name.endswith(".ftl"))
        yield "browser", path.name.split("@")[0].removeprefix("langpack-"), plain(regex.findall(r"= (.{30,})", text))
        return
    if suffix not in {*CODE, "", "csv", "md", "rst", "txt", "tex"}:
        return
    text = (gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()).decode()
    if path.parent.name == "declaration":
        yield "declarations", regex.findall(r' lang="([^"]*)"', text)[0], untagged(text).split("\n", 1)[-1]
    elif suffix == "json" and "i18n" in path.parts and "mediawiki" in path.parts:
        if path.stem != "qqq":  # the notes for translators
            yield "messages", path.stem, plain(list(json.loads(text).values()))
    elif suffix == "html" and "handbook" in str(path):
        yield "English" if path.parent.name == "en-US" else "prose", path.parent.name, untagged(text)
    elif "fortunes" in path.parts and not suffix:
        english = path.parent.name == "fortunes"
        yield (
            "English" if english else "prose",
            path.name if english else path.parent.name,
            text.replace("\n%\n", "\n\n"),
        )
    elif suffix == "csv" and "mmlu" in path.parts:
        yield "questions", path.stem, "\n".join("\n".join(row[:-1]) for row in csv.reader(text.splitlines(True)))
    elif path.name.startswith(("AUTHORS", "CREDITS")):
        yield "names", "people", text
    elif suffix in ("csv", "md", "rst", "txt"):
        yield "tables" if suffix == "csv" else "notes", suffix, text
    elif suffix == "tex" or "sympy" in path.parts or (suffix == "html" and "maxima" in str(path)):
        yield "formulas", suffix, html.unescape(regex.sub("<[^>]+>", "", text)) if suffix == "html" else text
    elif suffix in CODE:
        yield "code", suffix, text


def texts(folder: Path, part: str) -> dict[str, dict[str, list[str]]]:
    """The files' texts, by kind and by language or type."""
    found: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        with suppress(ValueError, OSError, LookupError):
            for kind, language, text in read(path):
                if part_of(kind, language) == part and len(text) > 400:
                    found[kind][language].append(text)
    return found
