"""What each command does, callable from Python. These return results, and leave printing them to `cli`."""
