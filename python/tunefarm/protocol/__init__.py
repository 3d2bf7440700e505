"""What a host and a device say to each other."""
