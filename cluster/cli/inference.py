"""The commands that send requests."""

import contextlib
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from moesaic.cluster.cli.options import Address, ApiKey, Tls, TlsCa, with_client
from moesaic.cluster.user_io.terminal import say, warn
from moesaic.cluster.user_io.text_files import decode_text, typed_path
from moesaic.protos.errors import InvalidRequestError, MoesaicError
from moesaic.router.client import DEFAULT_ADDRESS, FINISH_REASON_LENGTH, Client, GenerateReply
from moesaic.router.messages.content_parts import image_part
from moesaic.router.messages.request_size import MAX_REQUEST_BYTES

MaxTokens = Annotated[
    int | None, typer.Option(help="The most tokens that the answer may have.", show_default="what the context holds")
]
Temperature = Annotated[float, typer.Option(help="How random the answer is. 0 always takes the likeliest token.")]
Seed = Annotated[int | None, typer.Option(help="The same seed gives the same random answer.")]
Model = Annotated[str, typer.Option(help="A model's name or a deployment's id.", show_default="the first model")]
System = Annotated[str | None, typer.Option(help="A system message to put before the conversation.")]


@with_client
def generate(
    client: Client,
    prompt: Annotated[str, typer.Argument(help="The question, or - to read it from standard input.")],
    max_tokens: MaxTokens = None,
    temperature: Temperature = 0.0,
    seed: Seed = None,
    system: System = None,
    model: Model = "",
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text as it is, without the chat template.")] = False,
    image: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="An image to put before the question. It can be repeated.")
    ] = None,
) -> None:
    """Stream the answer to one prompt."""
    text = decode_text(sys.stdin.buffer.read(), "the prompt") if prompt == "-" else prompt
    decode_text(prompt.encode(errors="surrogateescape"), "the prompt")  # a shell passes on any bytes, so check them
    if not (text or image):
        raise InvalidRequestError("the prompt is empty")
    if raw and (system or image):
        option = "--system" if system else "--image"
        raise InvalidRequestError(f"{option} needs the chat template, which --raw leaves out")
    content = [*(image_part(_read_image(name)) for name in image or ()), {"type": "text", "text": text}]
    as_chat = system or image or (not raw and client.describe(model).has_chat_template)
    request = [*_initial_messages(system), {"role": "user", "content": content}] if as_chat else text
    _print_answer(client.stream(request, max_tokens=max_tokens, temperature=temperature, seed=seed, model=model))


@with_client
def chat(
    client: Client,
    max_tokens: MaxTokens = None,
    temperature: Temperature = 0.0,
    seed: Seed = None,
    system: System = None,
    model: Model = "",
) -> None:
    """Chat with the model in the terminal."""
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives input() line editing and history)
    say(f"Chatting with {client.describe(model).name}. Ctrl-C ends an answer, /clear starts over, Ctrl-D quits.")
    history = _initial_messages(system)
    with contextlib.suppress(EOFError):
        while True:
            line = input("> ").strip()
            if line == "/clear":
                history = _initial_messages(system)
            elif line:
                turn = [*history, {"role": "user", "content": line}]
                try:
                    replies = client.stream(
                        turn, max_tokens=max_tokens, temperature=temperature, seed=seed, model=model
                    )
                    history = [*turn, {"role": "assistant", "content": _print_answer(replies)}]
                except KeyboardInterrupt:
                    continue
                except MoesaicError as error:
                    warn(str(error))
    say("")


def batch(
    source: Annotated[Path, typer.Argument(metavar="IN.jsonl", help="The requests, in OpenAI's batch format.")],
    target: Annotated[
        Path,
        typer.Argument(
            metavar="OUT.jsonl", help="The file for the results. If it has some, the run continues from them."
        ),
    ],
    address: Address = DEFAULT_ADDRESS,
    api_key: ApiKey = None,
    tls: Tls = False,
    tls_ca: TlsCa = None,
    concurrency: Annotated[int, typer.Option(min=1, max=1000, help="How many requests to send at once.")] = 128,
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit with status 1 if any line fails, not only if all do.")
    ] = False,
) -> None:
    """Answer a file of requests."""
    from moesaic.cluster.batch.runner import run_batch
    from moesaic.cluster.batch.sender import Sender

    with Client(address, api_key=api_key, tls=tls_ca or tls) as client:
        port = client.describe().http_port  # which also finds a router that answers
        url = f"{'https' if tls or tls_ca else 'http'}://{client.address.rpartition(':')[0]}:{port}"
    run_batch(source, target, Sender(url, api_key, tls_ca), concurrency, strict)


def _read_image(name: str) -> bytes:
    if "://" in name:
        raise InvalidRequestError(f"--image takes a file, and no URL is fetched: download {name} first")
    try:
        with typed_path(name).open("rb") as file:
            data = file.read(MAX_REQUEST_BYTES + 1)
    except OSError as error:
        raise InvalidRequestError(f"cannot read the image {name}: {error.strerror}") from None
    if len(data) > MAX_REQUEST_BYTES:
        raise InvalidRequestError(f"the image {name} is larger than a request's limit of {MAX_REQUEST_BYTES:,} bytes")
    return data


def _initial_messages(system: str | None) -> list[dict[str, Any]]:
    return [{"role": "system", "content": system}] if system else []


def _print_answer(replies: Iterable[GenerateReply]) -> str:
    """Print an answer as it comes, with any reasoning on standard error, and return its text."""
    texts = []
    reply = GenerateReply()
    try:
        for reply in replies:
            print(reply.reasoning, end="", file=sys.stderr, flush=True)
            print(reply.text, end="", flush=True)
            texts.append(reply.text)
    finally:
        if texts:
            say("")
    if reply.finish_reason == FINISH_REASON_LENGTH:
        warn(f"the answer was cut at its limit of {reply.usage.completion_tokens} tokens")
    return "".join(texts)
