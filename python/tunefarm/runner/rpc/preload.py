"""Imported by the fork server of the RPC workers, so that replacing a killed one costs only a fork."""

from tunefarm.runner.rpc import client  # noqa: F401
from tunefarm.tvm_api import runtime

runtime.load()
