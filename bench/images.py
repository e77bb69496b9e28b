"""The time to a first token with an image on SmolVLM: for a new picture, and for one that comes again."""

import argparse
import io
import random
import statistics
import time

from PIL import Image

from bench.serving import Serving
from moesaic.cluster.download.model_folder import fetch_model
from moesaic.router.client import Client

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SIZE = 640, 480


def _picture(seed: int) -> bytes:
    file = io.BytesIO()
    Image.frombytes("RGB", SIZE, random.Random(seed).randbytes(3 * SIZE[0] * SIZE[1])).save(file, "PNG")
    return file.getvalue()


def _ask(client: Client, picture: bytes) -> tuple[float, int]:
    """The seconds until the first token, and the prompt's tokens."""
    content = [{"type": "image", "image": picture}, {"type": "text", "text": "What is in the picture?"}]
    started_s = time.perf_counter()
    reply = client.generate([{"role": "user", "content": content}], max_tokens=1, temperature=0)
    return time.perf_counter() - started_s, reply.usage.prompt_tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--max-image-tokens", type=int, nargs="+", default=[4096, 64])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    folder = fetch_model(arguments.model).folder
    print("| `encoder.max_image_tokens` | prompt tokens | a new picture, s | the same again, s |\n" + "|---" * 4 + "|")
    for most in arguments.max_image_tokens:
        with (
            Serving(str(folder), settings={"encoder.max_image_tokens": most}) as serving,
            Client(serving.wait_until_ready().address) as client,
        ):
            turns = [(_ask(client, own), _ask(client, own)) for own in map(_picture, range(arguments.repeats))]
        new_s = statistics.median(seconds for (seconds, _), _ in turns)
        again_s = statistics.median(seconds for _, (seconds, _) in turns)
        (_, tokens), _ = turns[0]
        print(f"| {most} | {tokens} | {new_s:.1f} | {again_s:.2f} |", flush=True)


if __name__ == "__main__":
    main()
