"""The known messages, a file for each kind of memory or library."""
