"""The device side: the supervisor, core leases, backends and meters."""
