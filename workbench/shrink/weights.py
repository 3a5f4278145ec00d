"""Random weights with which every mechanism moves the logits, as a fresh model's zeros, ones and 0.02s do not.

Each matrix keeps the size of what it is given, at any width. A weight is known by its name, in either format.
"""

import math
import re
import zlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from workbench.text.vocabulary import BYTE_TOKEN, LETTER_TO_BYTE

EMBEDDING = 1.0  # the RMS of a token's vector, about that of what a block adds to it
FAINT, FAINT_SHARE = 0.01, 0.1  # so faint are so many of the vectors, which lets the norms' epsilon show
SCORES = 1.5  # the deviation of attention's scores. Less, and it averages all keys; more, and rounding is amplified.
LOGITS = 3.0  # the likeliest of 100,000 tokens then has about 13, which a cap of 30 bends
BIAS, ROUTING_BIAS = 0.2, 0.05  # the second is added to probabilities, and changes some of the choices
# Of an expert's weights, the share of the variance that is its own. Rounding can swap the last expert that is chosen
# for the next, and were they unrelated, a sound engine would then be as far off as a wrong one.
OWN_SHARE = 0.2
AMONG_RECURRENT = 3.0  # attention is so much louder in a hybrid, whose few such layers would be drowned out


class Scales(NamedTuple):
    """What the architecture multiplies by, which the weights make up for."""

    width: int
    embedding: float = 1.0
    scores: float = 1.0  # beyond 1/sqrt(head size)
    logits: float = 1.0
    clamp: float = 0.0  # at which the feed-forward network cuts off its gate, if it does
    tied: bool = False  # the embedding is the head too
    hybrid: bool = False  # some layers are recurrent


def generator(name: str) -> np.random.Generator:
    """Each tensor has its own stream, so none depends on which others there are."""
    return np.random.default_rng(zlib.crc32(name.encode("utf-8", "surrogateescape")))


def gain(name: str, shape: tuple[int, ...], scales: Scales, last: bool = False) -> np.ndarray:
    """Returns what a norm multiplies by. The `last` is the one before the head."""
    size = 1.0
    if last:
        head = EMBEDDING / scales.embedding * math.sqrt(scales.width) if scales.tied else 1.0
        size = LOGITS / scales.logits / head
    elif re.search(r"(\b|_)[qk]_(layer)?norm", name):
        size = math.sqrt(SCORES / scales.scores)
    return size * generator(name).uniform(0.7, 1.3, shape).astype(np.float32)


def embedding(name: str, shape: tuple[int, ...], scales: Scales) -> np.ndarray:
    random = generator(name)
    sizes = np.where(random.random((shape[0], 1)) < FAINT_SHARE, FAINT, EMBEDDING) / scales.embedding
    return random.standard_normal(shape, np.float32) * sizes.astype(np.float32)


def inputs_of(name: str, shape: tuple[int, ...], width: int) -> int:
    """Most matrices are [outputs, inputs], and some stacks the other way round."""
    if len(shape) == 3 and "expert" in name and width in shape[1:]:
        return shape[1] * shape[2] // width if "down" in name else width
    return shape[-2] if "attn_k_b" in name else shape[-1]


def matrix(name: str, shape: tuple[int, ...], scales: Scales) -> np.ndarray:
    random, size = generator(name), inputs_of(name, shape, scales.width) ** -0.5
    values = random.standard_normal(shape, np.float32)
    if len(shape) == 3 and re.search("expert|_exps", name):
        common = random.standard_normal(shape[1:], np.float32)
        values = math.sqrt(OWN_SHARE) * values + math.sqrt(1 - OWN_SHARE) * common
    if re.search(r"\b(q_(b_)?proj|attn_q(_b)?)\.", name):
        size *= SCORES / scales.scores
    elif scales.hybrid and re.search(r"attn\.o_proj|attn_output", name):
        size *= AMONG_RECURRENT
    elif scales.clamp and re.search(r"(gate|up)_(proj|exps|shexp)|ffn_(gate|up)\.", name):
        size *= scales.clamp / 2  # one value in 20 is past it
    elif scales.clamp and "down" in name:
        size /= (scales.clamp / 2) ** 2
    return size * values


def is_table(name: str) -> bool:
    """Whether the tensor names each token's experts, in place of a router."""
    return "tid2eid" in name


def weight(name: str, shape: tuple[int, ...], scales: Scales) -> np.ndarray:
    """Returns any weight but an embedding's or a norm's."""
    random = generator(name)
    if is_table(name):
        return (np.arange(shape[0])[:, None] + np.arange(shape[1])) % (2 * shape[1])
    if re.search(r"A_log$|ssm_a$", name):
        logarithm = random.uniform(-4, 0, shape)  # the state lasts from one token to some tens
        return logarithm if name.endswith("log") else -np.exp(logarithm)
    if "sink" in name:
        return random.uniform(0, 2 * SCORES, shape)  # as high as a score that counts
    if re.search("correction_bias|expert_bias|exp_probs_b", name):
        return random.normal(0, ROUTING_BIAS, shape)
    if name.endswith("bias"):
        return random.normal(0, BIAS, shape)
    is_vector = len(shape) < 2 or name.endswith("ssm_d")
    if is_vector and "gate_inp_shexp" not in name:
        return gain(name, shape, scales)
    return matrix(name, shape, scales)


def fragments(ids: Mapping[str, int]) -> list[int]:
    """Returns the tokens that are no whole characters. Their rows of the head are made faint, so that they are not
    drawn: llama-server answers with an error if its model's text is not UTF-8.
    """
    spells_bytes = "\u0120" in ids and "<0x80>" not in ids  # byte-level BPE's letter for a space

    def is_whole(token: str) -> bool:
        if byte := BYTE_TOKEN.fullmatch(token):
            return int(byte[1], 16) < 0x80
        data = token.translate(LETTER_TO_BYTE).encode("latin-1", "ignore") if spells_bytes else b""
        return data.decode(errors="ignore").encode() == data

    return [id for token, id in ids.items() if not is_whole(token)]
