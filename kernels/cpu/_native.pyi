import numpy as np

_Buffer = np.ndarray | bytes | bytearray
_Matrix = tuple[np.ndarray, int, int, int]  # panels, index into TYPES, rows, columns

TYPES: tuple[str, ...]
INSTRUCTION_SETS: tuple[str, ...]
ROW_MULTIPLE: int
CACHE_MULTIPLE: int

def pack(isa: int, threads: int, blocks: _Buffer, matrix: _Matrix, /) -> None: ...
def recoded(isa: int, threads: int, type: int, blocks: _Buffer, grid: _Buffer, /) -> bytes: ...
def read_rows(isa: int, threads: int, matrix: _Matrix, ids: _Buffer, out: _Buffer, /) -> None: ...
def multiply(
    isa: int, threads: int, x: _Buffer, tokens: int, matrices: list[_Matrix], outs: list[np.ndarray], /
) -> None: ...
def attend(
    isa: int, threads: int, q: _Buffer, k: _Buffer, v: _Buffer, out: _Buffer, cos_sin: _Buffer, interleaved: bool,
    keys: _Buffer, values: _Buffer, cache_shape: tuple[int, ...], half: bool,
    tokens: int, head_dim: int, start: int, window: int, scale: float, softcap: float, sinks: _Buffer, /,
) -> None: ...  # fmt: skip
def add_norm(
    isa: int, threads: int, x: _Buffer, weight: _Buffer, eps: float, out: _Buffer,
    branch: _Buffer = ..., total: _Buffer = ..., branch_weight: _Buffer | None = ..., /,
) -> None: ...  # fmt: skip
def gate(isa: int, threads: int, gate: _Buffer, up: _Buffer, out: _Buffer, activation: int, /) -> None: ...
def causal_conv(
    isa: int, threads: int, x: _Buffer, weight: _Buffer, history: _Buffer, out: _Buffer, taps: int, features: int, /
) -> None: ...
def delta_rule(
    isa: int, threads: int, q: _Buffer, k: _Buffer, v: _Buffer, alpha: _Buffer, beta: _Buffer, rate: _Buffer,
    bias: _Buffer, state: _Buffer, out: _Buffer, tokens: int, state_shape: tuple[int, ...], /,
) -> None: ...  # fmt: skip
def sweep(isa: int, threads: int, data: _Buffer, /) -> int: ...
