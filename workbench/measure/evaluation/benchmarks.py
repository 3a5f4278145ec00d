"""Puts a benchmark's items to a model, keeping the results as they come."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from statistics import fmean

import workbench
from workbench.arguments import as_path
from workbench.display.progress import progress
from workbench.errors import WorkbenchError
from workbench.faults.catalogue import FAULTS
from workbench.faults.fault import FaultSpec
from workbench.measure.evaluation import harness
from workbench.measure.evaluation.adapter import Adapter
from workbench.measure.evaluation.harness import Subject
from workbench.measure.evaluation.journal import Item, Journal
from workbench.measure.evaluation.scores import Score
from workbench.measure.evaluation.settings import EvalSettings
from workbench.model import Model

Known = Mapping[tuple[str, str], Item]


def spread(indices: Mapping[str, Sequence[int]], limit: int | None) -> list[tuple[str, int]]:
    """The first items of each subject, in proportion to its size. A higher limit only ever adds items."""
    ranked = sorted(
        ((place + 0.5) / len(each), name, index) for name, each in indices.items() for place, index in enumerate(each)
    )
    return sorted((name, index) for _, name, index in ranked[:limit])


@dataclass(frozen=True)
class Benchmark:
    name: str
    subjects: dict[str, Subject]
    settings: EvalSettings
    stored_as: str
    unweighted: frozenset[str]  # see harness.Pool

    def chats_with(self, model: Model) -> bool:
        if self.settings.chat is not None:
            return self.settings.chat
        return model.tokenizer.chat_template is not None and ("ifeval" in self.name or "instruct" in self.name)

    def journal(self, model: Model, sha256: str) -> Journal | None:
        if self.settings.results is None:
            return None
        if own := [name for name in model.faults if FaultSpec.parse(name).fault not in FAULTS]:
            raise WorkbenchError(
                f"A results file cannot tell when the code of {own[0]} changes, and would mix old items with new. "
                "Leave the results file out for a fault of your own."
            )
        settings: dict[str, object] = {
            "chat": self.chats_with(model), "shots": self.settings.shots, "max_tokens": self.settings.max_tokens,
            "backend": f"{'Precise' if model.backend.is_precise else ''}{type(model.backend).__name__}",
            "workbench": workbench.__version__, "lm_eval": version("lm_eval"),
        }  # fmt: skip
        # Items that were scored with the file's own word for its tokenizer had other tokens.
        if overruled := [c.subject for _, c in model.file.adaptations if c.subject.startswith("tokenizer.ggml.")]:
            settings["adapted"] = overruled
        key = {"sha256": sha256, "faults": model.faults, "task": self.stored_as, "settings": settings}
        return Journal(as_path(self.settings.results), key)

    def chosen(self) -> list[tuple[str, int]]:
        return spread({name: subject.indices() for name, subject in self.subjects.items()}, self.settings.limit)

    def run(self, model: Model, sha256: str, shard: int = 0, shards: int = 1) -> Score | None:
        """Scores one of `shards` consecutive parts of the chosen items. None if that part is empty."""
        chosen = self.chosen()
        chosen = chosen[len(chosen) * shard // shards : len(chosen) * (shard + 1) // shards]
        journal = self.journal(model, sha256)
        known, items, resumed = journal.read() if journal else {}, {}, 0
        for item in progress(self.answers(chosen, model, known), f"{self.name}, {model.name}", len(chosen)):
            items[item.id] = item
            if (item.id, item.digest) in known:
                resumed += 1
            elif journal:
                journal.append(item)
        return self.add_up([items[f"{name}/{index}"] for name, index in chosen], model, resumed) if chosen else None

    def answers(self, chosen: Sequence[tuple[str, int]], model: Model, known: Known) -> Iterator[Item]:
        """For each subject, the items that are known already, and then the others as they are scored."""
        adapter, chat = Adapter(model, self.settings.max_tokens, self.settings.enable_thinking), self.chats_with(model)
        for name, subject in self.subjects.items():
            if indices := [index for owner, index in chosen if owner == name]:
                missing = {}
                for index, digest in subject.digests(indices, adapter, chat).items():
                    if item := known.get((f"{name}/{index}", digest)):
                        yield item
                    else:
                        missing[index] = digest
                yield from subject.evaluate(missing, adapter, chat)

    def add_up(self, items: list[Item], model: Model, resumed: int) -> Score:
        first = next(iter(self.subjects.values()))
        values: dict[str, dict[str, list[object]]] = {}  # by metric, then by subject where subjects count the same
        for item in items:
            for metric, value in item.metrics.items():
                subject = item.id.rpartition("/")[0] if metric.partition(",")[0] in self.unweighted else ""
                values.setdefault(metric, {}).setdefault(subject, []).append(restored(value))
        metrics = {
            metric: fmean(first.aggregate(metric, each) for each in by_subject.values())
            for metric, by_subject in values.items()
        }
        method = [
            f"{first.task.config.num_fewshot or 0}-shot",
            "chat template" if self.chats_with(model) else "raw prompts",
        ]
        if self.unweighted:
            method.append("the mean of the tasks' scores")
        if self.settings.enable_thinking is not None and self.chats_with(model):
            method.append(f"thinking {'on' if self.settings.enable_thinking else 'off'}")
        if self.settings.max_tokens and isinstance(items[0].responses[0], str):
            method.append(f"at most {self.settings.max_tokens} new tokens")
        return Score(
            self.name, items, metrics, first.higher_is_better(next(iter(metrics))),
            available=sum(len(subject.task.eval_docs) for subject in self.subjects.values()),
            method=", ".join([*method, f"lm-eval {version('lm_eval')}"]),
            unchecked=tuple(sorted(first.unchecked)), resumed=resumed,
        )  # fmt: skip


def restored(value: object) -> object:
    """JSON has no NaN, so a broken model's likelihoods were stored as null."""
    return list(map(restored, value)) if isinstance(value, list) else math.nan if value is None else value


def load_benchmarks(tasks: Sequence[str], settings: EvalSettings) -> list[Benchmark]:
    return [
        Benchmark(pool.name, {each.name: each for each in pool.subjects}, settings, pool.stored_as, pool.unweighted)
        for task in tasks
        for pool in harness.load(task, settings)
    ]
