"""Which settings a stand-in shrinks, and how far. All others stay as they are.

A setting is known by its name, in a config.json or in a GGUF, so that an architecture needs no record.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

Settings = Mapping[str, Any]  # by dotted names

MOST_BYTES = 195_000_000  # of weights and tokenizer, which leaves a conversion under 200 MB too
BLOCK = 32  # weights in a block of Q8_0 or Q4_0. Each width is a multiple, so that a stand-in can be quantized.
FEWEST_HEADS = 4  # so that two groups can have two each
PER_LAYER_WIDTH = 8  # of an embedding for each layer, which has a row for every token

DEPTH = re.compile(r"(vt_)?num_hidden_layers|num_layers|n_layers?|depth|block_count")
WIDTH = re.compile(r"(vt_)?hidden_size|n_embd|d_model|embedding_length")
LIKE_WIDTH = re.compile(r".*(hidden|embed|out|proj|block|conv).*(size|dim|length|length_out)")  # if equal to it
INNER = re.compile(
    r".*(intermediate_(size|dim)|feed_forward_length|ffn_(hidden_size|dim)|ff_dim|latent_(size|length)|[qo]_lora_rank).*"
    r"|n_inner|d_ff"
)
PER_LAYER = re.compile(r".*_per_layer_input(?<!vocab_size_per_layer_input)")
HEAD_SIZE = re.compile(r"(qk_\w+_|v_)?head_dim|kv_channels|attention\.key_length")
HEADS = re.compile(r".*((num|n)_(\w+_)?heads?(_kv|_per_layer)?|head_count(_kv)?|num_attention_groups)")
KV_HEADS = re.compile(r".*(key_value|kv|groups).*")
GROUPS = re.compile(r"(mamba_)?n_groups|ssm\.group_count")
RECURRENT = re.compile(r"(linear|mamba).*heads|mamba_d_ssm|ssm\.(time_step_rank|inner_size)|" + GROUPS.pattern)
LAST_LAYERS = re.compile(r"num_kv_shared_layers|attention\.shared_kv_layers")  # counted from the end
LAYER_NUMBERS = re.compile(r".*(layers|layer_ids|layer_indices|idxs|indexes)")
DRAFT_LAYERS = re.compile(r"(num_)?nextn_predict_layers")


class Plan(NamedTuple):
    width: int  # of the residual stream
    inner: int  # of the narrowest feed-forward network; wider ones get its multiples
    repeats: int = 2  # layers of each kind: one alone could not be given another's cache
    kv_heads: int = 2  # or every head would be in one group
    group: int | None = None  # the most query heads that share a key


# Each gives up more than the one before it, and the first that fits is taken.
PLANS = (
    Plan(128, 64), Plan(128, 32), Plan(64, 32), Plan(64, 32, 1), Plan(32, 32, 1), Plan(64, 32, 2, 1),
    Plan(64, 32, 1, 1), *(Plan(64, 32, 2, 1, group) for group in (4, 2, 1)), Plan(32, 32, 0),
)  # fmt: skip


def named(settings: Settings, pattern: re.Pattern[str]) -> dict[str, Any]:
    """Returns the sizes, and the lists of sizes, whose names match."""
    return {name: value for name, value in settings.items() if pattern.fullmatch(name) and sizes_in(value)}


def first(settings: Settings, pattern: re.Pattern[str]) -> int:
    return max(sizes_in(next(iter(named(settings, pattern).values()), 0)), default=0)


def sizes_in(*values: Any) -> list[int]:
    """0 and -1 say that a part is absent."""
    items = (item for value in values for item in (value if isinstance(value, list) else [value]))
    return [item for item in items if type(item) is int and item > 0]


def mapped(value: Any, sizes: Mapping[int, int]) -> Any:
    return [mapped(item, sizes) for item in value] if isinstance(value, list) else sizes.get(value, value)


def by_layer(settings: Settings) -> dict[str, Sequence[Any]]:
    """Returns the settings that have an entry for each layer, and perhaps more for layers that draft."""
    depth = first(settings, DEPTH)
    lengths = depth, depth + first(settings, DRAFT_LAYERS)
    return {
        name: value
        for name, value in settings.items()
        if isinstance(value, list) or (isinstance(value, str) and "pattern" in name)
        if len(value) in lengths and not re.search("token|section|factor|architectures", name)
    }


def layer_numbers(settings: Settings) -> dict[str, list[int]]:
    lists = {name: value for name, value in named(settings, LAYER_NUMBERS).items() if isinstance(value, list)}
    return {name: value for name, value in lists.items() if name not in by_layer(settings)}


def counted_from(settings: Settings) -> int:
    """Some publishers number their layers from 1."""
    return int(first(settings, DEPTH) in sizes_in(*layer_numbers(settings).values()))


def layer_kinds(settings: Settings, shapes: Sequence[Any]) -> list[str]:
    """Returns a text for each layer that is equal for layers of one kind. `shapes` describes each one's tensors."""
    columns, lists, start = by_layer(settings).values(), layer_numbers(settings).values(), counted_from(settings)
    own = len(shapes) - first(settings, LAST_LAYERS)
    return [
        repr((shape, [column[layer] for column in columns], [layer + start in each for each in lists], layer < own))
        for layer, shape in enumerate(shapes)
    ]


def layers_to_keep(kinds: Sequence[str], repeats: int, least: int) -> int:
    """The first layers are kept, so that every rule which goes by a layer's number still holds.

    They end in the kind that the model ends in, which some engines insist on.
    """
    wanted = Counter({kind: min(count, repeats) for kind, count in Counter(kinds).items()})
    for depth in range(least, len(kinds)):
        if Counter(kinds[:depth]) >= wanted and (kinds[depth - 1] == kinds[-1] or not repeats):
            return depth
    return len(kinds)


def shallower(settings: Settings, depth: int) -> Iterator[tuple[str, Any]]:
    dropped, end = first(settings, DEPTH) - depth, depth + counted_from(settings)
    yield from ((name, depth) for name in named(settings, DEPTH))
    yield from ((name, 0) for name in named(settings, DRAFT_LAYERS))
    yield from ((name, max(0, count - dropped)) for name, count in named(settings, LAST_LAYERS).items())
    yield from ((name, value[:depth]) for name, value in by_layer(settings).items())
    for name, layers in layer_numbers(settings).items():
        yield name, [layer for layer in layers if layer < end]


def divided(counts: Settings, fewest: int) -> dict[str, Any]:
    """Divides all counts of heads by one number, which keeps their grouping."""
    if not (sizes := sizes_in(*counts.values())):
        return {}
    most = max(1, min(min(sizes) // fewest, max(sizes) // (FEWEST_HEADS * fewest // 2)))
    divisor = next(each for each in range(most, 0, -1) if math.gcd(*sizes) % each == 0)
    return {name: mapped(value, {size: size // divisor for size in sizes}) for name, value in counts.items()}


def fewer_heads(settings: Settings, plan: Plan) -> dict[str, Any]:
    """Returns the counts of attention's heads, and of those that choose its keys."""
    counts = {name: value for name, value in named(settings, HEADS).items() if not RECURRENT.fullmatch(name)}
    indexing = {name: counts.pop(name) for name in list(counts) if "index" in name}
    if settings.get("attention.kv_lora_rank"):  # the one latent key stands for a key of each head's own
        counts = {name: value for name, value in counts.items() if value != 1}
    counts = divided(counts, plan.kv_heads)
    if plan.group:
        most = plan.group * max(sizes_in(*named(counts, KV_HEADS).values()), default=1)
        caps = {size: min(size, most) for size in sizes_in(*counts.values())}
        counts = {name: mapped(value, caps) for name, value in counts.items()}
    return counts | divided(indexing, plan.kv_heads)


def query_heads(settings: Settings) -> int:
    others = re.compile(f"{KV_HEADS.pattern}|{RECURRENT.pattern}|.*index.*")
    return first({name: value for name, value in settings.items() if not others.fullmatch(name)}, HEADS)


def new_width(settings: Settings, heads: int, plan: Plan, head_size_is_free: bool) -> int:
    width, old_heads = first(settings, WIDTH), query_heads(settings)
    if old_heads and not head_size_is_free:  # it is the width over the number of heads
        return width // old_heads * heads
    step = math.lcm(BLOCK, heads) if old_heads and width % old_heads == 0 else BLOCK
    return min(width, max(step, plan.width // step * step))


def narrower(settings: Settings, width: int, plan: Plan) -> Iterator[tuple[str, Any]]:
    """Inner widths keep their order, so that an engine which takes one for another still goes wrong."""
    old = first(settings, WIDTH)
    yield from ((name, width) for name in named(settings, WIDTH))
    yield from ((name, width) for name, value in named(settings, LIKE_WIDTH).items() if value == old)
    inner = named(settings, INNER)
    ranked = enumerate(sorted(set(sizes_in(*inner.values()))), start=1)
    sizes = {size: min(size, rank * plan.inner) for rank, size in ranked}
    yield from ((name, mapped(value, sizes)) for name, value in inner.items())
    for name, size in named(settings, PER_LAYER).items():
        yield name, min(size, PER_LAYER_WIDTH * plan.width // 128)
    recurrent = named(settings, RECURRENT)
    if any(GROUPS.fullmatch(name) and settings[name] in (0, 1) for name in settings):
        # With no groups to keep, a state space is a multiple of the width, and engines assert that.
        yield from ((name, max(1, size * width // old)) for name, size in recurrent.items())
    else:
        yield from divided(recurrent, plan.kv_heads).items()


def shrunk(settings: Settings, plan: Plan, depth: int, heads: Settings, head_size_is_free: bool) -> dict[str, Any]:
    """Returns the settings that change. `heads` are the new counts of attention's heads."""
    width = new_width(settings, query_heads({**settings, **heads}), plan, head_size_is_free)
    narrow = {**settings, **heads, **dict(narrower(settings, width, plan))}
    new = narrow | dict(shallower(narrow, depth))
    return {name: value for name, value in new.items() if repr(value) != repr(settings[name])}
