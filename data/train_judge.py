"""Fits data/salad.npy, the weights by which the judge tells writing from a salad of tokens.

    python data/train_judge.py FOLDER VOCABULARY...

FOLDER holds real text: docs/judge.md lists what was used. A vocabulary is a GGUF or a SentencePiece model.
"""

import csv
import gettext
import gzip
import html
import random
import string
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from operator import methodcaller
from pathlib import Path

import numpy as np
import regex
import sentencepiece
import torch

import workbench as wb
from workbench.diagnose.judge.salad import BUCKETS, LIMIT, SHORTEST, STEP, WINDOW, features

EXAMPLES, HELD_BACK, EPOCHS, BATCH = 500_000, 20_000, 2, 256
REAL_WEIGHT = 3.0  # a false accusation costs this many misses
CODE = {"py", "go", "rs", "hpp", "h", "c", "js", "sql", "css", "json", "yml", "toml", "sh", "pl", "xml", "html", "s"}
SHARES = {
    "prose": 20, "questions": 24, "messages": 16, "code": 22, "formulas": 9, "notes": 5, "tables": 5, "lists": 4,
    "translations": 3, "two languages": 8, "titles": 3,
}  # fmt: skip
FOREIGN = regex.compile(r"(?!\p{Latin})\p{L}")
COMMONEST = "the of and a to in is for that on with as it by or"
FILLERS = [*',,..-\n\n"():;1', *(f" {word}" for word in COMMONEST.split())]
draw = random.Random(0)


def read(path: Path) -> Iterator[tuple[str, str, str]]:
    """A file's kind of text, its language or type, and the text."""
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    suffix = Path(path.name.removesuffix(".gz")).suffix[1:]
    if suffix == "mo":
        with path.open("rb") as stream:
            catalogue = vars(gettext.GNUTranslations(stream))["_catalog"]
        yield (
            "messages",
            path.parts[-3],
            "\n".join(regex.sub("[_~&]", "", text) for key, text in catalogue.items() if key),
        )
        return
    text = data.decode()
    if suffix == "html" and "handbook" in str(path):
        yield "prose", path.parent.name, regex.sub(r"\s*\n\s*", "\n", html.unescape(regex.sub("<[^>]+>", "", text)))
    elif "fortunes" in path.parts and not suffix:
        yield "prose", path.parent.name + "/" * draw.randrange(8 if path.parent.name == "fortunes" else 1), text
    elif suffix == "csv" and "mmlu" in path.parts:
        yield "questions", path.stem, "\n".join("\n".join(row[:-1]) for row in csv.reader(text.splitlines(True)))
    elif suffix in ("csv", "md", "rst", "txt"):
        yield "tables" if suffix == "csv" else "notes", suffix, text
    elif suffix == "tex" or "sympy" in path.parts or (suffix == "html" and "maxima" in str(path)):
        yield "formulas", suffix, html.unescape(regex.sub("<[^>]+>", "", text)) if suffix == "html" else text
    elif suffix in CODE:
        yield "code", suffix, text


class Writing:
    """Stretches of real text: evenly among languages, and some of them set as lists or tables."""

    def __init__(self, folder: Path) -> None:
        texts: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for path in sorted(path for path in folder.rglob("*") if path.is_file()):
            with suppress(ValueError, OSError, IndexError, LookupError):
                for kind, language, text in read(path):
                    if len(text) > 400:
                        texts[kind][language].append(text)
        self.texts = {kind: [each for each in by.values() if sum(map(len, each)) > 5000] for kind, by in texts.items()}

    def stretch(self, kind: str, length: int, files: list[str] | None = None) -> str:
        text = draw.choice(files or draw.choice(self.texts[kind]))
        start = draw.randrange(max(1, len(text) - length))
        if draw.random() < 0.7:  # most texts start with a word or a line
            start = text.rfind(draw.choice(" \n"), max(0, start - 80), start) + 1 or start
        stretch = text[start : start + length]
        return max(stretch.splitlines() or [""], key=len) if draw.random() < 0.25 else stretch

    def phrase(self, files: list[str], most: int) -> str:
        words = regex.findall(r"[\p{L}\p{M}]+", self.stretch("", 80, files))[1:-1]
        return " ".join(words[: draw.randint(1, most)])

    def number(self) -> str:
        value = draw.random() * 10 ** draw.randint(0, 5)
        return draw.choice(["{:.0f}", "{:.2f}", "{:,.0f}", "{:.1f}%", "${:.2f}", "-{:.3f}", "{:.1e}"]).format(value)

    def arranged(self, kind: str, length: int) -> str:
        files = draw.choice(self.texts[draw.choice(["questions", "questions", "prose", "messages"])])
        case, lines = methodcaller(draw.choice(["strip", "title", "capitalize"])), list[str]()
        opening, between, closing = draw.choice(
            [("| ", " | ", " |"), ("|", "|", "|"), ("", ",", ""), ("", "\t", ""), ("", ";", ""), ("", "   ", "")]
        )
        numeric = [draw.random() < 0.5 for _ in range(draw.randint(2, 6))]
        item = draw.choice(
            ["- {1}", "{0}. {1}", "* **{1}**: {2}", "{1}", "{1}: {2}", "### {1}", "{1} ({2})", "{1} → {2}"]
        )
        while sum(map(len, lines)) < length:
            if kind == "tables":
                cells = [self.number() if each and lines else case(self.phrase(files, 2)) for each in numeric]
                lines.append(opening + between.join(cells) + closing)
                if opening and len(lines) == 1:
                    lines.append("|" + (draw.choice(["---", " :--- ", "--------", ":-:"]) + "|") * len(numeric))
            elif kind == "lists":
                lines.append(item.format(len(lines) + 1, case(self.phrase(files, 3)), self.phrase(files, 6)))
            else:
                foreign = draw.choice(self.stretch("messages", 200).splitlines()[1:-1] or [""])[:60]
                lines.append(
                    draw.choice(["{}: {}", "- {}: {}", "**{}**: {}"][: 1 + len(numeric) % 3]).format(
                        self.phrase(files, 2).capitalize(), foreign
                    )
                )
        return (", " if kind == "lists" and item == "{1}" and len(numeric) % 2 else "\n").join(lines)[:length]

    def switching(self, length: int) -> str:
        """Another script with English terms in it, as programmers write, or English that quotes a few of its words."""
        foreign = next(
            text for _ in range(999) if len(regex.findall(FOREIGN, text := self.foreign(length))) > length / 3
        )
        hosts = [foreign, self.stretch("questions", length)]
        guests = [self.stretch(draw.choice(["notes", "questions", "code"]), 400), foreign]
        which, rate, gap = draw.random() < 0.2, draw.uniform(0.1, 0.35), draw.choice([" ", " ", ""])
        terms = regex.findall(r"\p{L}[\p{L}\p{M}]{1,13}", guests[which]) or ["API"]

        def insert(place: regex.Match[str]) -> str:
            term, spaced = " ".join(draw.choices(terms, k=draw.choice([1, 1, 2]))), place[0] == " "
            return (
                place[0]
                if draw.random() > rate / (1 + which)
                else f" {term} "
                if spaced
                else place[0] + gap + term + gap
            )

        return regex.sub(r" |[\p{Han}\p{Hiragana}]{2}", insert, hosts[which])[:length]

    def foreign(self, length: int) -> str:
        return self.stretch(draw.choice(["prose", "messages"]), length)

    def example(self, length: int) -> tuple[str, str]:
        (kind,) = draw.choices(list(SHARES), list(SHARES.values()))
        if kind == "two languages":
            return kind, self.switching(length)
        if kind == "titles":
            return kind, " ".join(
                regex.findall(r"\p{L}{4,}", self.stretch("questions", min(length, 120)))[1:-1]
            ).title()
        made = kind in ("lists", "translations") or (kind == "tables" and draw.random() < 0.8)
        return kind, self.arranged(kind, length) if made else self.stretch(kind, length)


def pieces(path: str) -> list[str]:
    if path.endswith(".gguf"):
        tokenizer = wb.load_tokenizer(path)
        return [tokenizer.vocabulary.piece(id).decode(errors="replace") for id in range(len(tokenizer))]
    source = sentencepiece.SentencePieceProcessor(model_file=path)
    return [piece.replace("▁", " ") for piece in source.id_to_piece(list(range(len(source))))]


class Salads:
    """Tokens drawn at random: from a whole vocabulary, or from the part of it that a broken model has settled on."""

    def __init__(self, paths: list[str]) -> None:
        self.pools = defaultdict(list)
        for tokens in map(pieces, paths):
            self.pools["any"].append(tokens)
            self.pools["common"].append(tokens[300 : len(tokens) // 6])
            self.pools["latin"].append([token for token in tokens if token.isascii()])
            self.pools["fragments"].append([token for token in tokens if token.isascii() and token[:1] != " "])
            self.pools["symbols"].append([token for token in tokens if regex.fullmatch(r" ?[\p{P}\p{S}]+", token)])
        extras = ("", "   ", string.digits + " ", string.ascii_lowercase, string.ascii_letters + string.digits + " ")
        self.pools["symbols"] += [list(string.punctuation + extra) for extra in extras] * 2

    def example(self, length: int) -> tuple[str, str]:
        (kind,) = draw.choices(["any", "common", "latin", "fragments", "symbols", "mixed"], [38, 7, 12, 6, 9, 28])
        pools = [draw.choice(self.pools["latin" if kind == "mixed" else kind])]
        if kind == "mixed":  # a model that is half broken prints the commonest tokens among the junk
            fillers = [FILLERS, draw.choices(FILLERS, k=3), draw.choice(self.pools["symbols"][:3])]
            pools, length = pools * draw.randint(2, 4) + draw.choices(fillers, [3, 2, 1], k=2), max(length, 90)
        text, count = "", 0
        while len(text) < length or count < 7:
            text, count = text + draw.choice(draw.choice(pools)), count + 1
        return kind, text


def examples(writing: Writing, salads: Salads) -> Iterator[tuple[str, bool, np.ndarray]]:
    while True:
        junk, length = draw.random() < 0.45, int(SHORTEST * (1.5 * WINDOW / SHORTEST) ** draw.random())
        kind, text = (salads if junk else writing).example(length)
        if len(text := text.strip()) >= SHORTEST:
            yield kind, junk, features(text)


def scores(weights: torch.Tensor, batch: list[tuple[str, bool, np.ndarray]]) -> torch.Tensor:
    buckets = [each.ravel() for _, _, each in batch]
    starts = torch.tensor(np.cumsum([0, *map(len, buckets[:-1])]), dtype=torch.int32)
    sums = torch.nn.functional.embedding_bag(torch.from_numpy(np.concatenate(buckets)), weights, starts, mode="sum")
    return sums[:, 0] / torch.tensor([each.shape[1] ** 0.5 for _, _, each in batch])


def main(folder: str, *vocabularies: str) -> None:
    stream = examples(Writing(Path(folder)), Salads(list(vocabularies)))
    held, training = ([next(stream) for _ in range(count)] for count in (HELD_BACK, EXAMPLES))
    weights = torch.zeros(BUCKETS, 1, requires_grad=True)
    optimizer = torch.optim.Adagrad([weights], lr=0.3, initial_accumulator_value=1e-6)
    for _ in range(EPOCHS):
        draw.shuffle(training)
        for start in range(0, EXAMPLES, BATCH):
            batch = training[start : start + BATCH]
            labels = torch.tensor([float(junk) for _, junk, _ in batch])
            cost = labels + REAL_WEIGHT * (1 - labels)
            optimizer.zero_grad()
            torch.nn.functional.binary_cross_entropy_with_logits(scores(weights, batch), labels, cost).backward()
            optimizer.step()
    rounded = (weights.detach() / STEP).round().clamp(-127, 127)
    np.save(Path(__file__).with_name("salad.npy"), rounded[:, 0].numpy().astype(np.int8))
    flagged = defaultdict(list)
    for (kind, junk, _), score in zip(held, scores(rounded * STEP, held).tolist(), strict=True):
        flagged[junk, kind].append(score > LIMIT)
    for (junk, kind), flags in sorted(flagged.items()):
        print(f"{'salad' if junk else 'real'}, {kind}: {np.mean(flags):.2%} of {len(flags)} flagged")


if __name__ == "__main__":
    main(*sys.argv[1:])
