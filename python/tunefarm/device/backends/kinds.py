"""The backends, by the device type that a problem names."""

from tunefarm.device.backends.base import ForkingBackend
from tunefarm.device.backends.cpu import CpuBackend
from tunefarm.device.backends.cuda import CudaBackend

BACKENDS: dict[str, type[ForkingBackend]] = {"cpu": CpuBackend, "cuda": CudaBackend}
