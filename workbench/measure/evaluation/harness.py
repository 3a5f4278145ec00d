"""The harness's tasks: finding them, loading their data, and having its evaluator put them to a model."""

import hashlib
import io
import json
import logging
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir, contextmanager, nullcontext, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache, wraps
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import lm_eval.tasks
from lm_eval.api.task import Task
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml

from workbench.arguments import as_path
from workbench.errors import WorkbenchError
from workbench.files.source import read_text
from workbench.measure.evaluation.adapter import Adapter
from workbench.measure.evaluation.journal import Item
from workbench.measure.evaluation.local_data import Folder
from workbench.measure.evaluation.settings import EvalSettings
from workbench.result import plain

SELF_CONTAINED = ("mmlu", "humaneval", "ifeval")  # folders of tasks that can be read without the other 10,000 files
USE_CODE_EVAL = ("humaneval", "mbpp")
METRICS = Path(__file__).with_name("metrics")
GROUP_KEYS = ("group", "group_alias", "task", "aggregate_metric_list", "metadata")  # its other keys go to its tasks
SEED = 1234  # the harness's default for drawing examples
BATCH_ANSWERS = 32  # the most that an interrupted run loses. With fewer, the engine's batch would often be part empty.

Config = dict[str, Any]

logging.getLogger("lm_eval").setLevel(logging.ERROR)  # it warns of each default that a task's config leaves to it


@contextmanager
def inside_harness(doing: str) -> Iterator[None]:
    """Keeps its failures to a line, and what it prints out of stdout. Tasks that draw lots draw alike."""
    printed, state = io.StringIO(), random.getstate()
    random.seed(SEED)
    try:
        with redirect_stdout(printed), redirect_stderr(printed):
            yield
    except WorkbenchError:
        raise
    except Exception as error:  # tasks are other people's programs and data, which fail in every way
        offline = isinstance(error, OSError) and doing.startswith("load")
        hint = " Without the Hub, give a folder of data: --data DIR, or data= in Python." if offline else ""
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise WorkbenchError(f"The harness cannot {doing}: {type(error).__name__}: {cause}.{hint}") from error
    finally:
        random.setstate(state)
        printed.seek(0)
        sys.stderr.writelines(line for line in printed if "\r" not in line)  # its progress bars have no switch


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


def as_item(id: str, digest: str, samples: Sequence[dict[str, Any]]) -> Item:
    """From a document's logged samples, one for each filter. With several, a metric is named "metric,filter"."""
    metrics = {
        f"{metric},{sample['filter']}" if samples[1:] else metric: sample[metric]
        for sample in samples
        for metric in sample["metrics"]
    }
    responses = [response for repeats in samples[0]["resps"] for response in repeats]
    return Item(id, digest, samples[0]["arguments"][0][0], plain(responses), plain(metrics))


@dataclass(frozen=True, eq=False)
class Subject:
    """One task of the harness, such as one of MMLU's 57."""

    name: str
    task: Task
    unchecked: frozenset[str] = frozenset()  # IFEval's instruction types that cannot be checked here

    def indices(self) -> list[int]:
        """Of the documents that can be scored."""
        docs = self.task.eval_docs
        if not self.unchecked:
            return list(range(len(docs)))
        return [index for index, doc in enumerate(docs) if set(doc["instruction_id_list"]) - self.unchecked]

    def checkable(self, doc: dict[str, Any]) -> dict[str, Any]:
        if not self.unchecked:
            return doc
        kept = [i for i, kind in enumerate(doc["instruction_id_list"]) if kind not in self.unchecked]
        return doc | {field: [doc[field][i] for i in kept] for field in ("instruction_id_list", "kwargs")}

    def by_item(self, process_results: Callable[..., Any]) -> Callable[..., Any]:
        """The task's scorer, made to skip what it cannot check, and to draw the same lots in any batch."""

        @wraps(process_results)  # its name is in the digest
        def scorer(doc: dict[str, Any], results: Sequence[Any]) -> Any:
            random.seed(SEED)
            return process_results(self.checkable(doc), results)

        return scorer

    def digests(self, indices: Sequence[int], adapter: Adapter, chat: bool) -> dict[int, str]:
        """By index. Each changes with the item's data, its prompt, or the task's scoring."""
        config, digests = self.task.config, {}
        scoring = [self.task.VERSION, config.repeats, config.metric_list, config.filter_list, config.process_results]
        with inside_harness(f"write the prompts of {self.name}"):
            self.task.set_fewshot_seed(SEED)
            self.task.build_all_requests(
                limit=max(indices) + 1, apply_chat_template=chat, fewshot_as_multiturn=chat,
                chat_template=adapter.apply_chat_template if chat else None,
            )  # fmt: skip
        for index, group in groupby(self.task.instances, lambda request: request.doc_id):
            requests = list(group)
            facts = [self.checkable(requests[0].doc), [request.args for request in requests], scoring]
            text = json.dumps(facts, default=lambda value: getattr(value, "__name__", type(value).__name__))
            digests[index] = hashlib.sha256(text.encode()).hexdigest()[:16]
        return {index: digests[index] for index in indices}

    def evaluate(self, digests: dict[int, str], adapter: Adapter, chat: bool) -> Iterator[Item]:
        """The items with these indices and digests, which the harness's evaluator scores a batch at a time."""
        self.task.set_fewshot_seed(SEED)
        size = max(1, BATCH_ANSWERS // self.task.config.repeats)
        # Examples come from one random sequence, so a document that is left out must still draw its own.
        indices = range(max(digests, default=-1) + 1) if self.task.config.num_fewshot else sorted(digests)
        for wanted, run in groupby(indices, lambda index: index in digests):
            if not wanted:
                with inside_harness(f"write the prompts of {self.name}"):
                    self.task.build_all_requests(samples=list(run))
                continue
            while batch := list(islice(run, size)):
                with inside_harness(f"run {self.name}"):
                    samples = lm_eval.evaluate(
                        adapter, {"tasks": {self.name: self.task}}, samples={self.name: batch}, bootstrap_iters=0,
                        apply_chat_template=chat, fewshot_as_multiturn=chat,
                        confirm_run_unsafe_code=True,  # `load` refuses such a task unless it is allowed
                    )["samples"][self.name]  # fmt: skip
                for index in batch:
                    yield as_item(f"{self.name}/{index}", digests[index], [s for s in samples if s["doc_id"] == index])

    def aggregate(self, metric: str, values: Sequence[Any]) -> float:
        # A metric that a scorer names as it runs, such as pass@1, is a mean.
        aggregation = self.task.aggregation().get(metric.partition(",")[0], lambda values: sum(values) / len(values))
        with inside_harness(f"add up {metric} of {self.name}"):
            return float(aggregation(values))

    def higher_is_better(self, metric: str) -> bool:
        return self.task.higher_is_better().get(metric.partition(",")[0]) is not False

    def kind(self) -> tuple[Any, ...]:
        """Subjects of one kind can be pooled into one score."""
        filters = [each["name"] for each in self.task.config.filter_list or ()]
        return self.task.OUTPUT_TYPE, *filters, *(m.get("metric") for m in self.task.config.metric_list or ())


class Pool(NamedTuple):
    """Subjects that have one score between them."""

    name: str
    subjects: list[Subject]
    stored_as: str  # the task that its items have in a results file
    unweighted: frozenset[str] = frozenset()  # the metrics in which each subject counts the same, whatever its size


def load(name: str, settings: EvalSettings) -> list[Pool]:
    """One pool if the harness would give one score. A tag, or a group with no aggregate, has one for each task."""
    index, unchecked = find(name, settings), frozenset[str]()
    with inside_harness(f"load {name}"):
        if "ifeval" in name:
            from workbench.measure.evaluation import ifeval

            unchecked = ifeval.uncheckable(download=settings.data is None)
            ifeval.import_scorer()
        source = str(Path(name).absolute()) if name.endswith(".yaml") else name
        # Reading a code task's config loads "code_eval", which `evaluate` seeks in the working folder before the Hub.
        with chdir(METRICS) if name.startswith(USE_CODE_EVAL) else nullcontext():
            configs = list(configs_of(index, source, {}))
        if settings.data is not None:
            folder = Folder(as_path(settings.data))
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
    if len({subject.kind() for subject in subjects}) > 1 or (name.endswith(".yaml") and len(subjects) == 1):
        return [Pool(subject.name, [subject], subject.name) for subject in subjects]
    label = Path(name).stem if name.endswith(".yaml") else name
    group = next(iter(loaded["groups"].values()), None)  # the outermost
    aggregates = (group.aggregate_metric_list or []) if group is not None else []
    if len(subjects) > 1 and not aggregates:
        return [Pool(subject.name, [subject], label) for subject in subjects]
    return [Pool(label, subjects, label, frozenset(each.metric for each in aggregates if not each.weight_by_size))]
