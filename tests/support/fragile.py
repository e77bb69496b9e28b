"""A scripted model that one particular prompt crashes."""

import threading

from tests.support.scripted import Script

POISON = 99


class Fragile(Script):
    def __init__(self, batches):
        super().__init__()
        self._batches = batches
        self.may_run = threading.Event()
        self.may_run.set()

    def run(self, plan):
        self.may_run.wait()
        if POISON in (batch := [prompt.tokens[0] for prompt in self.tracker.prompts(plan)]):
            self._batches.append(batch)
            raise RuntimeError("a crash")
        return super().run(plan)
