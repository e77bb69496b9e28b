"""Child processes that do the work whose size a client chooses, under limits of time and memory.

A root process imports the libraries once. For each deployment it forks a template process, which holds the tokenizer.
The template forks the children that do the work, so that replacing one takes milliseconds. Each of these processes ends
when the socket that leads to it is closed.
"""
