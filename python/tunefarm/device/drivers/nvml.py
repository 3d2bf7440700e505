"""What NVML tells of an NVIDIA GPU. Without it, or for another device, nothing is ever seen."""

import contextlib

import pynvml

# Idling, and clocks that the user has set, are no disturbance.
_THROTTLED = (
    pynvml.nvmlClocksThrottleReasonSwPowerCap
    | pynvml.nvmlClocksThrottleReasonHwSlowdown
    | pynvml.nvmlClocksThrottleReasonSwThermalSlowdown
    | pynvml.nvmlClocksThrottleReasonHwThermalSlowdown
    | pynvml.nvmlClocksThrottleReasonHwPowerBrakeSlowdown
)


class Monitor:
    def __init__(self, address: str) -> None:
        self._handle, self.driver_version = None, ""
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            self._handle = pynvml.nvmlDeviceGetHandleByPciBusId(address)
            self.driver_version = pynvml.nvmlSystemGetDriverVersion()

    def is_throttled(self) -> bool:
        with contextlib.suppress(pynvml.NVMLError):
            if self._handle is not None:
                return bool(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(self._handle) & _THROTTLED)
        return False

    def has_other_processes(self) -> bool:
        """By their count, since in a container NVML gives our own under another number."""
        with contextlib.suppress(pynvml.NVMLError):
            if self._handle is not None:
                return len(pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle)) > 1
        return False
