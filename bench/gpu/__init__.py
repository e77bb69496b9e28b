"""`make gpu-check`: all that only a GPU can show. It needs neither Ray, nor pydantic, nor a download.

Each part also runs on the CPU at toy sizes, which checks the part's own code and measures nothing of use.
"""
