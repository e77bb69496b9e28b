"""Where a worker keeps packed weights on disk."""

import hashlib
import logging
from pathlib import Path

from moesaic.protos.version import __version__
from moesaic.workers.experts.disk_cache.files import VERSION
from moesaic.workers.experts.disk_cache.folder import CacheFolder
from moesaic.workers.kernels.interface import Kernels
from moesaic.workers.models.checkpoint.digests import cache_folder
from moesaic.workers.models.model import Model

logger = logging.getLogger(__name__)


def open_place(
    model: Model, kernels: Kernels, setting: str, subfolder: str, subject: str, layout: bytes = b""
) -> CacheFolder | None:
    """`setting` is `experts.disk_cache`. Returns None if there can be no folder, which costs only speed.

    Each checkpoint, release, kernel set and `layout` has a folder of its own. `subject` names the weights in warnings.
    """
    if setting == "off":
        return None
    place = (cache_folder() if setting == "auto" else Path(setting)) / subfolder
    digest = hashlib.sha256(repr((__version__, kernels.name, kernels.dtype, layout)).encode()).hexdigest()
    try:
        if setting == "auto" and not _shares_disk(model, place):  # that disk may be slower, or be memory
            logger.warning(
                "%s will be repacked at every read, since %s is not on the checkpoint's disk. To keep them"
                " packed, set experts.disk_cache to a folder on a fast disk.",
                subject,
                place,
            )
            return None
        return CacheFolder(place / f"{model.fingerprint}-{digest[:16]}.v{VERSION}")
    except OSError as error:
        logger.warning("%s will be repacked at every read: cannot use %s (%s)", subject, place, error.strerror)
        return None


def _shares_disk(model: Model, place: Path) -> bool:
    shard = model.weights.embedding.path
    return next(path for path in (place, *place.parents) if path.exists()).stat().st_dev == shard.stat().st_dev
