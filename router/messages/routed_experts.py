"""The shape of a reply's routed experts."""

from collections.abc import Iterator

from moesaic.protos.inference_pb2 import RoutedExperts

_ID_BYTES = 2
_PIECE_BYTES = 1 << 20  # gRPC's clients take messages of 4 MiB by default


def bytes_per_token(experts: RoutedExperts) -> int:
    return experts.layers * experts.top_k * _ID_BYTES


def routed_tokens(experts: RoutedExperts) -> int:
    """How many tokens' experts the message holds."""
    return len(experts.ids) // bytes_per_token(experts)


def in_pieces(experts: RoutedExperts) -> Iterator[RoutedExperts]:
    """The same tokens, in messages of moderate size."""
    ids = experts.ids
    step = _PIECE_BYTES - _PIECE_BYTES % bytes_per_token(experts)
    for start in range(0, len(ids), step):
        yield RoutedExperts(layers=experts.layers, top_k=experts.top_k, ids=ids[start : start + step])
