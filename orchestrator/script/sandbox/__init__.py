"""Keeps a script's twin, trials and plans from changing the user's files."""
