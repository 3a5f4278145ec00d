"""Has the harness's evaluator put a benchmark's items to a model, and keeps the results as they come."""

import hashlib
import io
import json
import logging
import math
import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import cached_property, wraps
from importlib.metadata import version
from itertools import chain, groupby
from operator import itemgetter
from statistics import fmean
from typing import Any

import lm_eval
from lm_eval.api.task import Task
from more_itertools import chunked, map_reduce

import workbench
from workbench.arguments import as_path
from workbench.errors import WorkbenchError
from workbench.faults.catalogue import FAULTS
from workbench.faults.fault import FaultSpec
from workbench.measure.evaluation.adapter import Adapter
from workbench.measure.evaluation.journal import Item, Journal, Known
from workbench.measure.evaluation.scores import Score
from workbench.measure.options import EvalSettings
from workbench.model import Model
from workbench.progress import progress
from workbench.result import plain

SEED = 1234  # the harness's default for drawing examples
BATCH_ANSWERS = 32  # the most that an interrupted run loses. With fewer, the engine's batch would often be part empty.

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

    def digests(self, indices: Sequence[int], adapter: Adapter) -> dict[int, str]:
        """By index. Each changes with the item's data, its prompt, or the task's scoring."""
        config, digests = self.task.config, {}
        scoring = [self.task.VERSION, config.repeats, config.metric_list, config.filter_list, config.process_results]
        with inside_harness(f"write the prompts of {self.name}"):
            self.task.set_fewshot_seed(SEED)
            template = adapter.apply_chat_template if adapter.chat else None
            self.task.build_all_requests(limit=max(indices) + 1, chat_template=template, **adapter.prompting)
        for index, group in groupby(self.task.instances, lambda request: request.doc_id):
            requests = list(group)
            facts = [self.checkable(requests[0].doc), [request.args for request in requests], scoring]
            text = json.dumps(facts, default=lambda value: getattr(value, "__name__", type(value).__name__))
            digests[index] = hashlib.sha256(text.encode()).hexdigest()[:16]
        return {index: digests[index] for index in indices}

    def answers(self, chosen: Sequence[int], adapter: Adapter, known: Known) -> Iterator[Item]:
        """The items that are known already, and then the others, which the harness scores a batch at a time."""
        missing = {}
        for index, digest in self.digests(chosen, adapter).items():
            if item := known.get((f"{self.name}/{index}", digest)):
                yield item
            else:
                missing[index] = digest
        self.task.set_fewshot_seed(SEED)
        # Examples come from one random sequence, so a document that is left out must still draw its own.
        indices = range(max(missing, default=-1) + 1) if self.task.config.num_fewshot else sorted(missing)
        for wanted, run in groupby(indices, lambda index: index in missing):
            if not wanted:
                with inside_harness(f"write the prompts of {self.name}"):
                    self.task.build_all_requests(samples=list(run))
                continue
            for batch in chunked(run, max(1, BATCH_ANSWERS // self.task.config.repeats)):
                samples = self.samples(batch, adapter)
                for index in batch:
                    yield as_item(f"{self.name}/{index}", missing[index], [s for s in samples if s["doc_id"] == index])

    def samples(self, batch: list[int], adapter: Adapter) -> list[dict[str, Any]]:
        # `harness.load` refuses a task that runs code, unless that is allowed.
        options = {"samples": {self.name: batch}, "bootstrap_iters": 0, "confirm_run_unsafe_code": True}
        with inside_harness(f"run {self.name}"):
            logged = lm_eval.evaluate(adapter, {"tasks": {self.name: self.task}}, **options, **adapter.prompting)
        return logged["samples"][self.name]

    def aggregate(self, metric: str, values: Sequence[Any]) -> float:
        # A metric that a scorer names as it runs, such as pass@1, is a mean.
        aggregation = self.task.aggregation().get(metric.partition(",")[0], lambda values: sum(values) / len(values))
        with inside_harness(f"add up {metric} of {self.name}"):
            return float(aggregation(values))

    def kind(self) -> tuple[Any, ...]:
        """Subjects of one kind can be pooled into one score."""
        filters = [each["name"] for each in self.task.config.filter_list or ()]
        return self.task.OUTPUT_TYPE, *filters, *(m.get("metric") for m in self.task.config.metric_list or ())


def spread(indices: Mapping[str, Sequence[int]], limit: int | None) -> list[tuple[str, int]]:
    """The first items of each subject, in proportion to its size. A higher limit only ever adds items."""
    ranked = sorted(
        ((place + 0.5) / len(each), name, index) for name, each in indices.items() for place, index in enumerate(each)
    )
    return sorted((name, index) for _, name, index in ranked[:limit])


def restored(value: object) -> object:
    """JSON has no NaN, so a broken model's likelihoods were stored as null."""
    return list(map(restored, value)) if isinstance(value, list) else math.nan if value is None else value


@dataclass(frozen=True)
class Benchmark:
    """Subjects that have one score between them."""

    name: str
    subjects: list[Subject]
    settings: EvalSettings
    stored_as: str  # the task that its items have in a results file
    unweighted: Sequence[str] = ()  # the metrics in which each subject counts the same, whatever its size

    @cached_property
    def chosen(self) -> list[tuple[str, int]]:
        return spread({subject.name: subject.indices() for subject in self.subjects}, self.settings.limit)

    def adapter(self, model: Model) -> Adapter:
        usual = model.tokenizer.chat_template is not None and ("ifeval" in self.name or "instruct" in self.name)
        chat = usual if self.settings.chat is None else self.settings.chat
        return Adapter(model, self.settings.max_tokens, self.settings.enable_thinking, chat)

    def journal(self, model: Model, sha256: str, chat: bool) -> Journal | None:
        if self.settings.results is None:
            return None
        if own := [name for name in model.faults if FaultSpec.parse(name).fault not in FAULTS]:
            raise WorkbenchError(
                f"A results file cannot tell when the code of {own[0]} changes, and would mix old items with new. "
                "Leave the results file out for a fault of your own."
            )
        settings: dict[str, object] = {
            "chat": chat,
            "shots": self.settings.shots,
            "max_tokens": self.settings.max_tokens,
            "backend": f"{'Precise' if model.backend.is_precise else ''}{type(model.backend).__name__}",
            "workbench": workbench.__version__,
            "lm_eval": version("lm_eval"),
        }
        # Items that were scored with the file's own word for its tokenizer had other tokens.
        if overruled := [c.subject for _, c in model.file.adaptations if c.subject.startswith("tokenizer.ggml.")]:
            settings["adapted"] = overruled
        key = {"sha256": sha256, "faults": model.faults, "task": self.stored_as, "settings": settings}
        return Journal(as_path(self.settings.results), key)

    def run(self, model: Model, sha256: str, shard: int = 0, shards: int = 1) -> Score | None:
        """Scores one of `shards` consecutive parts of the chosen items. None if that part is empty."""
        chosen = self.chosen[len(self.chosen) * shard // shards : len(self.chosen) * (shard + 1) // shards]
        indices = map_reduce(chosen, itemgetter(0), itemgetter(1))  # by subject
        adapter = self.adapter(model)
        journal = self.journal(model, sha256, adapter.chat)
        known, items, resumed = journal.read() if journal else {}, {}, 0
        answers = (each.answers(indices[each.name], adapter, known) for each in self.subjects if each.name in indices)
        for item in progress(chain.from_iterable(answers), f"{self.name}, {model.name}", len(chosen)):
            items[item.id] = item
            if (item.id, item.digest) in known:
                resumed += 1
            elif journal:
                journal.append(item)
        return self.score([items[f"{name}/{i}"] for name, i in chosen], adapter.chat, resumed) if chosen else None

    def metrics(self, items: list[Item]) -> dict[str, float]:
        values: dict[str, dict[str, list[object]]] = {}  # by metric, then by subject where subjects count the same
        for item in items:
            for metric, value in item.metrics.items():
                subject = item.id.rpartition("/")[0] if metric.partition(",")[0] in self.unweighted else ""
                values.setdefault(metric, {}).setdefault(subject, []).append(restored(value))
        aggregate = self.subjects[0].aggregate
        return {name: fmean(aggregate(name, each) for each in parts.values()) for name, parts in values.items()}

    def score(self, items: list[Item], chat: bool, resumed: int) -> Score:
        first, metrics = self.subjects[0], self.metrics(items)
        method = [f"{first.task.config.num_fewshot or 0}-shot", "chat template" if chat else "raw prompts"]
        if self.unweighted:
            method.append("the mean of the tasks' scores")
        if self.settings.enable_thinking is not None and chat:
            method.append(f"thinking {'on' if self.settings.enable_thinking else 'off'}")
        if self.settings.max_tokens and isinstance(items[0].responses[0], str):
            method.append(f"at most {self.settings.max_tokens} new tokens")
        method.append(f"lm-eval {version('lm_eval')}")
        rising = first.task.higher_is_better().get(next(iter(metrics)).partition(",")[0]) is not False
        available = sum(len(each.task.eval_docs) for each in self.subjects)
        unchecked = tuple(sorted(first.unchecked))
        return Score(self.name, items, metrics, rising, available, ", ".join(method), unchecked, resumed)
