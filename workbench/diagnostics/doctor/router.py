"""The router's keys that a file lacks. An engine runs without them, so only the rest of the file can show a loss."""

from collections.abc import Iterator

from workbench.diagnostics.doctor.result import Finding
from workbench.files import keys as key
from workbench.files.container import GGUFFile
from workbench.files.publishers import has_choice_bias
from workbench.files.quirks import has, in_full, lacks, reaches
from workbench.files.specs import Config

# A converter writes these where the config has them. Every sigmoid router that we know of has both, and DeepSeek V2's
# softmax has no norm.
OF_A_SIGMOID = {
    key.WEIGHTS_NORM: ("the chosen experts' weights are not made to sum to 1", "norm_topk_prob"),
    key.WEIGHTS_SCALE: ("the routed experts are not scaled", "routed_scaling_factor"),
}


def check_router(file: GGUFFile, config: Config) -> Iterator[Finding]:
    """A sigmoid that no key states is a row of QUIRKS, since the loader can make up for it."""
    if not (experts := config.mixture) or not config.family.reads(key.WEIGHTS_SCALE):
        return
    for name, (effect, setting) in OF_A_SIGMOID.items():
        if lacks(name)(file) and (experts.sigmoid or name == key.WEIGHTS_SCALE):
            unusual = "Published models that route by sigmoid have it. " if experts.sigmoid else ""
            message = f"The key is missing, so {effect}. {unusual}Copy {setting} from config.json."
            yield Finding("warning" if experts.sigmoid else "note", in_full(file, name), message)
    if lacks(key.GROUPS)(file):
        grouped = reaches(key.GROUPS_USED, 2)(file)
        doubt = (
            f"{key.GROUPS_USED} says that it has some" if grouped else "that is right if n_group in config.json is 1"
        )
        message = f"The key is missing, so the router knows no groups of experts: {doubt}."
        yield Finding("warning" if grouped else "note", in_full(file, key.GROUPS), message)


def check_unknown_router(file: GGUFFile) -> Iterator[Finding]:
    """In an architecture that has no record, nothing says what an engine assumes."""
    if has_choice_bias(file) and not has(key.GATING)(file):
        message = (
            "The key is missing, and most routers that have an exp_probs_b take a sigmoid. If this one does, an engine "
            "must know it from the architecture."
        )
        yield Finding("note", in_full(file, key.GATING), message)
