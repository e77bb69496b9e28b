"""Remembering across restarts which experts are popular. The file is only a hint, and is safe to delete."""

import contextlib
import fcntl
import json
import logging
import threading
from collections.abc import Collection

import numpy as np

from moesaic.workers.experts.store.eviction import ExpertKey, Scores
from moesaic.workers.models.checkpoint.digests import cache_folder
from moesaic.workers.models.model import Model

logger = logging.getLogger(__name__)

VERSION = 1
_SAVE_INTERVAL_S = 5.0


class PopularityFile:
    """The experts' scores, kept in a file. A node's workers share it, and each writes the scores of its own experts."""

    def __init__(self, model: Model, held: Collection[ExpertKey]) -> None:
        """Read `scores`, and save them at intervals until `close`."""
        self._paths = [cache_folder() / "hot-experts" / f"{name}.v{VERSION}.json" for name in model.popularity_names]
        self.path = self._paths[0]
        self._shape = model.spec.moe_layer_count, model.spec.experts
        self.held = frozenset(held)
        self.scores = self._read()
        self._closed = threading.Event()
        self._saver = threading.Thread(
            target=self._keep_saving, args=(self.scores.copy(),), name="save popularity", daemon=True
        )
        self._saver.start()

    def close(self) -> None:
        self._closed.set()
        self._saver.join(_SAVE_INTERVAL_S)  # a frozen worker may hold the lock

    def _read(self) -> Scores:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            path = next((path for path in self._paths if path.exists()), self.path)
            scores = np.array(json.loads(path.read_bytes())["scores"], np.float64)
            if scores.shape == self._shape and ((scores >= 0) & (scores < np.inf)).all():
                return scores
        return np.zeros(self._shape)

    def _keep_saving(self, saved: Scores) -> None:
        closed = False
        while not closed:
            closed = self._closed.wait(_SAVE_INTERVAL_S)
            if not np.array_equal(saved, self.scores):
                saved = self.scores.copy()
                try:
                    self._write(saved)
                except OSError as error:
                    logger.warning("Popular experts will not be remembered: cannot write %s (%s)", self.path, error)
                    return

    def _write(self, scores: Scores) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            merged = self._read()
            for key in self.held:
                merged[key] = scores[key]
            draft = self.path.with_suffix(".draft")
            draft.write_text(json.dumps({"version": VERSION, "scores": merged.round(3).tolist()}))
            draft.replace(self.path)
