"""fastimg against every other loader, and against the machine's limit, in one run. Linux only."""
