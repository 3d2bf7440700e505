"""The device server, which offers parts of this machine as devices."""
