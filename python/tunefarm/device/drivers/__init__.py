"""What is asked of CUDA or OpenCL. A process that forks never starts a driver."""
