"""Running a test on several ranks, each in a process of its own."""
