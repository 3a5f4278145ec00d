"""Reads what llama-eval-callback and llama-debug print: each node's sum, and the values in its corners."""

import math
import re
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from workbench.errors import WorkbenchError
from workbench.runners.llama_cpp.graph import LAST_NODE, Graph, Node, link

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
    for heading, end in zip(headings, [*(each.start() for each in headings[1:]), len(text)], strict=True):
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


def read_log(name: str, text: str) -> tuple[Graph, list[int] | None, int]:
    """Returns the graph, the prompt's ids if they were printed, and how many tokens it has."""
    nodes = last_pass(text := as_printed(text))
    if nodes[1:] and not any(len(node.corners) for node in nodes):
        raise WorkbenchError(
            f"{name} names its nodes, but their values are missing or altered. Save it as it is printed."
        )
    tokens, ids = next((size for size in nodes[0].shape[:-1] if size > 1), 1), None
    if found := IDS.search(text):
        ids = [int(id) for id in (found[2].split() if found[1] else re.findall(r"\((\d+)\) ", found[4] + " "))]
        ids = ids if len(ids) == int(found[1] or found[3]) else None
    for node in nodes:
        if len(node.corners) and not node.name.startswith("cache_"):
            node.width = node.size // tokens if tokens in node.shape[:-1] else node.size
    ended = nodes[-1].name == LAST_NODE and nodes[-1].width > 0
    nodes = nodes if ended else whole_layers(nodes)
    if not nodes:
        raise WorkbenchError(f"{name} ends before the first layer. Run llama-eval-callback again.")
    filtered = any(re.search(r"-\d+$", leaf) for node in nodes for leaf in node.leaves)
    return Graph(list(nodes), ended and not filtered), ids, tokens
