"""Fits data/salad.npy, the weights by which the judge tells writing from junk.

    python data/train_judge.py FOLDER OUTPUTS VOCABULARY...

FOLDER holds real text: data/README.md lists what was used. OUTPUTS is the training part from judge_outputs.py.
A vocabulary is a GGUF or a SentencePiece model, and the first is that of the outputs.
"""

import base64
import json
import random
import string
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from operator import methodcaller
from pathlib import Path

import numpy as np
import regex
import sentencepiece
import torch
from judge_outputs import LOOPING, UNLIKELY  # type: ignore[import-not-found]
from judge_texts import texts  # type: ignore[import-not-found]
from torch.nn.functional import cross_entropy, embedding_bag, pad

import workbench as wb
from workbench.diagnostics.judge.salad import BUCKETS, KNOWN_SCRIPTS, SHORTEST, STEP, WIDTH, WINDOW, features

REAL, SALAD, CIRCLING = range(3)
BATCHES, BATCH, HIDDEN = 8000, 256, 32
DROPOUT = 0.15  # of the features, so that no verdict hangs on knowing the language
LONG_ENOUGH = 12  # tokens of an output, and outputs of a fault, to be sure that it prints junk
SHARES = {
    "declarations": 22, "messages": 18, "ciphered": 14, "prose": 6, "English": 16, "questions": 22, "sound outputs": 5,
    "code": 24, "formulas": 10, "notes": 10, "tables": 7, "lists": 6, "names": 5, "translations": 3, "two languages": 8,
    "titles": 2, "keys": 1, "chat": 5,
}  # fmt: skip
SALADS = {"any": 22, "common": 10, "latin": 20, "words": 16, "fragments": 5, "symbols": 6, "mixed": 16, "one script": 5}
FOREIGN = regex.compile(r"(?!\p{Latin})\p{L}")
COMMONEST = "the of and a to in is for that on with as it by or"
FILLERS = [*',,..-\n\n"():;1', *(f" {word}" for word in COMMONEST.split())]
VOWELS, CONSONANTS = "aeiou", "bcdfghjklmnpqrstvwxyz"
OTHER_VOWELS = [
    "aa", "ee", "ii", "oo", "uu", "ai", "ä", "ö", "ü", "á", "é", "í", "ã", "õ", "ɨ", "ɛ", "ɔ", "ə", "ʉ", "ë", "y", "a'",
    "i’",
]  # fmt: skip
OTHER_CONSONANTS = [
    "ch", "ll", "ts", "tz", "kw", "ng", "ny", "sh", "hh", "q'", "k’", "'", "ʼ", "ñ", "ŋ", "š", "č", "ž", "ɗ", "ł", "x",
    "-",
]  # fmt: skip
SIGNS = ["😀🙏", "🌀🏿", "🚀🛅", "✀➿", "←⇿", "∀⋿", "▁█"]  # ranges
draw = random.Random(0)


class Writing:
    """Stretches of real text: evenly among languages, and some of them set as lists or tables."""

    def __init__(self, found: dict[str, dict[str, list[str]]]) -> None:
        self.texts = {kind: [each for each in by.values() if sum(map(len, each)) > 3000] for kind, by in found.items()}

    def stretch(self, kind: str, length: int, files: list[str] | None = None) -> str:
        text = draw.choice(files or draw.choice(self.texts[kind]))
        start = draw.randrange(max(1, len(text) - length))
        if draw.random() < 0.7:  # most texts start with a word or a line
            start = text.rfind(draw.choice(" \n"), max(0, start - 80), start) + 1 or start
        stretch = text[start : start + length]
        return max(stretch.splitlines() or [""], key=len) if draw.random() < 0.25 else stretch

    def ciphered(self, length: int) -> str:
        """A language that does not exist: a real one with some of its letters spelt in other ways."""
        text = self.stretch(draw.choice(["declarations", "declarations", "messages"]), length)
        spelling = {}
        for letters, others in (VOWELS, OTHER_VOWELS), (CONSONANTS, OTHER_CONSONANTS):
            for letter in draw.sample(letters, draw.randint(1, len(letters) // 2)):
                spelling[letter] = other = draw.choice(letters if draw.random() < 0.65 else others)
                spelling[letter.upper()] = other.capitalize()
        return text.translate(str.maketrans(spelling))

    def keyed(self, length: int) -> str:
        """Prose or code with a hash or a key in it."""
        text, data = self.stretch(draw.choice(["notes", "code"]), length), draw.randbytes(draw.randint(8, 200))
        at = text.find(" ", draw.randrange(len(text) + 1)) + 1
        return f"{text[:at]}{draw.choice([data.hex(), base64.b64encode(data).decode()])} {text[at:]}"[:length]

    def decorated(self, length: int) -> str:
        """Prose as in a chat: with emoji, signs, hashtags and stress, or as a tree."""
        text = self.stretch(draw.choice(["English", "questions", "sound outputs", "messages"]), length)
        if draw.random() < 0.15:
            names = regex.findall(r"\w{3,}", self.stretch("code", length))
            branches, endings = ["├── ", "└── ", "│   ├── ", "│   └── ", "    ├── "], ["/", "", ".py", ".js", ".md"]
            return "\n".join(draw.choice(branches) + name + draw.choice(endings) for name in names)[:length]

        def dress(word: regex.Match[str]) -> str:
            first, last = map(ord, draw.choice(SIGNS))
            signs = "".join(chr(draw.randint(first, last)) for _ in range(draw.choice([1, 1, 2, 3])))
            form = draw.choice(
                ["{0} {1}", "{0}! {1}", "{1} {0}", "#{0}", "@{0}", "**{0}**", "{0}!!", "{0}...", "“{0}”"]
            )
            return form.format(word[0], signs) if draw.random() < 0.15 else word[0]

        return regex.sub(r"(?<!\S)\w+(?!\S)", dress, text.lower() if draw.random() < 0.3 else text)

    def phrase(self, files: list[str], most: int) -> str:
        words = regex.findall(r"[\p{L}\p{M}]+", self.stretch("", 80, files))[1:-1]
        return " ".join(words[: draw.randint(1, most)])

    def number(self) -> str:
        value = draw.random() * 10 ** draw.randint(0, 5)
        return draw.choice(["{:.0f}", "{:.2f}", "{:,.0f}", "{:.1f}%", "${:.2f}", "-{:.3f}", "{:.1e}"]).format(value)

    def arranged(self, kind: str, length: int) -> str:
        files = draw.choice(self.texts[draw.choice(["questions", "questions", "prose", "messages", "names"])])
        case, lines = methodcaller(draw.choice(["strip", "title", "capitalize"])), list[str]()
        opening, between, closing = draw.choice(
            [("| ", " | ", " |"), ("|", "|", "|"), ("", ",", ""), ("", "\t", ""), ("", ";", ""), ("", "   ", "")]
        )
        numeric = [draw.random() < 0.5 for _ in range(draw.randint(2, 6))]
        item = draw.choice(
            ["- {1}", "{0}. {1}", "* **{1}**: {2}", "{1}", "{1}: {2}", "### {1}", "{1} ({2})", "{1} → {2}"]
        )
        stem = self.phrase(files, 4) + " " if draw.random() < 0.25 else ""  # items may begin alike
        while sum(map(len, lines)) < length:
            if kind == "tables":
                cells = [self.number() if each and lines else case(self.phrase(files, 2)) for each in numeric]
                lines.append(opening + between.join(cells) + closing)
                if opening and len(lines) == 1:
                    lines.append("|" + (draw.choice(["---", " :--- ", "--------", ":-:"]) + "|") * len(numeric))
            elif kind == "lists":
                lines.append(item.format(len(lines) + 1, case(stem + self.phrase(files, 3)), self.phrase(files, 6)))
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

    def example(self, length: int) -> str:
        (kind,) = draw.choices(list(SHARES), list(SHARES.values()))
        made = {"two languages": self.switching, "ciphered": self.ciphered, "keys": self.keyed, "chat": self.decorated}
        if kind in made:
            return made[kind](length)
        if kind == "titles":
            return " ".join(regex.findall(r"\p{L}{4,}", self.stretch("questions", min(length, 120)))[1:-1]).title()
        if kind in ("lists", "translations") or (kind == "tables" and draw.random() < 0.8):
            return self.arranged(kind, length)
        text = self.stretch(kind, length)
        if kind == "names":
            return text.replace("\n", draw.choice(["\n", ", ", "\n- "]))
        if kind in ("declarations", "messages", "questions", "English"):  # as people lay it out
            text = text.replace("\n", draw.choice(["\n", "\n", " ", "\n\n"]))
            return draw.choices([text, text.upper(), text.lower()], [94, 3, 3])[0]
        return text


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
            words = [token for token in self.pools["latin"][-1][:50_000] if token[:1] == " "]
            self.pools["words"].append(words + self.pools["fragments"][-1][: len(words) // 2])
            self.pools["symbols"].append([token for token in tokens if regex.fullmatch(r" ?[\p{P}\p{S}]+", token)])
            for script in KNOWN_SCRIPTS:
                if len(own := [*filter(regex.compile(rf" ?\p{{{script}}}+").fullmatch, tokens)]) > 1000:
                    self.pools["one script"].append(own)
        extras = ("", "   ", string.digits + " ", string.ascii_lowercase, string.ascii_letters + string.digits + " ")
        self.pools["symbols"] += [list(string.punctuation + extra) for extra in extras] * 2

    def example(self, length: int) -> str:
        (kind,) = draw.choices(list(SALADS), list(SALADS.values()))
        pools = [draw.choice(self.pools["latin" if kind == "mixed" else kind])]
        if kind == "mixed":  # a model that is half broken prints the commonest tokens among the junk
            fillers = [FILLERS, draw.choices(FILLERS, k=3), draw.choice(self.pools["symbols"][:3])]
            pools, length = pools * draw.randint(2, 4) + draw.choices(fillers, [3, 2, 1], k=2), max(length, 90)
        text, count = "", 0
        while len(text) < length or count < 7:
            text, count = text + draw.choice(draw.choice(pools)), count + 1
        return text


class Broken:
    """What a broken model printed, and more of the kind: it draws on a few favourite tokens, whatever came before."""

    def __init__(self, rows: list[dict], tokens: list[str], writing: Writing, salads: Salads) -> None:
        self.writing, self.salads = writing, salads
        junk = defaultdict(list)
        for row in rows:
            if row["fault"] and row["loss"] > UNLIKELY and len(row["ids"]) >= LONG_ENOUGH:
                junk[row["fault"]].append([tokens[id] for id in row["ids"]])
        self.junk = {fault: outputs for fault, outputs in junk.items() if len(outputs) >= LONG_ENOUGH}
        self.loops = [row["output"] for row in rows if row["repeats"] > LOOPING and row["fault"]]

    def words(self, length: int) -> list[str]:
        kind = draw.choice(["questions", "English", "sound outputs"])
        return regex.findall(r" ?\p{L}+| ?[^\p{L} ]| ", self.writing.stretch(kind, length)) or ["the"]

    def spliced(self, length: int) -> str:
        """Runs of tokens from the outputs of one fault, or of two."""
        outputs = [each for fault in draw.sample(list(self.junk), draw.choice([1, 1, 2])) for each in self.junk[fault]]
        text, length, run = "", max(length, 32), draw.choice([1, 2, 4, 8, 99])
        while len(text) < length:
            start = draw.randrange(len(output := draw.choice(outputs)))
            text += "".join(output[start : start + run])
        return text[:length]

    def babble(self, length: int) -> str:
        """The commonest tokens, real words and rare pieces in any proportions, each likely to come again."""
        rare = draw.choice(self.salads.pools[draw.choice(["latin", "latin", "common", "fragments"])])
        pools = [FILLERS, [word for _ in range(4) for word in self.words(150)], rare]
        weights, again, made = [draw.uniform(0.1, 1), draw.random(), draw.random() ** 2], draw.random() * 0.6, [""]
        while sum(map(len, made)) < max(length, 60):
            made.append(draw.choice(made if draw.random() < again else draw.choices(pools, weights)[0]))
        return "".join(made)

    def circling(self, length: int) -> str:
        """A real loop, or a text that keeps going back to a point just behind it, and slips now and then."""
        length = max(length, 60)
        if draw.random() < 0.3:
            text = draw.choice(self.loops)
            return text[draw.randint(0, max(0, len(text) - length)) :][:length]
        source, made = self.words(200), self.words(draw.randint(5, length // 2))
        made += draw.choices([*FILLERS, *"0011-}"], k=draw.choice([0, 0, 1, 3]))
        period, slips = draw.randint(1, max(2, length // 25)), draw.uniform(0, 0.2)
        while sum(map(len, made)) < length:
            if draw.random() < slips:
                made.append(draw.choice(draw.choice([source, made, FILLERS])))
            else:
                made.append(made[-min(len(made), period)])
        return "".join(made)


def examples(folder: str, outputs: str, *vocabularies: str) -> Iterator[tuple[str, int]]:
    rows, found = [json.loads(line) for line in Path(outputs).read_text().splitlines()], texts(Path(folder), "training")
    found["sound outputs"]["all"] = [row["output"] for row in rows if not row["fault"] and row["repeats"] < LOOPING / 2]
    writing, salads = Writing(found), Salads(list(vocabularies))
    broken = Broken(rows, salads.pools["any"][0], writing, salads)
    makers = {
        (writing.example, REAL): 60, (salads.example, SALAD): 16, (broken.spliced, SALAD): 12,
        (broken.babble, SALAD): 9, (broken.circling, CIRCLING): 5,
    }  # fmt: skip
    while True:
        ((make, label),) = draw.choices(list(makers), list(makers.values()))
        length = int(SHORTEST * (1.5 * WINDOW / SHORTEST) ** draw.random() ** 0.8)
        if len(text := unicodedata.normalize("NFC", make(length).strip())) >= SHORTEST:
            yield text, label


def fit(stream: Iterator[tuple[str, int]]) -> dict[str, np.ndarray]:
    """The network of `salad.scores`. No example is seen twice."""
    torch.manual_seed(0)
    table = (0.03 * torch.randn(BUCKETS, WIDTH)).requires_grad_()
    head = torch.nn.Sequential(torch.nn.Linear(WIDTH + 1, HIDDEN), torch.nn.ReLU(), torch.nn.Linear(HIDDEN, 2))
    optimizer = torch.optim.AdamW([table, *head.parameters()], 0.01, weight_decay=0.02, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, BATCHES)
    for _ in range(BATCHES):
        batch, labels = zip(*islice(stream, BATCH), strict=True)
        buckets, lengths = torch.from_numpy(features(batch).copy()), torch.tensor([*map(len, batch)])
        kept = (torch.rand(BATCH, buckets.shape[1]) > DROPOUT).repeat_interleave(lengths, 0) / (1 - DROPOUT)
        seen = embedding_bag(buckets, table, mode="sum", per_sample_weights=kept).relu()
        summary = torch.cat([torch.segment_reduce(seen, "mean", lengths=lengths), (lengths / WINDOW).log()[:, None]], 1)
        optimizer.zero_grad()
        cross_entropy(pad(head(summary), (1, 0)), torch.tensor(labels)).backward()  # real writing scores 0
        optimizer.step()
        schedule.step()
    names = ("hidden", "hidden_bias", "output", "output_bias")
    arrays = {name: each.detach().numpy() for name, each in zip(names, head.parameters(), strict=True)}
    return arrays | {"table": (table.detach() / STEP).round().clamp(-127, 127).numpy().astype(np.int8)}


def save(arrays: dict[str, np.ndarray]) -> None:
    layout = [(name, each.dtype, each.shape) for name, each in arrays.items()]
    np.save(Path(__file__).with_name("salad.npy"), np.array(tuple(arrays.values()), layout))


if __name__ == "__main__":
    save(fit(examples(*sys.argv[1:])))
