"""The problem definition, the trial table, and the pure ask/tell loop that every driver runs."""
