"""What the compact format saves, and what it does to perplexity, on the default cluster."""

import math
from dataclasses import replace

from bench.harness.workload import Prompts
from bench.serving import Serving
from moesaic.cluster.config.schema import DEFAULT_MODEL
from moesaic.cluster.download.model_folder import fetch_model
from moesaic.router.client import Client
from moesaic.workers.exchange.protocol.buffers import reply_rows
from moesaic.workers.exchange.protocol.terms import LinkTerms

TEXTS = 12
PEERS = 2
ROWS = 64


def main() -> None:
    model = fetch_model(DEFAULT_MODEL)
    spec = model.spec
    texts = Prompts(model.folder, seed=0).take(TEXTS)
    exact = LinkTerms("", "bfloat16", spec.moe_layer_count, spec.experts, spec.width, spec.top_k)
    for terms in (exact, replace(exact, format="compact")):
        settings = {"exchange.format": terms.format, "experts.workers": PEERS}
        with Serving(settings=settings) as serving, Client(serving.wait_until_ready().address) as client:
            replies = [client.generate(text, max_tokens=1, prompt_logprobs=0) for text in texts]
        scores = [entry.logprob for reply in replies for entry in reply.prompt_logprobs[1:]]
        # From the payloads' layout, for a token that has an expert on each peer.
        reply_bytes = reply_rows(terms, ROWS, ROWS * spec.top_k // PEERS) * terms.payloads.row_bytes
        moved = terms.payloads.request_bytes(ROWS) + reply_bytes
        print(
            f"{terms.format}: {PEERS * moved // ROWS:,} bytes for a token in a layer;"
            f" perplexity {math.exp(-sum(scores) / len(scores)):.3f} over {len(scores)} tokens"
        )


if __name__ == "__main__":
    main()
