import numpy as np

_Buffer = np.ndarray | bytes | bytearray
_Matrix = tuple[np.ndarray, int, int, int, int]  # panels, index into TYPES, experts, rows, columns
_Run = tuple[np.ndarray, np.ndarray, int, bool, int]  # keys, values, slots, whether they are float16, tokens

class _Call: ...

TYPES: tuple[str, ...]
INSTRUCTION_SETS: tuple[str, ...]
ROW_MULTIPLE: int
CACHE_MULTIPLE: int

def run(*calls: _Call) -> None: ...
def packed_row_bytes(type: int, columns: int, /) -> int: ...
def pack(isa: int, threads: int, blocks: _Buffer, matrix: _Matrix, /) -> _Call: ...
def recode_blocks(isa: int, threads: int, type: int, blocks: _Buffer, grid: _Buffer, out: _Buffer, /) -> _Call: ...
def read_rows(isa: int, threads: int, matrix: _Matrix, ids: _Buffer, out: _Buffer, /) -> _Call: ...
def multiply(
    isa: int, threads: int, x: _Buffer, tokens: int, matrices: tuple[_Matrix, ...], outs: tuple[np.ndarray, ...],
    chosen: _Buffer | None, exact: bool, /,
) -> _Call: ...  # fmt: skip
def attend(
    isa: int, threads: int, q: _Buffer, k: _Buffer, v: _Buffer, out: _Buffer, cos_sin: _Buffer, interleaved: bool,
    runs: tuple[_Run, ...], positions: _Buffer, tokens: int, kv_heads: int, head_dim: int, window: int, scale: float,
    softcap: float, sinks: _Buffer, /,
) -> _Call: ...  # fmt: skip
def add_norm(
    isa: int, threads: int, x: _Buffer, weight: _Buffer, eps: float, out: _Buffer,
    branch: _Buffer = ..., total: _Buffer = ..., branch_weight: _Buffer | None = ..., /,
) -> _Call: ...  # fmt: skip
def gate(isa: int, threads: int, gate: _Buffer, up: _Buffer, out: _Buffer, activation: int, /) -> _Call: ...
def causal_conv(
    isa: int, threads: int, x: _Buffer, weight: _Buffer, history: _Buffer, out: _Buffer, taps: int, features: int, /
) -> _Call: ...
def delta_rule(
    isa: int, threads: int, q: _Buffer, k: _Buffer, v: _Buffer, alpha: _Buffer, beta: _Buffer, rate: _Buffer,
    bias: _Buffer, state: _Buffer, out: _Buffer, tokens: int, state_shape: tuple[int, ...], /,
) -> _Call: ...  # fmt: skip
def sweep(isa: int, threads: int, data: _Buffer, /) -> _Call: ...
