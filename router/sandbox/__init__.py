"""Child processes that do the work whose size a client chooses, under limits of time and memory.

A root process imports the libraries once. For each deployment it forks a fork server, which holds the tokenizer. That
forks the children that do the work, so replacing one takes milliseconds. Each process ends when its socket is closed.
"""
