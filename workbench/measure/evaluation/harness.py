"""Finds the harness's tasks, and loads them with their data."""

import os
from collections.abc import Iterator
from contextlib import chdir, nullcontext
from difflib import get_close_matches
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import lm_eval.tasks
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml

from workbench.arguments import as_path
from workbench.errors import WorkbenchError
from workbench.files.source import read_text
from workbench.measure.evaluation.benchmarks import Benchmark, Subject, inside_harness
from workbench.measure.evaluation.local_data import DataFolder
from workbench.measure.options import EvalSettings

SELF_CONTAINED = ("mmlu", "humaneval", "ifeval")  # folders of tasks that can be read without the other 10,000 files
USE_CODE_EVAL = ("humaneval", "mbpp")
METRICS = Path(__file__).with_name("metrics")
GROUP_KEYS = ("group", "group_alias", "task", "aggregate_metric_list", "metadata")  # its other keys go to its tasks
NEED_SENTENCES = frozenset({"length_constraints:number_sentences", "change_case:capital_word_frequency"})
SENTENCE_DATA = "tokenizers/punkt_tab/english/"

Config = dict[str, Any]


@cache
def index_of(folder: str) -> TaskManager:
    return TaskManager(include_path=Path(lm_eval.tasks.__file__).parent / folder, include_defaults=False)


def refusal(name: str) -> WorkbenchError:
    return WorkbenchError(
        f"{name} runs code that the model writes, with your permissions. To allow that, pass --allow-code, "
        "or allow_code=True in Python."
    )


def find(name: str, settings: EvalSettings) -> TaskManager:
    """The index that holds a task, a group or a YAML file. This reads no data, so it serves as an early check."""
    if name.startswith(USE_CODE_EVAL) and not settings.allow_code:
        raise refusal(name)
    with inside_harness(f"find {name}"):
        if name.endswith(".yaml"):
            if not Path(name).is_file():
                raise WorkbenchError(f"No such file: {name}. A task is a name in the harness, or its own YAML file.")
            return index_of("") if "group:" in read_text(name) else TaskManager(include_defaults=False)
        if (family := name.partition("_")[0]) in SELF_CONTAINED and name in index_of(family).all_tasks:
            return index_of(family)
        if name in index_of("").all_tasks:
            return index_of("")
    close = get_close_matches(name.lower(), [*SELF_CONTAINED, "perplexity", "doctor", *index_of("").all_tasks], n=1)
    hint = f"Did you mean {close[0]}? " if close and close != [name] else ""
    raise WorkbenchError(f"Unknown task {name!r}. {hint}`lm-eval ls tasks` lists them.")


def configs_of(index: TaskManager, name: str, overrides: Config) -> Iterator[Config]:
    """The config of each task under a name, whole, so that it can be changed before the task loads its data."""
    if name in index.all_tags:
        for task in sorted(index.task_index[name].tags):
            yield from configs_of(index, task, overrides)
    else:
        path = name if name.endswith(".yaml") else index.task_index[name].yaml_path
        yield from unfold(index, load_yaml(path), overrides)


def unfold(index: TaskManager, config: Config, overrides: Config) -> Iterator[Config]:
    """A task's config. A group's comes emptied, and then those of its members."""
    if "group" not in config:
        yield config | overrides
        return
    yield config | {"task": []}
    shared = {key: value for key, value in config.items() if key not in GROUP_KEYS} | overrides
    for member in config["task"]:
        own = dict(member) if isinstance(member, dict) else {"task": member}
        kind = "group" if "group" in own else "task"
        if (name := own.pop(kind)) in index.task_index:
            yield from configs_of(index, name, shared | own)
        else:  # defined in place
            inherited = shared if kind == "group" else shared | own
            yield from unfold(index, {kind: f"{config['group']}::{name}"} | own, inherited)


def has_sentence_data() -> bool:
    try:
        import_module("nltk").data.find(SENTENCE_DATA)
    except LookupError:
        return False
    return True


def prepare_ifeval(*, download: bool) -> frozenset[str]:
    """Imports its scorer. Returns the instruction types that it cannot check, for lack of NLTK's sentence data."""
    import_module("langdetect").DetectorFactory.seed = 0  # or two runs could score differently
    if download and not has_sentence_data():
        import_module("nltk").download("punkt_tab", quiet=True)
    # The import downloads that data, even for an offline run, in any process whose LOCAL_RANK is 0.
    rank = os.environ.get("LOCAL_RANK")
    os.environ["LOCAL_RANK"] = "1"
    try:
        import_module("lm_eval.tasks.ifeval.instructions_util")
    finally:
        del os.environ["LOCAL_RANK"]
        if rank is not None:
            os.environ["LOCAL_RANK"] = rank
    return frozenset() if has_sentence_data() else NEED_SENTENCES


def load(name: str, settings: EvalSettings) -> list[Benchmark]:
    """One benchmark if the harness would give one score. A tag, or a group with no aggregate, has one for each task."""
    index, is_file = find(name, settings), name.endswith(".yaml")
    with inside_harness(f"load {name}"):
        unchecked = prepare_ifeval(download=settings.data is None) if "ifeval" in name else frozenset()
        source = str(Path(name).absolute()) if is_file else name
        # Reading a code task's config loads "code_eval", which `evaluate` seeks in the working folder before the Hub.
        with chdir(METRICS) if name.startswith(USE_CODE_EVAL) else nullcontext():
            configs = list(configs_of(index, source, {}))
        if settings.data is not None:
            folder = DataFolder(as_path(settings.data))
            configs = [config if "group" in config else folder.localize(config) for config in configs]
        loaded = index.load(configs)
    subjects = []
    for label, task in sorted(loaded["tasks"].items()):
        if getattr(task, "UNSAFE_CODE", False) and not settings.allow_code:
            raise refusal(label)
        if getattr(task, "MULTIMODAL", False):
            raise WorkbenchError(f"{label} needs images or sound, and the workbench runs only text. Choose another.")
        if settings.shots is not None and task.config.num_fewshot != 0:  # a task that says 0 has no examples to give
            task.set_config("num_fewshot", settings.shots)
        instructed = "instruction_id_list" in getattr(task, "features", ())
        subjects.append(Subject(label, task, unchecked if instructed else frozenset()))
        if callable(task.config.process_results):
            task.set_config("process_results", subjects[-1].by_item(task.config.process_results))
    if len({subject.kind() for subject in subjects}) > 1 or (is_file and len(subjects) == 1):
        return [Benchmark(subject.name, [subject], settings, subject.name) for subject in subjects]
    label = Path(name).stem if is_file else name
    group = next(iter(loaded["groups"].values()), None)  # the outermost
    aggregates = (group.aggregate_metric_list or []) if group is not None else []
    if len(subjects) > 1 and not aggregates:
        return [Benchmark(subject.name, [subject], settings, label) for subject in subjects]
    unweighted = [each.metric for each in aggregates if not each.weight_by_size]
    return [Benchmark(label, subjects, settings, label, unweighted)]
