"""Devices and their kernels. No other folder branches on the kind of device."""

import os

# torch reads these when it is first imported.
# torch-npu without CANN would break `import torch`; npu.py imports it where the failure can be explained.
os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")
os.environ.setdefault("PYTORCH_NPU_ALLOC_CONF", "expandable_segments:True")
