"""What an accelerator's worker asks of CUDA or OpenCL. Only that worker, which never forks, starts a driver."""
