"""The Session, which takes candidates through building, timing and the log."""
