"""Memory that a program allocates: what it holds at first, and what lies round it."""
