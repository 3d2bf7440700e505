"""The HTTP service, and the form in which it and `tunefarm measure` give a trial."""
