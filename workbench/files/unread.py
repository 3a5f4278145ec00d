"""The keys that the loader did not read. One that may change the arithmetic is refused, never passed over."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from workbench.display.document import some
from workbench.errors import Unsupported
from workbench.files.settings import Settings

# Outside the architecture's own keys, these describe a transform of the weights or an activation.
MATHS_PREFIXES = ("prism.", "xielu.", "lilicorr.", "diffusion.")
# They describe another tower or head, repeat what the tensors show, or qualify a setting that is not in use.
HARMLESS = re.compile(
    r"(?:vision|audio|mm|classifier)\..*|vocab_size|pooling_type|tensor_data_layout|attention\.layer_norm_epsilon"
    r"|feed_forward_length|expert_used_count|expert_feed_forward_length|rope\.(?:local\.|global\.)?freq_base(?:_swa)?"
    r"|rope\.scale_linear|rope\.scaling\.(?:finetuned|original_context_length|(?:yarn_)?beta_(?:fast|slow))"
)
# The words of which llama.cpp's keys are made. A key with none of them is probably a publisher's own remark.
MATHS_WORDS = re.compile(
    "act|alpha|attention|attn|beta|bias|block|cap|clamp|clip|conv|count|dense|dim|embed|eps|expert|factor|feat|ffn|gat"
    "|head|hidden|interval|kernel|layer|length|logit|loop|mask|moe|mult|norm|offset|parallel|rank|residual|rope|rot"
    "|scal|shift|size|ssm|temp|window"
)


def changes_nothing(value: Any, neutral: Any) -> bool:
    """llama.cpp reads a number that is 0 as unset. A flag that is false says something."""
    if isinstance(value, str | list):
        return value == neutral
    values = np.asarray(value)
    unset = values.dtype != bool and not values.any()
    return unset or (isinstance(neutral, int | float) and bool(np.isclose(values, neutral, rtol=1e-5).all()))


def check_unread(keys: Settings, neutral: Mapping[str, Any]) -> None:
    """`neutral` has, for some keys, the value that agrees with what the decoder does anyway."""
    if refused := list(sort_unread(keys, neutral)):
        shown = some([f"{name} = {keys.metadata[name]!r:.30}" for name in refused])
        raise Unsupported(
            f"These keys change the arithmetic in a way that the workbench cannot run: {shown}. "
            "Without them it would be another model. To run it in your own llama.cpp: "
            "`workbench compare CHECKPOINT FILE --llama-cpp DIR`."
        )


def sort_unread(keys: Settings, neutral: Mapping[str, Any]) -> Iterator[str]:
    """Yields the names to refuse, and logs those that are unknown but look like no setting."""
    read = {setting.name for setting in keys.log}
    for name, value in keys.metadata.items():
        key = name.removeprefix(keys.prefix)
        if name.startswith(MATHS_PREFIXES):
            yield name
        elif key == name or name in read or HARMLESS.fullmatch(key) or changes_nothing(value, neutral.get(key)):
            continue
        elif MATHS_WORDS.search(key):
            yield name
        else:
            keys.ignore(name, "unknown, and taken to be a remark")
