"""Reading and making step plans."""

from moesaic.workers.attention.scheduling.step import StepPlan


class PromptTracker:
    """Remembers the running sequences' prompts from plan to plan, as any runner must."""

    def __init__(self):
        self._sequences = {}

    def prompts(self, plan):
        """For each chunk."""
        self._sequences |= plan.sequences
        return [self._sequences[chunk.sequence_id].prompt for chunk in plan.chunks]


def plan_of(spans):
    """A plan for (sequence, start, end) triples. The sequences are new to its runner, and have no blocks."""
    plan = StepPlan()
    for sequence_id, (sequence, start, end) in enumerate(spans):
        sequence.id, sequence.computed = sequence_id, start
        sequence.introduce(plan)
        sequence.add_chunk(plan, end)
    return plan
