"""The faults of a router that works as DeepSeek's does: by sigmoid, with a bias, in groups and with a scale."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from workbench.engine.parts import Parts
from workbench.faults.arithmetic import LOGPROBS, reading
from workbench.faults.fault import LLAMA_CPP, TRANSFORMERS, VLLM, Fault
from workbench.files import keys as key
from workbench.files.specs import ExpertsSpec
from workbench.files.tensors import CHOICE_BIAS


def routed(test: Callable[[ExpertsSpec], object]) -> Callable[[Parts], object]:
    return lambda parts: parts.config.mixture and test(parts.config.mixture)


def scale_raised(power: int, parts: Parts) -> Parts:
    return parts.map_layers(
        lambda s: replace(s, experts=s.experts and replace(s.experts, scale=s.experts.scale**power))
    )


SCALED = "a scale on the routed experts", routed(lambda spec: spec.scale != 1)
BIASED = "a correction bias", lambda parts: parts.matching(f"*.{CHOICE_BIAS}")
weighing_fault = partial(Fault, first_visible_at="ffn_out", families=reading(key.GATING))
choosing_fault = partial(weighing_fault, first_visible_at="ffn_act")

# fmt: off
ROUTING = (
    weighing_fault(
        "routed_scale_missing", "Does not scale the routed experts.", partial(scale_raised, 0), needs=SCALED,
        symptom="Worse text, or junk.",
        fix="Multiply the chosen experts' weights by expert_weights_scale (routed_scaling_factor), after their norm.",
    ),
    weighing_fault(
        "routed_scale_twice", "Scales the routed experts twice.", partial(scale_raised, 2), needs=SCALED,
        symptom="Junk.",
        fix="Apply routed_scaling_factor in the fused experts or after them, not in both.", report=VLLM + "24132",
    ),
    choosing_fault(
        "router_softmax", "Scores the experts by a softmax, where the model takes a sigmoid.",
        lambda parts: parts.with_experts(sigmoid=False), needs=("a sigmoid router", routed(lambda spec: spec.sigmoid)),
        symptom="Fluent text that loops or loses its way.",
        fix="Take a sigmoid of the router's logits. llama.cpp needs expert_gating_func = 2 in the file for that.",
        report=LLAMA_CPP + "18980",
    ),
    weighing_fault(
        "router_bias_in_weights", "Weighs the chosen experts by their scores plus the correction bias.",
        lambda parts: parts.with_experts(weighs_bias=True), needs=BIASED,
        symptom="Text that is a little worse, which is easy to miss.",
        fix="Choose by score + exp_probs_b (e_score_correction_bias), and weigh by the score alone.",
        shown_by=LOGPROBS, report=TRANSFORMERS + "39581",
    ),
    choosing_fault(
        "router_bias_dropped", "Chooses the experts without the correction bias.",
        lambda parts: parts.map_values(f"*.{CHOICE_BIAS}", lambda bias: 0 * bias), needs=BIASED,
        symptom="Text that is a little worse, which is easy to miss.",
        fix="Add exp_probs_b (e_score_correction_bias) to the scores before the top-k. It is a buffer, easily missed.",
        shown_by=LOGPROBS, report=TRANSFORMERS + "41663",
    ),
    choosing_fault(
        "expert_groups_ignored", "Chooses among all the experts, and not within the best groups.",
        lambda parts: parts.with_experts(groups=1, groups_used=1),
        needs=("groups of experts", routed(lambda spec: spec.groups_used < spec.groups)),
        symptom="Text that is a little worse, which is easy to miss.",
        fix="Keep the expert_group_used_count groups whose two best experts score highest, and take the top-k there.",
        shown_by=LOGPROBS,
    ),
)
# fmt: on
