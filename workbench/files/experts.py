"""Reads each layer's feed-forward network: a dense one, or experts and how tokens are routed to them."""

from collections.abc import Iterator
from dataclasses import replace

from workbench.files import keys as key
from workbench.files.families import SIGMOID, SOFTMAX, Family, Has
from workbench.files.settings import Settings
from workbench.files.specs import ExpertsSpec

DENSE_SIZE = "feed_forward_length"
SHARED_EXPERT_SIZE = "expert_shared_feed_forward_length"


def read_routing(keys: Settings, family: Family, spec: ExpertsSpec) -> ExpertsSpec:
    gating = keys.optional_size(key.GATING) or family.assumed_keys.get(key.GATING, SOFTMAX)
    if gating not in (SOFTMAX, SIGMOID):
        raise keys.unsupported(key.GATING, f"the workbench routes by softmax ({SOFTMAX}) or by sigmoid ({SIGMOID})")
    if (groups := keys.optional_size(key.GROUPS)) > 1:
        if key.GROUPS_USED not in keys:
            raise keys.impossible(key.GROUPS, f"{key.GROUPS_USED} is missing")
        spec = replace(spec, groups=groups, groups_used=keys.size(key.GROUPS_USED, most=groups))
        if spec.count % groups or spec.count // groups * spec.groups_used < spec.used:
            raise keys.impossible(
                key.GROUPS, f"{spec.groups_used} equal groups must hold a token's {spec.used} experts"
            )
    else:
        keys.optional_size(key.GROUPS_USED)  # one group is always used
    return replace(
        spec,
        sigmoid=gating == SIGMOID,
        renormalize=keys.flag(key.WEIGHTS_NORM, False) if family.reads(key.WEIGHTS_NORM) else True,
        scale=keys.optional_number(key.WEIGHTS_SCALE) or 1.0,
    )


def read_feed_forward(
    keys: Settings, family: Family, layers: int, blocks: int
) -> Iterator[tuple[int, ExpertsSpec | None]]:
    """Yields each layer's dense size, or 0, and its experts."""

    def sizes(name: str) -> list[int]:
        return keys.sizes(name, blocks, range(layers))[:layers]

    always = key.EXPERTS in family.required_keys
    count = keys.size(key.EXPERTS, least=1 if always else 0, most=1024) if always or key.EXPERTS in keys else 0
    leading, shared_count = keys.optional_size(key.DENSE_LAYERS), keys.optional_size(key.SHARED_EXPERTS)
    if not count:
        yield from ((size, None) for size in sizes(DENSE_SIZE))
        return
    used = keys.size("expert_used_count", most=count)
    if key.EXPERT_SIZE in keys:
        expert_sizes = sizes(key.EXPERT_SIZE)
    else:
        expert_sizes = [size // used if always else size for size in sizes(DENSE_SIZE)]
    beside = family.has(Has.MLP_BESIDE_EXPERTS)
    dense_sizes = sizes(DENSE_SIZE) if beside or leading else [0] * layers
    shared = keys.size(keys.first_present(SHARED_EXPERT_SIZE, DENSE_SIZE)) if family.has(Has.SHARED_EXPERT) else 0
    routed = read_routing(keys, family, ExpertsSpec(count=count, used=used, intermediate_size=0, shared_size=0))
    for layer, (dense, size) in enumerate(zip(dense_sizes, expert_sizes, strict=True)):
        experts = replace(routed, intermediate_size=size, shared_size=shared or shared_count * size)
        yield (dense, None) if layer < leading else (dense if beside else 0, experts)
