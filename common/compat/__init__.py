"""Names of earlier releases, for programs that were written against them. No current code imports this."""
