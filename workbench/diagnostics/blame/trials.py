"""The search over an engine's text: a hypothesis costs what it pays to walk it."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import compress

import numpy as np

from workbench.diagnostics.blame.replay import MOST_COST, Opening, Replayer, Routes, prompt_ids
from workbench.diagnostics.blame.samples import Sample
from workbench.diagnostics.blame.score import Evidence, Reading, choices, route_logits
from workbench.faults.catalogue import FAULTS
from workbench.faults.fault import Fault, FaultSpec
from workbench.model import Model
from workbench.numerics.resuming import LayerInputs
from workbench.numerics.search import HEALTHY, Hypothesis, Search
from workbench.progress import progress
from workbench.result import Skipped
from workbench.runners.rounding import roughly

# A pace is a share of what the leader paid for the same text, and a slack. A hypothesis that costs more has lost.
# To improve, it must save a little: where a fault makes a model chaotic, an int8 engine's own pays 0.75 of a wrong one.
IMPROVING, IMPROVING_ON_SAMPLED = (0.85, 1.0), (1.0, 1.0)  # of sampled text, most of the cost is the sampler's
TYING, TYING_ON_SAMPLED = (1.5, 0.3), (1.1, 0.5)  # the slack is about a logit gap of 1
OPENING = 12  # the fewest tokens that a hypothesis is screened on
PASS_TOKENS = 24  # a forward pass takes about as long as so many more tokens in it would
LONGEST_FOR_LAYERS = 128  # tokens in a screen, above which hundreds of screens would take minutes
JUNK = 0.6  # the mean cost of a token, above which a walk no longer knows how the text was spelt
FELT = 0.5  # logits, by which a fault must move some gap when it is in every layer, to be looked for in one
FELT_SHARE = 0.5  # the same, as a share of the largest gap to be explained. One layer can do as much harm as all.
CHAOTIC = 0.75  # nats of entropy that rounding gives a greedy choice. SmolLM2 has 0.3, and about 3 with norm_plus_one.
CALM = 0.5  # the same on a few tokens, under which it is surely not chaotic. SmolLM2's quiet faults have up to 0.44.
CHAOTIC_COST = 0.9  # of the correct model's. The true fault pays up to 0.8 of it, and a wrong one about all.
FORETOLD, FORETOLD_SHARE = 5, 0.01  # distinct tokens. The wrong chaotic fault hits one or two, such as a comma.
TOO_LONG = Skipped("faults in one layer", "Only a long sample goes wrong, so that would be slow.")


class Trials(Search):
    tie = 0.05  # a logit gap of about 0.15

    def __init__(self, model: Model, samples: Mapping[str, Sample]) -> None:
        self.replayer = Replayer(model, samples)
        self.temperatures = [sample.temperature or 0.0 for sample in samples.values()]
        sampled = any(self.temperatures)
        self.improving, self.tying = (IMPROVING_ON_SAMPLED, TYING_ON_SAMPLED) if sampled else (IMPROVING, TYING)
        # A draw from flat logits is any text at all, so no likelihood can test that fault.
        super().__init__(model.precise(), lambda fault: not (sampled and fault.name == "flat_logits"))
        self.fast = model.backend  # its rounding would mislead a walk wherever a fault makes the model chaotic
        self.routes: dict[Hypothesis, Routes] = {}  # of those that were replayed to the end
        self.partial: dict[Hypothesis, Routes] = {}  # of those that lost, as far as they got
        self.evidences: dict[Hypothesis, Evidence] = {}
        self.rounding_prints_it = False  # the correct model misses in exact arithmetic, and not in the back end's own

    def behind(self, leader: Hypothesis, pace: tuple[float, float]) -> Callable[[Routes], bool]:
        share, slack = pace
        return lambda routes: routes.cost > share * self.routes[leader].cost_as_far_as(routes) + slack

    def prompts(self, hypothesis: Hypothesis) -> dict[str, list[int]]:
        return {place: prompt_ids(self.build(hypothesis), sample) for place, sample in self.replayer.samples.items()}

    def replay(self, hypothesis: Hypothesis, pace: tuple[float, float] | None = None) -> Routes:
        base = hypothesis[:-1]
        in_prompts = hypothesis and FAULTS[hypothesis[-1].fault].stage in ("template", "tokenizer")
        if in_prompts and base in self.routes and self.prompts(hypothesis) == self.prompts(base):
            return self.routes[base]
        return self.replayer.replay(self.build(hypothesis), self.behind(self.ranked[0], pace) if pace else None)

    def opening(self, base: Hypothesis) -> Opening:
        """The start of a sample in which `base` goes most wrong, for the time that it takes to run."""
        worth = {
            Opening(place, tokens): paid / (len(route.prompt) + tokens + PASS_TOKENS)
            for place, route in self.routes[base].items()
            for tokens, paid in enumerate(route.costs.cumsum(), 1)
            if tokens >= min(OPENING, len(route.costs))
        }
        return max(worth, key=worth.__getitem__)

    @cached_property
    def layer_inputs(self) -> LayerInputs:
        opening = self.opening(HEALTHY)
        route = self.routes[HEALTHY][opening.place]
        return LayerInputs(replace(self.model, backend=self.fast), [[route.prompt + route.tokens[: opening.tokens]]])

    def screen(self, hypothesis: Hypothesis) -> float:
        """Junk, and a text after another prompt, are walked with care. The rest is run as its base spelt it."""
        base, last = hypothesis[:-1], hypothesis[-1]
        opening = self.opening(base)
        route = self.routes[base][opening.place]
        junk = route.costs[: opening.tokens].mean() > JUNK and not last.in_one_layer
        if junk or FAULTS[last.fault].stage in ("detokenizer", "template"):
            model = self.build(hypothesis)
        else:
            model = replace(self.model, parts=self.parts(hypothesis), backend=self.fast)
            opening = opening._replace(ids=route.tokens)
            if last.layer and not base:
                model.decoder.taps.start = self.layer_inputs.start(model, last.layer)
        self.partial[hypothesis] = routes = self.replayer.replay(model, self.behind(base, self.improving), opening)
        return routes.cost - self.routes[base].cost_as_far_as(routes)

    def cost(self, hypothesis: Hypothesis) -> float:
        routes = self.replay(hypothesis, self.improving if hypothesis else None)
        # At a close choice between two spellings, an engine with int8 may have taken the other.
        if not hypothesis and routes.cost:
            rough = self.replayer.replay(replace(self.model, backend=self.fast))
            self.rounding_prints_it = not rough.cost
            routes.update({at: r for at, r in rough.items() if 2 * r.costs.sum() + MOST_COST < routes[at].costs.sum()})
        return self.keep(hypothesis, routes)

    def keep(self, hypothesis: Hypothesis, routes: Routes) -> float:
        (self.partial if routes.lost else self.routes)[hypothesis] = routes
        self.costs[hypothesis] = math.inf if routes.lost else routes.cost
        return self.costs[hypothesis]

    def finish(self, hypothesis: Hypothesis) -> Routes:
        if hypothesis not in self.routes:
            self.keep(hypothesis, self.replay(hypothesis))
        return self.routes[hypothesis]

    def explained(self) -> bool:
        return self.evidence(self.ranked[0]).clean or self.foretells(self.ranked[0])

    def foretold(self, routes: Routes) -> int:
        """How many distinct tokens a walk has hit that the correct model does not explain, and that are no repeats."""
        healthy, hits = self.evidence(HEALTHY), set[int]()
        junk = set(compress(healthy.spots, healthy.unexplained))
        for route in routes.values():
            for step, (token, spot) in enumerate(zip(route.tokens, route.spots, strict=True)):
                if spot in junk and not route.logit_gaps[step] and token not in route.prompt + route.tokens[:step]:
                    hits.add(token)
        return len(hits)

    def foretells(self, hypothesis: Hypothesis) -> bool:
        """Whether a fault makes the model chaotic, and still hits more of the junk's tokens than chance could.

        Then no run follows another's text for long: one token that is rounded or spelt otherwise spoils all after it.
        """
        if len(hypothesis) != 1 or hypothesis[0].scope or any(self.temperatures):
            return False
        if self.costs[hypothesis] >= CHAOTIC_COST * self.costs[HEALTHY]:
            return False
        enough = max(FORETOLD, FORETOLD_SHARE * self.evidence(HEALTHY).tokens)
        return self.foretold(self.routes[hypothesis]) >= enough and self.evidence(hypothesis).entropy > CHAOTIC

    def may_be_chaotic(self, hypothesis: Hypothesis) -> bool:
        """On a few of the correct model's tokens, which takes a tenth of the time of a walk."""
        route = self.routes[HEALTHY][self.opening(HEALTHY).place].first(2 * OPENING)
        return Evidence(self.readings(hypothesis, Routes({route.place: route})), [0.0]).entropy > CALM

    def hopeless(self, hypothesis: Hypothesis) -> bool:
        by_luck = bool(hypothesis[-1].scope) and not self.worth_a_second(hypothesis)
        return super().hopeless(hypothesis) or hypothesis != self.ranked[0] or by_luck

    def worth_a_second(self, hypothesis: Hypothesis) -> bool:
        (share, slack), cost = self.improving, self.costs[hypothesis]
        return cost + slack < share * self.costs[HEALTHY] and share * cost <= self.costs[self.ranked[0]]

    def phases(self, fault: Fault) -> Iterable[str]:
        """A sample's first token comes from prefill alone, and garbled weights would not leave it right."""
        wrong = np.array([missed[0] for missed in self.routes[HEALTHY].split(self.evidence(HEALTHY).unexplained)])
        if wrong.mean() > 1 / 2:
            return ["prefill"]
        return ["decode"] if fault.misreads and not wrong.any() else super().phases(fault)

    def worth_a_layer(self, spec: FaultSpec) -> bool:
        opening = self.opening(HEALTHY)
        healthy = self.routes[HEALTHY][opening.place]
        if len(healthy.prompt) + opening.tokens > LONGEST_FOR_LAYERS:
            self.skipped["layers"] = TOO_LONG
            return False
        fault = FAULTS[spec.fault]
        if fault.phase or fault.misreads:  # a mask and positions are made once for all layers
            return not fault.phase
        faulty = self.replayer.replay(self.build((spec,)), opening=opening._replace(ids=healthy.tokens))
        gaps = healthy.logit_gaps[: opening.tokens]
        return bool(abs(faulty.logit_gaps - gaps).max() > max(FELT, FELT_SHARE * gaps.max()))

    def ties(self, hypotheses: Iterable[Hypothesis]) -> list[Hypothesis]:
        """Those that cost about as little as the leader."""
        behind, first = self.behind(self.ranked[0], self.tying), Opening(self.replayer.groups[0][0], OPENING)

        def keeps_up(hypothesis: Hypothesis) -> bool:
            if hypothesis not in self.routes and not behind(self.partial.get(hypothesis, Routes())):
                self.partial[hypothesis] = self.replayer.replay(self.build(hypothesis), behind, first)
                if not self.partial[hypothesis].lost:
                    self.keep(hypothesis, self.replay(hypothesis, self.tying))
            return hypothesis in self.routes and not behind(self.routes[hypothesis])

        each = progress(list(dict.fromkeys(hypotheses)), "Looking for ties")
        return [hypothesis for hypothesis in each if self.attempt(keeps_up, hypothesis) is True]

    def readings(self, hypothesis: Hypothesis, routes: Routes) -> list[Reading]:
        model = self.build(hypothesis)
        rough = roughly(replace(model, backend=self.fast))
        return [Reading(model, rough, route) for route in routes.values()]

    def weigh(self, hypothesis: Hypothesis, routes: Routes) -> Evidence:
        return Evidence(self.readings(hypothesis, routes), self.temperatures)

    def evidence(self, hypothesis: Hypothesis) -> Evidence:
        if hypothesis not in self.evidences:
            routes = self.finish(hypothesis)
            same = (evidence for other, evidence in self.evidences.items() if self.routes[other] is routes)
            self.evidences[hypothesis] = next(same, None) or self.weigh(hypothesis, routes)
        return self.evidences[hypothesis]

    def along(self, hypothesis: Hypothesis, rival: Hypothesis) -> Routes:
        """The rival's tokens, after the hypothesis's own prompts."""
        prompts = self.prompts(hypothesis)
        return Routes((place, replace(route, prompt=prompts[place])) for place, route in self.routes[rival].items())

    def respell(self, hypothesis: Hypothesis, rival: Hypothesis) -> None:
        """Gives a hypothesis its rival's tokens if it does better on those, since its own walk may have misspelt."""
        own, theirs = self.finish(hypothesis), self.along(hypothesis, rival)
        ours, other = (self.build(each).tokenizer for each in (hypothesis, rival))
        printed_alike = (ours.misprint, ours.stop_ids) == (other.misprint, other.stop_ids)
        if printed_alike and any(own[place].tokens != theirs[place].tokens for place in own):
            evidence = self.weigh(hypothesis, theirs)
            if evidence.fits and evidence.total < self.evidence(hypothesis).total:
                self.routes[hypothesis], self.evidences[hypothesis] = theirs, evidence

    def logit_gap(self, hypothesis: Hypothesis, rival: Hypothesis) -> float:
        """Its mean logit gap on its rival's tokens, which takes no walk."""
        model, routes = self.build(hypothesis), self.along(hypothesis, rival).values()
        gaps = [choices(model, route, *chunk)[1] for route in routes for chunk in route_logits(model, route)]
        return float(np.concatenate(gaps).mean())
