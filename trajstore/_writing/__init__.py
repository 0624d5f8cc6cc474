"""Writing episodes: appends, the step writer, commits and maintenance."""
