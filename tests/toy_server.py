"""A server with all that real ones have around the model, and a switch for each kind of bug that is reported there.

Its model is a hash of the context, so it takes no time. Its prefix cache cannot be turned off by a request.
"""

import codecs
import io
import json
import re
import time
import zlib
from contextlib import suppress

import numpy as np

from workbench.numerics.tokens import shared_length

WORDS = "the cat sat on mat and then ran to a big red ball under old tree with her dog until night came down"
CALL = ["<call>", '{"city"', ': "', "Zür", 'ich"', "}", "</call>"]
VOCABULARY = [f" {word}".encode() for word in WORDS.split()]
VOCABULARY += [each.encode() for each in ["<end>", "<think>", "</think>", *CALL]] + [b"\xe6", b"\x9d", b"\xb1", b"\n"]
SCRIPTS = {  # what the model says if its prompt holds the key
    "Zürich": [*CALL, *CALL, "<end>"],
    "2 + 3": ["<think>", " the", " cat", "</think>", " a", " dog", "<end>"],
    "hello": ["<think>", " the", "</think>", " a", "<end>"],
    "Count to 9": [" a", "\n", " the", "\n", "<end>"],
    "ice cold": [" the", " old", " tree", "<end>"],
    "🦒": [" a", b"\xe6", b"\x9d", b"\xb1"] * 4,
}
BLOCK = 16


def normal(*key):
    return np.random.default_rng(zlib.crc32(repr(key).encode())).normal(size=len(VOCABULARY))


def tokenize(text):
    return re.findall(r" ?[A-Za-z]+|.", text, re.DOTALL)


def logprobs(context, forced, rounding):
    logits = 2 * normal(context[-2:]) + 0.8 * normal(context[8:]) + 0.15 * normal(context) + rounding
    logits[len(WORDS.split()) :] -= 12
    if forced:
        logits[VOCABULARY.index(forced if isinstance(forced, bytes) else forced.encode())] = 20
    return logits - np.logaddexp.reduce(logits)


class Toy:
    def __init__(self, bug="", noise=1e-5, logprobs=True, batches=True, caches=True):
        """`noise` is what rounding does to the logits, anew for each way that they are computed."""
        self.bug, self.noise, self.logprobs, self.batches = bug, noise, logprobs, batches
        self.caches = caches
        self.kept, self.flying, self.last, self.aborted = [], [], {}, False
        self.shared_generator, self.blocks = np.random.default_rng(), {}

    def has(self, bug):
        return self.bug == bug

    def context_of(self, prompt, body):
        """What the model sees of a prompt, and how much of it was cached."""
        entries = self.kept if "endless" in self.bug else self.kept[-8:]
        hit, entry = max(((shared_length(each, prompt), each) for each in entries), default=(0, []))
        seen, last = list(prompt), self.last.get("tokens", [])
        if "cache loses a token" in self.bug and 1 < hit < len(prompt):
            del seen[hit - 1]
        if self.has("an endless cache reuses a whole block") and 128 < hit < len(prompt) - 4 and len(entry) >= 256:
            seen[hit:-1] = entry[hit : len(seen) - 1]
        if self.has("a state is not rolled back") and 1 < hit < len(entry) - 12:
            seen[hit:hit] = entry[hit:]
        if self.has("a full block is run twice") and hit == len(prompt) and hit % 128 == 0:
            seen.append(seen[-1])
        if self.has("long prefixes are trimmed wrongly") and 128 < hit < len(prompt):
            del seen[127]
        if self.has("a far fork keeps the old tail") and 512 < hit < len(prompt):
            seen[hit:hit] = entry[hit:]
        if self.has("a short prompt keeps the slot's state") and len(prompt) == 1 and len(last) > 100:
            seen[:0] = last
        if self.has("an aborted stream leaves tokens") and self.aborted:
            seen.insert(-1, "left")
        if self.has("the last reply is cached a token short") and 0 < len(self.last.get("prompt", ())) < hit:
            del seen[hit - 1]
        if self.has("the end token is listed but never run") and "assistant: " + " the old tree" in "".join(prompt):
            seen[-8:-8] = ["gap"] * (hit > len(prompt) // 2)
        if self.has("the key ignores the system message") and len(body.get("messages", ())) == 2:
            seen = self.blocks.setdefault(str(body["messages"][0])[:38], seen) if hit > 6 else seen
            self.blocks[str(body["messages"][0])[:38]] = seen
        if self.has("a block's key ignores its parent") and len(prompt) > 2 * BLOCK:
            parent = self.blocks.setdefault((str(prompt[BLOCK : 2 * BLOCK]), len(self.kept) // 9), prompt[:BLOCK])
            seen[BLOCK:BLOCK] = parent if hit >= BLOCK and parent != prompt[:BLOCK] else []
        return seen, min(hit, len(prompt) - 1)

    def in_batch(self, context, job):
        others = [other for other in self.flying if other is not job]
        if self.has("padding is not masked") and any(len(other["prompt"]) > len(job["prompt"]) for other in others):
            return [*context[:-1], "pad", context[-1]]
        if self.has("a late joiner takes another's position") and job["joined at"] > 1:
            return [*context[:-1], "gap", context[-1]]
        if self.has("blocks are shared before they are computed") and job["hit"] < BLOCK:
            shared = max((shared_length(other["prompt"], job["prompt"]) for other in others), default=0)
            return context[shared // 128 * 128 :]
        if self.has("a long neighbour takes the window") and any(len(other["prompt"]) > 200 for other in others):
            return context[-1:]
        if self.has("the fifth row is another's") and any(other is job for other in self.flying[4:]):
            return others[0]["prompt"]
        if self.has("rows shift when one leaves") and len(others) < job["most others"]:
            return others[0]["prompt"] if others else context
        job["most others"] = max(job["most others"], len(others))
        return context

    def settings_of(self, body, job):
        others = [other["body"] for other in self.flying if other is not job]
        if self.has("the batch shares one sampler") and others:
            return body | {"temperature": self.flying[0]["body"]["temperature"]}
        if self.has("batches are greedy") and others:
            return body | {"temperature": 0}
        if self.has("the batch shares its stop strings"):
            return body | {"stop": [stop for each in (body, *others) for stop in stops_of(each)]}
        if self.has("a joiner's bias goes to the first row") and self.flying[0] is job:
            joiners = [other["body"] for other in self.flying if other["joined at"] > 1]
            return body | {"logit_bias": joiners[0].get("logit_bias", {})} if joiners else body
        if self.has("the batch shares one cut") and others:
            return body | {"top_k": self.flying[0]["body"].get("top_k", len(VOCABULARY))}
        if self.has("top_p is lost in a batch") and others:
            return body | {"top_p": 1}
        if self.has("ignore_eos stays in the slot"):
            self.blocks["ignore_eos"] = body.get("ignore_eos", self.blocks.get("ignore_eos"))
            return body | {"logit_bias": {VOCABULARY.index(b"<end>"): -100}} if self.blocks["ignore_eos"] else body
        if self.has("the last request's stop stays"):
            return {"stop": self.last.get("body", {}).get("stop")} | body
        return {name: value for name, value in body.items() if not self.has(f"{name} is ignored")}

    def choose(self, row, made, settings, generator):
        counted = made + self.last.get("made", []) * self.has("a penalty counts the last reply")
        penalty = settings.get("frequency_penalty", 0) * (-2 if self.has("a penalty is a reward") else 1)
        row = row - penalty * np.bincount(counted, minlength=len(row))
        for id, bias in settings.get("logit_bias", {}).items() if not (made and self.has("a bias acts once")) else ():
            row[int(id)] += bias
        temperature = settings.get("temperature", 1) or self.has("a temperature of 0 means 1")
        if not temperature:
            return int(row.argmax())
        order = np.argsort(-row)
        odds = np.exp((row[order] - row.max()) / temperature)
        kept = odds >= settings.get("min_p", 0) / (9 if self.has("min_p is too lax") else 1)
        kept &= np.cumsum(odds) - odds < settings.get("top_p", 1) * odds.sum()
        kept[settings.get("top_k", len(row)) + self.has("top_k keeps one more") :] = False
        if self.has("the batch shares a generator") and self.flying[1:]:
            generator = self.shared_generator
        return int(generator.choice(order, p=odds * kept / (odds * kept).sum()))

    def generate(self, body):
        """The job, with its ids, their rows and why it ended."""
        text = body.get("prompt") or "".join(f"{each['role']}: {each['content']}\n" for each in body["messages"])
        prompt, made, rows = tokenize(text), [], []
        job = {"body": body, "prompt": prompt, "made": made, "rows": rows, "most others": 0, "finish": "length"}
        job["joined at"] = max((len(other["made"]) for other in self.flying), default=0)
        seen, job["hit"] = self.context_of(prompt, body)
        script = next((script for key, script in SCRIPTS.items() if key in text), [])
        seed = None if self.has("seed is ignored") else 1 if self.has("every seed is the same") else body.get("seed")
        seed = 0 if seed is None and self.has("no seed means 0") else seed
        generator = np.random.default_rng((seed or None) if self.has("a seed of 0 means none") else seed)
        self.flying.append(job)
        for step in range(body["max_tokens"] + self.has("max_tokens is off by one")):
            time.sleep(0.003 * self.batches)  # for others to join
            context = self.in_batch(seen + [VOCABULARY[id].decode(errors="replace") for id in made], job)
            rounding = self.noise * normal(context, job["hit"], len(self.flying), step)
            rows.append(logprobs(context, script[step] if script[step:] else None, rounding))
            job["settings"] = settings = self.settings_of(body, job)
            guessed = self.has("drafts are not verified") and not body.get("logprobs") and step % 3 == 2
            guessed |= self.has("a draft from the prompt is not verified") and "zinc" in text and step % 3 == 2
            made.append(0 if guessed else self.choose(rows[-1], made, settings, generator))
            if VOCABULARY[made[-1]] == b"<end>":
                job["finish"] = "length" if self.has("an end is called length") else "stop"
                break
        self.flying = [other for other in self.flying if other is not job]
        job["tokens"] = prompt + [VOCABULARY[id].decode(errors="replace") for id in made[:-1]]
        self.kept += [job["tokens"]] * self.caches
        self.last, self.aborted = job, False
        return job

    def pieces(self, job, streamed):
        """The text, token by token, up to any stop string."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        broken = streamed and self.has("each token is decoded alone")
        pieces = [decoder.decode(VOCABULARY[id], final=broken).replace("<end>", "") for id in job["made"]]
        stops, text = stops_of(job["settings"]), "".join(pieces)
        if self.has("a stop must lie in one token") or (streamed and self.has("a stream's stop must lie in one token")):
            stops = [stop for stop in stops if any(stop in piece for piece in pieces)]
        end, stop = min(((text.index(stop), stop) for stop in stops if stop in text), default=(len(text), ""))
        if stop and not self.has("a stop is called length"):
            job["finish"] = "stop"
        end += len(stop) if self.has("the stop string is printed") else 0
        if streamed and self.has("a stop's start leaks"):
            end += max(0, len(stop) - 2)
        unflushed = self.has("held text is never flushed")
        unflushed |= self.has("held text is lost at the end token") and job["finish"] == "stop"
        if streamed and unflushed and not stop:
            end -= max((size for each in stops for size in range(len(each)) if text.endswith(each[:size])), default=0)
        starts = np.cumsum([0, *map(len, pieces)])
        if streamed and self.has("the token that holds a stop is lost") and any(stop in piece for piece in pieces):
            end = starts[starts <= end].max()
        if self.has("a stop in the prompt counts") and any(each in "".join(job["prompt"]) for each in stops):
            end = 0
        return [piece[: max(0, end - start)] for piece, start in zip(pieces, starts, strict=False)]

    def deltas(self, pieces, streamed):
        field, calls = "content", 0
        for piece in pieces:
            if piece in ("<think>", "</think>", "</call>"):
                late = streamed and self.has("the end of thinking is missed")
                field = "reasoning_content" if piece == "<think>" or (late and piece == "</think>") else "content"
            elif piece == "<call>":
                field, calls = "arguments", calls + 1
                index = 0 if streamed and self.has("every call has index 0") else calls - 1
                yield {"tool_calls": [{"index": index, "function": {"name": "weather", "arguments": ""}}]}
            elif field != "arguments":
                yield {field: piece}
            elif not (streamed and self.has("a call's last brace is lost") and piece == "}"):
                yield {"tool_calls": [{"index": index, "function": {"arguments": piece}}]}

    def usage(self, job, streamed):
        read = len(job["prompt"]) - job["hit"] * self.has("cached tokens are not counted")
        made = len(job["made"]) - self.has("the count is one short") - (streamed and self.has("a stream miscounts"))
        told = {} if self.caches else {"prompt_tokens_details": {"cached_tokens": 0}}
        return {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made} | told

    def whole(self, job, index):
        message = {"content": "", "reasoning_content": "", "tool_calls": []}
        for delta in self.deltas(self.pieces(job, False), False):
            for call in delta.pop("tool_calls", ()):
                if "name" in call["function"]:
                    message["tool_calls"].append(call)
                message["tool_calls"][-1]["function"]["arguments"] += call["function"]["arguments"]
            message |= {field: message[field] + piece for field, piece in delta.items()}
        choice = {"index": index, "message": message, "text": message["content"], "finish_reason": job["finish"]}
        if self.logprobs and job["body"].get("logprobs"):
            steps = zip(job["made"], job["rows"], strict=True)
            listed = [
                entry(id, row) | {"top_logprobs": [entry(top, row) for top in np.argsort(-row)[:20]]}
                for id, row in steps
            ]
            choice["logprobs"] = {"content": listed}
        return choice

    def stream(self, job, request):
        deltas = list(self.deltas(self.pieces(job, True), True))
        deltas = deltas[:: 1 + self.has("half of each stream is lost")]
        deltas = deltas[: len(deltas) - self.has("the last chunk is lost")]
        deltas = [each for each in deltas if each != {"content": "\n"} or not self.has("blank chunks are dropped")]
        finish = "stop" if self.has("every stream ends with stop") else job["finish"]
        events = [{"choices": [{"delta": delta}]} for delta in deltas]
        if job["body"].get("n") == 2:
            index = 0 if self.has("every choice streams as the first") else 1
            events += [{"choices": [{"delta": delta, "index": index}]} for delta in deltas]
            index = 0 if self.has("every finish has index 0") else index
            events += [{"choices": [{"delta": {}, "index": index, "finish_reason": finish}]}]
        events += [{"choices": [{"delta": {}, "finish_reason": finish}]}, {"usage": self.usage(job, True)}]
        # Whether a client has hung up is a race to see, but only the streams that it abandons ask for no counts.
        self.aborted = "stream_options" not in job["body"]
        wire, request.wfile = request.wfile, io.BytesIO()
        wire.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n: begun\n\n")
        with suppress(ConnectionError):
            request.connection.send("".join(f"data: {json.dumps(event)}\n\n" for event in events).encode())

    def __call__(self, request):
        if not request.path.endswith("completions"):
            return 404, b"{}", {}
        body = json.loads(request.body)
        if self.has("a batch breaks it") and self.flying:
            return 500, b'{"error": "index out of range"}', {}
        job = self.generate(body)
        if body.get("stream"):
            self.stream(job, request)
            return 200, b"", {}
        more = [self.generate(body | {"prompt": "?"} if self.has("later choices lose the prompt") else body)
                for _ in range(body.get("n", 1) - 1)]  # fmt: skip
        choices = [self.whole(each, index) for index, each in enumerate([job, *more])]
        return 200, json.dumps({"choices": choices, "usage": self.usage(job, False)}).encode(), {}


def stops_of(body):
    return [body["stop"]] if isinstance(body.get("stop"), str) else body.get("stop") or []


def entry(id, row):
    return {"id": int(id), "token": VOCABULARY[id].decode(errors="replace"), "logprob": row[id]}
