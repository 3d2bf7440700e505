"""The modules that a fork server imports once, so that its workers start with them."""

PLAIN_PRELOAD = ("tunefarm.kernels.workload",)
COMPILER_PRELOAD = (*PLAIN_PRELOAD, "tunefarm.kernels.tir.building")
