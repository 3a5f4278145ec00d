"""The search over an engine's text: a hypothesis costs what it pays to walk it."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import numpy as np

from workbench.diagnostics.blame.replay import MOST_COST, Opening, Replayer, Routes, cost_as_far_as, total_cost
from workbench.diagnostics.blame.samples import Sample
from workbench.diagnostics.blame.score import Evidence, Reading, choices, place, read, route_logits, weigh
from workbench.diagnostics.blame.signs import QUIET
from workbench.display.progress import progress
from workbench.faults.catalogue import FAULTS
from workbench.faults.fault import Fault, FaultSpec
from workbench.model import Model
from workbench.numerics.search import HEALTHY, Hypothesis, Search, rounded
from workbench.result import Skipped
from workbench.runners.rounding import roughly

# A pace is a share of what the leader paid for the same text, and a slack. A hypothesis that costs more has lost.
# To improve, it must save a little: where a fault makes a model chaotic, an int8 engine's own pays 0.75 of a wrong one.
IMPROVING, IMPROVING_ON_SAMPLED = (0.85, 1.0), (1.0, 1.0)  # of sampled text, most of the cost is the sampler's
TYING, TYING_ON_SAMPLED = (1.5, 0.3), (1.1, 0.5)  # the slack is about a logit gap of 1
OPENING = 12  # the fewest tokens in a glance
PASS_TOKENS = 24  # a forward pass takes about as long as so many more tokens in it would
LONGEST_FOR_LAYERS = 128  # tokens in a glance, above which hundreds of glances would take minutes
JUNK = 0.6  # the mean cost of a token, above which a walk no longer knows how the text was spelt
FELT = 0.5  # logits, by which a fault must move some gap when it is in every layer, to be looked for in one
FELT_SHARE = 0.5  # the same, as a share of the largest gap to be explained. One layer can do as much harm as all.
CHAOTIC = 0.75  # nats of entropy that rounding gives a greedy choice. SmolLM2 has 0.3, and about 3 with norm_plus_one.
CHAOTIC_COST = 0.9  # of the correct model's. The true fault pays up to 0.8 of it, and a wrong one about all.
FORETOLD, FORETOLD_SHARE = 5, 0.01  # distinct tokens. The wrong chaotic fault hits one or two, such as a comma.
CURVE_FACTORS = (0.5, 0.7, 0.85, 0.95, 1, 1.05, 1.18, 1.4, 2)


class Trials(Search):
    tie = 0.05  # a logit gap of about 0.15

    def __init__(self, model: Model, samples: Mapping[str, Sample]) -> None:
        self.replayer = Replayer(model, samples)
        self.temperatures = [sample.temperature or 0.0 for sample in self.replayer.samples]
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
        return lambda routes: total_cost(routes) > share * cost_as_far_as(self.routes[leader], routes) + slack

    def reads_alike(self, hypothesis: Hypothesis) -> bool:
        """Whether its last fault could only change the prompts, and leaves these as they were."""
        prompts = (self.replayer.prompts(self.build(each)) for each in (hypothesis, hypothesis[:-1]))
        return FAULTS[hypothesis[-1].fault].stage in ("template", "tokenizer") and next(prompts) == next(prompts)

    def replay(self, hypothesis: Hypothesis, pace: tuple[float, float] | None = None) -> tuple[Routes, bool]:
        if hypothesis and hypothesis[:-1] in self.routes and self.reads_alike(hypothesis):
            return self.routes[hypothesis[:-1]], False
        return self.replayer.replay(
            self.build(hypothesis), self.behind(self.ranked[0], pace) if pace else lambda _: False
        )

    def opening(self, base: Hypothesis) -> Opening:
        """The start of a sample in which `base` goes most wrong, for the time that it takes to run."""
        worth = {
            Opening(index, tokens): paid / (len(route.prompt) + tokens + PASS_TOKENS)
            for index, route in self.routes[base].items()
            for tokens, paid in enumerate(route.costs.cumsum(), 1)
            if tokens >= min(OPENING, len(route.costs))
        }
        return max(worth, key=worth.__getitem__)

    def peek(self, hypothesis: Hypothesis, opening: Opening) -> Routes:
        """Junk has to be walked with care. Other text is run as its base spelt it, in one pass at full speed."""
        base, last = hypothesis[:-1], hypothesis[-1]
        route = self.routes[base][opening.sample]
        junk = route.costs[: opening.tokens].mean() > JUNK and not last.in_one_layer
        if junk or FAULTS[last.fault].stage == "detokenizer":
            model = self.build(hypothesis)
        else:
            model = replace(self.model, parts=self.parts(hypothesis), backend=self.fast)
            opening = opening._replace(ids=route.tokens)
        return self.replayer.replay(model, self.behind(base, self.improving), opening)[0]

    def screen(self, hypothesis: Hypothesis) -> float:
        self.partial[hypothesis] = routes = self.peek(hypothesis, self.opening(hypothesis[:-1]))
        return total_cost(routes) - cost_as_far_as(self.routes[hypothesis[:-1]], routes)

    def cost(self, hypothesis: Hypothesis) -> float:
        if hypothesis:
            return self.keep(hypothesis, *self.replay(hypothesis, self.improving))
        routes, _ = self.replay(HEALTHY)
        if total_cost(routes):  # at a close choice between two spellings, an engine with int8 may have taken the other
            rough, _ = self.replayer.replay(replace(self.model, backend=self.fast))
            self.rounding_prints_it = not total_cost(rough)
            misspelt = [i for i, r in rough.items() if 2 * r.costs.sum() + MOST_COST < routes[i].costs.sum()]
            routes = {**routes, **{index: rough[index] for index in misspelt}}
        return self.keep(HEALTHY, routes, False)

    def keep(self, hypothesis: Hypothesis, routes: Routes, lost: bool) -> float:
        (self.partial if lost else self.routes)[hypothesis] = routes
        self.costs[hypothesis] = math.inf if lost else total_cost(routes)
        return self.costs[hypothesis]

    def finish(self, hypothesis: Hypothesis) -> Routes:
        if hypothesis not in self.routes:
            self.keep(hypothesis, *self.replay(hypothesis))
        return self.routes[hypothesis]

    def explained(self) -> bool:
        return self.evidence(self.ranked[0]).clean or self.foretells(self.ranked[0])

    def foretold(self, routes: Routes) -> int:
        """How many distinct tokens a walk has hit that the correct model does not explain, and that are no repeats."""
        healthy, hits = self.evidence(HEALTHY), set[int]()
        junk = set(healthy.places[healthy.unexplained].tolist())
        for index, route in routes.items():
            for step, (token, end) in enumerate(zip(route.tokens, route.ends, strict=True)):
                new = token not in route.prompt and token not in route.tokens[:step]
                hits |= {token} if new and not route.logit_gaps[step] and place(index, end) in junk else set()
        return len(hits)

    def foretells(self, hypothesis: Hypothesis) -> bool:
        """Whether a fault makes the model chaotic, and still hits more of the junk's tokens than chance could.

        Then no run follows another's text for long: one token that is rounded or spelt otherwise spoils all after it.
        """
        if len(hypothesis) != 1 or hypothesis[0].scope or any(self.temperatures):
            return False
        if self.costs[hypothesis] >= CHAOTIC_COST * self.costs[HEALTHY]:
            return False
        enough = max(FORETOLD, FORETOLD_SHARE * len(self.evidence(HEALTHY).floors))
        return self.foretold(self.routes[hypothesis]) >= enough and self.evidence(hypothesis).entropy > CHAOTIC

    def chaotic(self) -> Hypothesis | None:
        """The fault that foretells the most. It may have lost the race by a bad start, so each gets a longer one."""

        def lost(routes: Routes) -> bool:
            walked = sum(len(route.tokens) for route in routes.values())
            return walked >= 2 * OPENING * len(routes) and 2 * self.foretold(routes) < FORETOLD

        if self.evidence(HEALTHY).unexplained.mean() > QUIET and not any(self.temperatures):
            plain = [(guess,) for f in self.faults if not (f.stage or f.misreads) for guess in self.plain(f)]
            for hypothesis in progress([h for h in plain if h not in self.routes], "Trying chaos"):
                self.replayer.forget()
                self.attempt(lambda h: self.keep(h, *self.replayer.replay(self.build(h), lost)), hypothesis)
        return max(filter(self.foretells, self.ranked), key=lambda h: self.foretold(self.routes[h]), default=None)

    def hopeless(self, hypothesis: Hypothesis) -> bool:
        by_luck = bool(hypothesis[-1].scope) and not self.worth_a_second(hypothesis)
        return super().hopeless(hypothesis) or hypothesis != self.ranked[0] or by_luck

    def worth_a_second(self, hypothesis: Hypothesis) -> bool:
        (share, slack), cost = self.improving, self.costs[hypothesis]
        return cost + slack < share * self.costs[HEALTHY] and share * cost <= self.costs[self.ranked[0]]

    def phases(self, fault: Fault) -> Iterable[str]:
        """A sample's first token comes from prefill alone, and garbled weights would not leave it right."""
        starts = np.cumsum([0, *(len(route.tokens) for route in self.routes[HEALTHY].values())])[:-1]
        wrong = self.evidence(HEALTHY).unexplained[starts]
        if wrong.mean() > 1 / 2:
            return ["prefill"]
        return ["decode"] if fault.misreads and not wrong.any() else super().phases(fault)

    def worth_a_layer(self, guess: FaultSpec) -> bool:
        opening = self.opening(HEALTHY)
        healthy = self.routes[HEALTHY][opening.sample]
        if len(healthy.prompt) + opening.tokens > LONGEST_FOR_LAYERS:
            self.gaps["layers"] = Skipped(
                "faults in one layer", "Only a long sample goes wrong, so that would be slow."
            )
            return False
        fault = FAULTS[guess.fault]
        if fault.phase or fault.misreads:  # a mask and positions are made once for all layers
            return not fault.phase
        (route,) = self.replayer.replay(self.build((guess,)), opening=opening._replace(ids=healthy.tokens))[0].values()
        gaps = healthy.logit_gaps[: opening.tokens]
        return bool(abs(route.logit_gaps - gaps).max() > max(FELT, FELT_SHARE * gaps.max()))

    def ties(self, hypotheses: Iterable[Hypothesis]) -> list[Hypothesis]:
        """Those that cost about as little as the leader."""
        behind, first = self.behind(self.ranked[0], self.tying), Opening(self.replayer.groups[0][0], OPENING)

        def ties(hypothesis: Hypothesis) -> bool:
            if hypothesis not in self.routes and not behind(self.partial.get(hypothesis, {})):
                self.partial[hypothesis], lost = self.replayer.replay(self.build(hypothesis), behind, first)
                if not lost:
                    self.keep(hypothesis, *self.replay(hypothesis, self.tying))
            return hypothesis in self.routes and not behind(self.routes[hypothesis])

        each = progress(list(dict.fromkeys(hypotheses)), "Looking for ties")
        return [hypothesis for hypothesis in each if self.attempt(ties, hypothesis) is True]

    def readings(self, hypothesis: Hypothesis, routes: Routes) -> list[Reading]:
        model = self.build(hypothesis)
        rough = roughly(replace(model, backend=self.fast))
        return [read(model, rough, route) for route in routes.values()]

    def evidence(self, hypothesis: Hypothesis) -> Evidence:
        if hypothesis not in self.evidences:
            routes = self.finish(hypothesis)
            same = (evidence for other, evidence in self.evidences.items() if self.routes[other] is routes)
            self.evidences[hypothesis] = next(same, None) or weigh(self.readings(hypothesis, routes), self.temperatures)
        return self.evidences[hypothesis]

    def along(self, hypothesis: Hypothesis, rival: Hypothesis) -> Routes:
        """The rival's tokens, after the hypothesis's own prompts."""
        prompts = self.replayer.prompts(self.build(hypothesis))
        return {index: replace(route, prompt=prompts[index]) for index, route in self.routes[rival].items()}

    def respell(self, hypothesis: Hypothesis, rival: Hypothesis) -> None:
        """Gives a hypothesis its rival's tokens if it does better on those, since its own walk may have misspelt."""
        own, theirs = self.finish(hypothesis), self.along(hypothesis, rival)
        ours, other = (self.build(each).tokenizer for each in (hypothesis, rival))
        printed_alike = (ours.misprint, ours.stop_ids) == (other.misprint, other.stop_ids)
        if printed_alike and any(own[index].tokens != theirs[index].tokens for index in own):
            evidence = weigh(self.readings(hypothesis, theirs), self.temperatures)
            if evidence.fits and evidence.total < self.evidence(hypothesis).total:
                self.routes[hypothesis], self.evidences[hypothesis] = theirs, evidence

    def logit_gap(self, hypothesis: Hypothesis, rival: Hypothesis) -> float:
        """Its mean logit gap on its rival's tokens, which takes no walk."""
        model, routes = self.build(hypothesis), self.along(hypothesis, rival).values()
        gaps = [choices(model, route, *chunk)[1] for route in routes for chunk in route_logits(model, route)]
        return float(np.concatenate(gaps).mean())

    def curve(self, hypothesis: Hypothesis, guess: FaultSpec) -> dict[float, float]:
        """The mean logit gap, as one fault's value is varied."""
        fitted, curve = float(guess.value or 1), {}
        for factor in progress(CURVE_FACTORS, "Drawing the curve"):
            value = fitted if factor == 1 else rounded(fitted * factor, self.digits)
            varied = tuple(each._replace(value=value) if each == guess else each for each in hypothesis)
            curve[value] = self.logit_gap(varied, hypothesis)
        return curve
