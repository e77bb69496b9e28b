"""What a router has measured of one worker's speed."""

_SMOOTHING = 0.05
_PREFILL_TOKENS = 64  # in a step that is mostly a prompt's
_GUESSED_SHARE = 0.1  # of a decode step, for one more sequence in it, until steps of several sizes have been seen
_GUESS_WEIGHT = 0.5  # as a variance of those sizes
_PASS_OVER_DECAY = 0.98


class WorkerSpeed:
    """Running means of a worker's steps, which include its exchanges with the experts, and of the link to it."""

    def __init__(self) -> None:
        self.prompt_token_s = 0.0  # each is 0 until it has been measured
        self.round_trip_s = 0.0
        self._step_s = 0.0  # these four fit a line through the decode steps' sizes and times
        self._sequences = 0.0
        self._variance = 0.0
        self._covariance = 0.0

    def decode_step_s(self, sequences: int) -> float:
        """The expected time of a decode step with this many sequences, or 0 until a step has been measured."""
        guess_s = _GUESSED_SHARE * self._step_s / (1 + _GUESSED_SHARE * self._sequences)
        sequence_s = max(self._covariance + _GUESS_WEIGHT * guess_s, 0) / (self._variance + _GUESS_WEIGHT)
        in_proportion_s = self._step_s * min(sequences / max(self._sequences, 1), 1)
        return max(self._step_s + sequence_s * (sequences - self._sequences), in_proportion_s)

    def note_step(self, tokens: int, sequences: int, seconds: float, token_budget: int = 512) -> None:
        sequences = max(sequences, 1)  # a report no longer counts those that the step has ended
        if tokens - sequences >= min(_PREFILL_TOKENS, token_budget / 2):
            self.prompt_token_s = _smoothed(self.prompt_token_s, seconds / tokens)
            return
        self._sequences = _smoothed(self._sequences, sequences)
        self._step_s = _smoothed(self._step_s, seconds)
        deviation = sequences - self._sequences
        self._variance += _SMOOTHING * (deviation**2 - self._variance)
        self._covariance += _SMOOTHING * (deviation * (seconds - self._step_s) - self._covariance)

    def note_round_trip(self, seconds: float) -> None:
        self.round_trip_s = _smoothed(self.round_trip_s, seconds)

    def pass_over(self) -> None:
        """Lower the estimates of an idle worker that lost to a busy one, so that it is tried and measured again."""
        self._step_s *= _PASS_OVER_DECAY
        self.prompt_token_s *= _PASS_OVER_DECAY


def _smoothed(mean: float, value: float) -> float:
    return mean + _SMOOTHING * (value - mean) if mean else value
