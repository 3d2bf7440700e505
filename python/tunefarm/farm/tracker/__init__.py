"""The tracker, which hands devices out to clients."""
