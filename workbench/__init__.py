"""Find out why a GGUF language model prints gibberish, and show a reviewer."""

import lazy_loader

from workbench import kernels

__version__ = "0.1.0"

# __init__.pyi lists the names. Each is imported on first use, so that reading a header does not wait for PyTorch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# Hugging Face owns the import name `kernels`, so that folder can have no __init__.py, and gets its names here.
_KERNELS = {
    "select": ["Backend", "CpuBackend", "TritonBackend", "triton_source"],
    "quantized": ["Quant", "QuantizedTensor"],
}
_find, _list, _ = lazy_loader.attach(kernels.__name__, submod_attrs=_KERNELS)
vars(kernels).update(__getattr__=_find, __dir__=_list, __doc__="The back ends and their operations.")
