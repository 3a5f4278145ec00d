from . import kernels as kernels
from . import notebook as notebook
from .diagnostics.blame.blame import blame as blame
from .diagnostics.check.check import check as check
from .diagnostics.compare.compare import compare as compare
from .diagnostics.diagnose import diagnose as diagnose
from .diagnostics.doctor.doctor import doctor as doctor
from .diagnostics.inspect import inspect as inspect
from .diagnostics.judge.judge import judge as judge
from .errors import WorkbenchError as WorkbenchError
from .faults.catalogue import FAULTS as FAULTS
from .faults.fault import Fault as Fault
from .measure.evaluation.evaluate import evaluate as evaluate
from .measure.evaluation.validate import validate as validate
from .measure.perplexity import perplexity as perplexity
from .measure.quants.quants import quants as quants
from .measure.speed import benchmark as benchmark
from .measure.sweep import sweep as sweep
from .model import load as load
from .runners.llama_cpp.llama_cpp import llama_cpp as llama_cpp
from .shrink.tiny import tiny as tiny
from .text.tokenizer import load_tokenizer as load_tokenizer

__version__: str
