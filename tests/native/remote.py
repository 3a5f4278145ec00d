"""The C extension in another process, so that this one's tests can run a build for another processor.

As a script it is that process, and needs only the standard library. Each call's buffers travel there and back.
"""

import pickle
import subprocess
import sys
from functools import partial


def buffers(value):
    if isinstance(value, tuple):
        return [found for item in value for found in buffers(item)]
    return [value] if isinstance(value, bytearray) or hasattr(value, "tobytes") else []


def plain(value):
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    return bytearray(value.tobytes()) if hasattr(value, "tobytes") else value


class Remote:
    def __init__(self, command):
        self.process = subprocess.Popen([*command, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        vars(self).update(pickle.load(self.process.stdout))

    def ask(self, name, *arguments):
        pickle.dump((name, plain(arguments)), self.process.stdin)
        self.process.stdin.flush()
        if isinstance(answer := pickle.load(self.process.stdout), Exception):
            raise answer
        return answer

    def packed_row_bytes(self, *arguments):
        return self.ask("packed_row_bytes", *arguments)

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return partial(lambda *call: call, name)

    def run(self, *calls):
        for call in calls:
            for mine, theirs in zip(buffers(call), self.ask(*call), strict=True):
                if bytes(mine) != theirs:
                    memoryview(mine).cast("B")[:] = theirs


def serve():
    import _native

    answer = {name: value for name, value in vars(_native).items() if name.isupper()}
    while pickle.dump(answer, sys.stdout.buffer) or sys.stdout.flush() or sys.stdin.buffer.peek():
        name, arguments = pickle.load(sys.stdin.buffer)
        try:
            if not isinstance(answer := getattr(_native, name)(*arguments), int):
                _native.run(answer)
                answer = buffers(arguments)
        except ValueError as error:
            answer = error


if __name__ == "__main__":
    serve()
