"""Errors, files, text and facts about this machine, for every other package."""
