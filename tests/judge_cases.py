"""Texts for measuring the judge, none of which its weights were fitted on.

`python tests/judge_cases.py [SEED]` prints the share of each kind that it flags.
"""

import csv
import gzip
import io
import json
import random
import re
import string
import sys
import sysconfig
import tarfile
from pathlib import Path

import sentencepiece
from support import PEERS, ROOT, SHARED

import workbench as wb
from workbench.text.vocabulary import BYTE_TO_LETTER

DATA = SHARED / "data"
COUNT = 500  # of each kind
DECLARATIONS = DATA / "udhr" if DATA.is_dir() else ROOT / "data/udhr"
LANGUAGES = {
    "eng": "English", "spa": "Spanish", "rus": "Russian", "cmn_hans": "Chinese", "jpn": "Japanese", "kor": "Korean",
    "arb": "Arabic", "heb": "Hebrew", "hin": "Hindi", "tha": "Thai", "ell_monotonic": "Greek", "kat": "Georgian",
}  # fmt: skip
# A model wrote these for the tests, after Quechua, Karelian and other less written languages. No speaker has read them.
LESS_WRITTEN = [
    "Ñuqanchikqa llaqtanchikpi kusisqa kawsanchik, chakrakunapi llamk'aspa, wawakunatapas yachachispa.",
    "Paqarinmi taytaywan urqukunaman risaqku, llamakunata michinaykupaq, chaymantataq kutimusaqku.",
    "Tukuy runakunami paykunapura yanapanakushpa kawsana kan, mana pitapash llakichishpa.",
    "Warmikunaqa qhatupi papata, sarata, kinwatawan rantikuchkanku; qharikunañataq wasita ruwachkanku.",
    "Meijän hierus on vahnu kirikkö da pieni škola, kudamas lapset opastutah karjalan kieldy.",
    "Huondeksel buabo pastoi piiruadu, a died'oi lähti järvele verkkoloi kaččomah.",
    "Kezäl myö kävyimmö meččäh muarjah da gribah, illal istuimmo pertis da juoimmo čuajuu.",
    "Jichhüruxa qhathuruw sarañ munta, ukanx ch'uqimpi tunqumpi alasiñataki.",
    "Aqagu umiarsuarmik Nuummut aallassaagut, ilaquttagullu tikeraarniarlugit.",
    "Ko'ẽrõ ahata che sy rógape, ha upépe jakarúta oñondivepa ñande rogayguakuéra ndive.",
    "In pipiltin mawiltiah ixtlawak, iwan in siwameh kichiwah tlaxkalli ipan komalli.",
    "Sáamaleʼ yaan in bin ich kool yéetel in taata, tumen tsʼoʼok u kʼuchul u kʼiinil paakʼal.",
    "Ihttin mii vuolgit duoddarii bohccuid geahččat, jus dálki lea buorre iige borgga.",
    "Suba dinaa dem ja ba, jënd jën ak ceeb, ndax sama mbokk yi dañuy ñëw añ.",
    "Berri waxaan aadayaa suuqa si aan u soo iibsado bariis, sonkor iyo caano geel.",
    "Ijoollee fi maatiin isaanii ganama barii ka'anii gara gabaatti qajeelan.",
    "Tag kis kuv yuav mus tom khw nrog kuv niam, wb yuav yuav zaub thiab txiv hmab txiv ntoo.",
    "Rahampitso maraina dia handeha hamangy ny raibenay any ambanivohitra izahay mianakavy.",
    "Yiską́ągo shimá bił kintahgóó déyá, áadi chʼiyáán dóó ééʼ nahidiilnih.",
    "Ngomso sizakuhamba siye elwandle nabantwana, ukuba imozulu iyasivumela.",
    "Azekka ad ruḥeɣ ɣer ssuq akked gma, ad d-naɣ aɣrum d uzemmur.",
    "E haere ana mātou ki te moana āpōpō ki te hī ika, ki te kohi pipi mā te whānau.",
    "Ашын ме мунам вöрö тшак öктыны, а рытнас локтам гортö да пöжалам шаньга сьöд нянькöд.",
    "Кхана тхо гIур ду ломахь Iаш волчу дедина тIе, цунна гIо дан а, цIа кIелхьара даккха а.",
]
# What SmolLM2 printed with a fault, in the development part of data/judge_outputs.py: words in no order, and loops
# that slip.
BABBLE = [
    " we the to, the-,,. that for, 1 a the_1, such and a that: then) and the land: the",
    " not, oral or of no (- or.  or misfortune-\n for\n\n butinois- or.sodesodes ones (ig.",
    'oded and ifin\nit or\n address and ".inglingf of all she &/rals for all might. course none and of,,-f',
    "\nThe It S or you__W N a to A\n\n a it-,\na\n\nteam. brit) W,.\n\n\n_ S in,,,\nN. common\n mayYou_,",
    " or\n\n or\n\n\nor and\n\nor, or\n\n or\n\n\nor, or\n\n\n.\n.\n.\n.\n.\n.\n\n.\n.\n.\n.\n.",
    ' "1" to get the "1"\n```\n```\n```\n```python\n```python\n```python\n```\n```python\n```python\n```python',
]


def lines(language):
    return [line for line in (DECLARATIONS / f"{language}.txt").read_text().splitlines() if len(line) > 40]


def stretch(draw, text, least=40, most=600):
    """As a model would print it: from the start of a line, and cut off anywhere."""
    start = draw.choice([0, *(match.end() for match in re.finditer(r"\n(?=.*\w)", text[:-least]))])
    return text[start : start + int(least * (most / least) ** draw.random())]


def questions():
    """The rows of every second MMLU subject. The weights were fitted on the others."""
    with tarfile.open(DATA / "mmlu/mmlu.tar.gz") as archive:
        names = sorted(name for name in archive.getnames() if name.endswith("_test.csv"))[1::2]
        return {name: list(csv.reader(io.TextIOWrapper(archive.extractfile(name), "utf-8"))) for name in names}


def table(draw, rows):
    cells = [[cell[:24].strip() for cell in row[1 : draw.randint(3, 5)]] for row in rows]
    cells = [["Option", "Value", "Note", "Score"][: len(cells[0])]] + [row[: len(cells[0])] for row in cells]
    if draw.random() < 0.3:
        csv.writer(text := io.StringIO(), lineterminator="\n").writerows(cells)
        return text.getvalue()
    return "\n".join(f"| {' | '.join(row)} |" for row in [cells[0], ["---"] * len(cells[0]), *cells[1:]])


def real_texts(draw):
    def some(make):
        return [make() for _ in range(COUNT)]

    library = [path.read_text("utf-8") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-s]*.py"))]
    declarations = [path.read_text() for path in sorted(DECLARATIONS.glob("*.txt"))]
    words = {name: lines(language) for language, name in LANGUAGES.items()}
    texts = {
        "prose in many languages": some(lambda: stretch(draw, draw.choice(declarations))),
        "Python's library": some(lambda: stretch(draw, draw.choice(library))),
        "translations": some(
            lambda: "\n".join(f"{name}: {draw.choice(words[name])[:60]}" for name in draw.sample(list(words), 4))
        ),
    }
    if DATA.is_dir():
        by_subject = {name: rows for name, rows in questions().items() if "scenarios" not in name}  # its rows are alike
        rows = [row for subject in by_subject.values() for row in subject]
        formulas = ["\n".join(row[:5]) for row in rows if re.search(r"[=^√∫π\\].*[=^√∫π\\]", " ".join(row))]
        problems = map(json.loads, gzip.decompress((DATA / "humaneval/HumanEval.jsonl.gz").read_bytes()).splitlines())
        requests = [json.loads(line)["prompt"] for line in (DATA / "ifeval/input_data.jsonl").read_text().splitlines()]
        texts |= {
            "MMLU's questions": some(lambda: stretch(draw, draw.choice(rows)[0])),
            "IFEval's prompts": draw.sample(requests, COUNT),
            "HumanEval": [each[part] for each in problems for part in ("prompt", "canonical_solution")],
            "formulas": some(lambda: stretch(draw, draw.choice(formulas))),
            "tables": some(lambda: table(draw, draw.sample(draw.choice(list(by_subject.values())), 4))),
        }
    return texts


def vocabularies():
    """What each token prints."""
    found = {}
    for name, file in ("Gemma 2", "tokenizer.model"), ("Gemma 3", "gemma3.spiece.model"):
        if (path := DATA / "gemma-tokenizers" / file).exists():
            source = sentencepiece.SentencePieceProcessor(model_file=str(path))
            found[name] = [piece.replace("▁", " ") for piece in source.id_to_piece(list(range(len(source))))]
    for name, path in (
        ("SmolLM2", PEERS / "models/smol-Q8_0.gguf"),
        ("GPT-2", DATA / "llama-cpp-vocab/ggml-vocab-gpt-2.gguf"),
    ):
        if path.exists():
            vocabulary = wb.load_tokenizer(path).vocabulary
            found[name] = [vocabulary.piece(id).decode(errors="replace") for id in range(len(vocabulary.tokens))]
    return found


def junk_texts(draw):
    def some(make):
        return [make() for _ in range(COUNT)]

    def run(tokens):
        return "".join(draw.choices(tokens, k=draw.randint(8, 60)))

    def medley():
        scripts = [
            re.findall(r"[^\s,.、，。]{2,8}", " ".join(texts[name])) for name in ["eng", *draw.sample(foreign, 3)]
        ]
        return " ".join(draw.choice(words) for words in draw.sample(scripts * 3, 12))

    def marked():
        text = "\n".join(draw.sample(texts[draw.choice(["eng", "spa"])], 2))[: draw.randint(30, 200)]
        return draw.choice([text.replace(" ", "▁"), text.replace(" ", "Ġ").replace("\n", "Ċ"), text.replace(" ", " Ġ")])

    def misread():
        data = draw.choice([line for line in texts[draw.choice(["spa", *foreign])] if not line[:80].isascii()])[
            :80
        ].encode()
        codec = draw.choice(["latin-1", "cp1252", "cp1251", "mac_roman", "cp437", None])
        return data.decode(codec, "replace") if codec else data.decode("latin-1").translate(BYTE_TO_LETTER)

    def count():
        form = draw.choice(["{0}, ", "{0}.\n", "Chapter {0}\n", "{0}. I am not sure.\n", "x_{0} + ", "[{0}] see {0}; "])
        first = draw.choice([1, 1, 7, 1990])
        return draw.choice(["", "The answer is ", "Sure!\n"]) + "".join(
            map(form.format, range(first, first + draw.randint(14, 40)))
        )

    texts = {language: lines(language) for language in LANGUAGES}
    foreign, cases = ["rus", "cmn_hans", "kor", "arb", "heb", "hin", "tha", "kat"], {}
    for name, tokens in vocabularies().items():
        cases[f"random tokens of {name}"] = some(lambda tokens=tokens: run(tokens))
        if name == "Gemma 3":
            latin = [token for token in tokens if token.isascii() and not token.startswith("<")]
            cases["Latin pieces and code fragments"] = some(lambda latin=latin: run(latin))
            cyrillic = [token for token in tokens if re.fullmatch(" ?[А-я]+", token)]
            cases["Cyrillic pieces"] = some(lambda cyrillic=cyrillic: run(cyrillic))
    return cases | {
        "a dozen words in four scripts": some(medley),
        "symbol noise": some(
            lambda: run([*string.punctuation * 2, *"§±×•→°¶ 0a", "))", "{{", "**", "->"]) + run("#&;")[:8]
        ),
        "token markers": some(marked),
        "mojibake": some(misread),
        "counting upward": some(count),
    }


def flagged(texts):
    return sum(wb.judge(text).gibberish for text in texts) / len(texts)


if __name__ == "__main__":
    for make in real_texts, junk_texts:
        for kind, texts in make(random.Random(int(*sys.argv[1:2]))).items():
            print(f"{kind}: {flagged(texts):.1%} of {len(texts)}")
