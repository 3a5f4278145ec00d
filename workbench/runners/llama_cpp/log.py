"""Reads what llama-eval-callback and llama-debug print: each node's sum, and the values in its corners."""

import math
import re
from collections import Counter
from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.arguments import as_path
from workbench.errors import WorkbenchError
from workbench.files.source import decode_text, read_text
from workbench.result import Skipped
from workbench.runners.llama_cpp.build import tail
from workbench.runners.llama_cpp.graph import LAST_NODE, Graph, Node, link
from workbench.runners.rounding import in_llama_cpp
from workbench.runners.runner import Can, Options, Runner, start_of
from workbench.runners.saved import has_suffix

LOG_START = 1 << 20  # bytes, within which even a verbose log has come to its first node
CORNER = 3  # values are printed from each end of each axis but the first
PRINT_ERROR = 1e-4 / 12**0.5  # of four decimals
HEADING = re.compile(
    r"(?:cb_eval|ggml_debug): +(?P<name>.*?) = \((?P<type>\w+)\) +"
    r"(?P<operation>\w+)\((?P<sources>.*)\) = \{(?P<shape>.*)\}"
)
SOURCE = re.compile(r"(?:^|, )([^{}]*)\{\d[\d, ]*\}")
NUMBER = r"-?(?:\d+\.\d+|nan|inf)"
PRINTED = re.compile(r"(?P<values>.*)sum = (?P<sum>-?(?:\d+\.\d{6}|nan|inf))", re.S)
COLOUR, STAMP = re.compile(r"\x1b\[[\d;]*m"), re.compile(r"\d+\.\d\d\.\d{3}\.\d{3} [IWED] ?")
PREFIX = re.compile(r"^(.{0,300}?)\w{0,40}(?:cb_eval|ggml_debug): ", re.MULTILINE)  # whatever stands before a heading
IDS = re.compile(r"number of input tokens = (\d+)\n((?: *\d+\n)*)|Token ids \((\d+)\):\n(.*)")


@dataclass(eq=False, repr=False)
class PrintedNode(Node):
    corners: Tensor = field(default_factory=lambda: torch.empty(0))  # [printed rows, values in each]
    total: float = math.nan

    def rows(self) -> Tensor:
        """Takes the tokens to be the first axis, as they are in all but a few views."""
        x = torch.full(self.shape, math.nan)
        ends = [[i for i in range(n) if not CORNER <= i < n - CORNER] for n in self.shape[1:]]
        x[np.ix_(range(self.shape[0]), *ends)] = self.corners.view(self.shape[0], *map(len, ends))
        return x.view(-1, self.width)


def printed_node(heading: re.Match[str], body: str) -> PrintedNode:
    shape = tuple(int(size) for size in reversed(heading["shape"].split(",")))
    node, printed = PrintedNode(heading["name"], heading["operation"], shape), PRINTED.match(body)
    if printed and heading["type"] in ("f32", "f16", "bf16"):
        rows = "".join(re.findall(r"\[.*\],", printed["values"]))
        values = [float(each.replace("nan", "inf")) for each in re.findall(NUMBER, rows)]
        if len(values) == shape[0] * math.prod(min(size, 2 * CORNER) for size in shape[1:]):
            node.corners, node.total = torch.tensor(values), float(printed["sum"])
    return node


def last_pass(text: str) -> list[PrintedNode]:
    """Returns the nodes of the prompt, which may follow those of a warm-up."""
    headings, nodes, earlier = list(HEADING.finditer(text)), list[PrintedNode](), dict[Hashable, Node]()
    for heading, end in zip(headings, [*(each.start() for each in headings[1:]), len(text)], strict=False):
        node = printed_node(heading, text[heading.end() : end])
        sources = SOURCE.findall(heading["sources"])
        if nodes and (node.name, sources) == (nodes[0].name, nodes[0].leaves):
            nodes, earlier = [], {}
        link(node, node.name, zip(sources, sources, strict=True), earlier)
        nodes.append(node)
    return nodes


def whole_layers(nodes: list[PrintedNode]) -> list[PrintedNode]:
    """Drops the layer in which a log was cut. There, what has no partner might yet have led to what has one."""
    if not (layers := [node.layer for node in nodes if node.layer is not None]):
        return []
    if any(node.width and node.name in (f"l_out-{max(layers)}", "result_norm") for node in nodes):
        return nodes
    return nodes[: next(place for place, node in enumerate(nodes) if node.layer == max(layers))]


def shape_of(prefix: str) -> str:
    """A pattern for it and for others like it, with other digits, words and padding."""
    runs = re.findall(r"\w+|\s+|.", prefix)
    return "".join(r"\s+" if run.isspace() else r"\w+" if re.match(r"\w", run) else re.escape(run) for run in runs)


def as_printed(text: str) -> str:
    """Without colours, llama.cpp's own timestamps, and whatever a CI or a container puts before each line."""
    text = STAMP.sub("", COLOUR.sub("", text.replace("\xa0", " ")))  # a CI's web page has no-break spaces
    shapes = Counter(shape_of(prefix.strip()) for prefix in PREFIX.findall(text))
    prefix = re.compile(rf"^\s*{max(shapes, key=shapes.__getitem__, default='')}")
    return "".join(f"{prefix.sub('', line).strip()}\n" for line in text.splitlines())


def listed_ids(text: str) -> list[int] | None:
    if not (found := IDS.search(text)):
        return None
    ids = [int(id) for id in (found[2].split() if found[1] else re.findall(r"\((\d+)\) ", found[4] + " "))]
    return ids if len(ids) == int(found[1] or found[3]) else None


class Log(Runner):
    takes = "a log of llama-eval-callback"
    can = Can.GRAPH
    skipped = (
        Skipped("the values that the log leaves out", "It has six on each axis, which can miss even RoPE's base."),
    )

    def __init__(self, given: Any, options: Options) -> None:
        self.name, text = as_path(given).name, as_printed(read_text(given, "replace"))
        if not (nodes := last_pass(text)):
            raise WorkbenchError(
                f"{given} shows no node of a graph. Save all that llama-eval-callback prints: > run.log 2>&1. "
                f"The file ends: {tail(text)[-300:]}"
            )
        if nodes[1:] and not any(len(node.corners) for node in nodes):
            raise WorkbenchError(
                f"{self.name} has nodes whose values are missing or altered. Save it as it is printed."
            )
        self.ids, self.tokens = listed_ids(text), next((size for size in nodes[0].shape[:-1] if size > 1), 1)
        for node in nodes:
            if len(node.corners) and not node.name.startswith("cache_"):
                node.width = node.size // self.tokens if self.tokens in node.shape[:-1] else node.size
        ended = nodes[-1].name == LAST_NODE and nodes[-1].width > 0
        if not (nodes := nodes if ended else whole_layers(nodes)):
            raise WorkbenchError(f"{self.name} ends before the first layer. Run llama-eval-callback again.")
        filtered = any(re.search(r"-\d+$", leaf) for node in nodes for leaf in node.leaves)
        self.printed = Graph(list(nodes), ended and not filtered)

    @staticmethod
    def recognizes(given: Any) -> bool:
        start = decode_text(start_of(given, LOG_START), "replace")
        return bool(HEADING.search(as_printed(start))) or has_suffix(given, ".log")

    def beside(self, other: Runner) -> None:
        """It is taken to have run the other's file, if that has one."""
        self.precision = in_llama_cpp(other.weights) if other.file else None

    def graph(self, ids: list[int], prompt_length: int, exact: bool) -> AbstractContextManager[Graph]:
        if ids and len(ids) != self.tokens:
            raise WorkbenchError(
                f"The last pass in {self.name} is of {self.tokens} tokens, and the prompt has {len(ids)}. If the log "
                "ends in the warm-up, run it again; otherwise give the ids that it ran."
            )
        return nullcontext(self.printed)
