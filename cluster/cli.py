"""The `moesaic` command."""

import contextlib
import json
import os
import shlex
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

import typer
from google.protobuf.json_format import MessageToDict

from moesaic.cluster.terminal import (
    describe_scaling,
    describe_status,
    describe_unsettled,
    describe_workers,
    invocation,
    say,
    warn,
)
from moesaic.protos.errors import InvalidRequestError, MoesaicError, UnavailableError
from moesaic.protos.version import __version__
from moesaic.router.client import DEFAULT_ADDRESS, FINISH_REASON_LENGTH, Client, GenerateReply

_STOP_TIMEOUT_S = 60

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

Address = Annotated[str, typer.Option(metavar="HOST:PORT", help="The router's gRPC address.")]
ApiKey = Annotated[str | None, typer.Option(envvar="MOESAIC_API_KEY", help="Needed if the cluster has keys.")]
Tls = Annotated[bool, typer.Option("--tls", help="Connect with TLS.")]
TlsCa = Annotated[Path | None, typer.Option(metavar="FILE", help="Connect with TLS, and trust these certificates.")]
MaxTokens = Annotated[int | None, typer.Option(help="The answer's most tokens.", show_default="what the context holds")]
Temperature = Annotated[float, typer.Option(help="0 always takes the likeliest token.")]
Seed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.")]
Size = Annotated[int | None, typer.Option(metavar="N", min=0, max=1024, help="A number of workers.")]
System = Annotated[str | None, typer.Option(help="A system message.")]


def _print_version(asked: bool) -> None:
    if asked:
        say(f"moesaic {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Serve mixture-of-experts language models from a Ray cluster."""


@app.command()
def serve(
    model: Annotated[str | None, typer.Argument(help="A Hugging Face id or a folder.", show_default="Granite")] = None,
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="A YAML config.")] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key, as in experts.workers=3.")
    ] = None,
    ray_address: Annotated[
        str | None, typer.Option(metavar="ADDR", help="Join this Ray cluster instead of starting a private one.")
    ] = None,
    detach: Annotated[bool, typer.Option("--detach", help="Return once it serves, and leave it running.")] = False,
) -> None:
    """Start a cluster, and serve a model until stopped."""
    # Imported here, so that the other commands start quickly.
    from moesaic.cluster import serve as cluster
    from moesaic.cluster.config_loader import load_config
    from moesaic.cluster.detach import is_detached, run_detached, signal_ready

    loaded = load_config(config, [*(settings or ()), *([f"model={model}"] if model else ())])
    if detach:
        raise typer.Exit(run_detached([argument for argument in sys.argv[1:] if argument != "--detach"]))
    cluster.serve(loaded, ray_address, is_detached(), signal_ready)


@app.command()
def convert(
    model: Annotated[str, typer.Argument(help="A Hugging Face id or a folder.")],
    target: Annotated[Path, typer.Argument(metavar="OUT", help="A new folder.")],
    quantization: Annotated[Literal["int8", "int4"], typer.Option(case_sensitive=False, help="For the experts.")],
    group_size: Annotated[
        int | None, typer.Option(min=1, help="Weights that share a scale.", show_default="128 for int8, 32 for int4")
    ] = None,
    skip_layers: Annotated[str, typer.Option(metavar="LIST", help="Layers to leave as they are, as in 0,22-23.")] = "",
    calibration: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="For int4: text like your traffic.", show_default="Python's manual"),
    ] = None,
    calibration_tokens: Annotated[int, typer.Option(min=1, help="How much of that text to use.")] = 16_384,
) -> None:
    """Copy a checkpoint with its experts quantized."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    from moesaic.cluster.convert import Options, convert

    convert(model, target, Options(int(quantization[-1]), group_size, skip_layers, calibration, calibration_tokens))
    say(f"Wrote {target}. Serve it with: {invocation()} serve {shlex.quote(str(target))}")


@app.command()
def generate(
    prompt: Annotated[str, typer.Argument(help="The question, or - to read it from standard input.")],
    address: Address = DEFAULT_ADDRESS,
    api_key: ApiKey = None,
    tls: Tls = False,
    tls_ca: TlsCa = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = 0.0,
    seed: Seed = None,
    system: System = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text as it is, without the chat template.")] = False,
) -> None:
    """Stream the answer to one prompt."""
    text = sys.stdin.read() if prompt == "-" else prompt
    if not text:
        raise InvalidRequestError("the prompt is empty")
    if raw and system:
        raise InvalidRequestError("--system needs the chat template, which --raw leaves out")
    with Client(address, api_key=api_key, tls=tls_ca or tls) as client:
        as_chat = system or (not raw and client.describe().has_chat_template)
        request = [*_opening(system), {"role": "user", "content": text}] if as_chat else text
        _show(client.stream(request, max_tokens=max_tokens, temperature=temperature, seed=seed))


@app.command()
def chat(
    address: Address = DEFAULT_ADDRESS,
    api_key: ApiKey = None,
    tls: Tls = False,
    tls_ca: TlsCa = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = 0.0,
    seed: Seed = None,
    system: System = None,
) -> None:
    """Hold a conversation."""
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives input() line editing and history)
    with Client(address, api_key=api_key, tls=tls_ca or tls) as client:
        say(f"Chatting with {client.describe().name}. Ctrl-C ends an answer, /clear forgets, Ctrl-D leaves.")
        history = _opening(system)
        while (line := _ask()) is not None:
            if line == "/clear":
                history = _opening(system)
            elif line:
                turn = [*history, {"role": "user", "content": line}]
                try:
                    answer = _show(client.stream(turn, max_tokens=max_tokens, temperature=temperature, seed=seed))
                except KeyboardInterrupt:
                    continue
                except MoesaicError as error:
                    warn(str(error))
                else:
                    history = [*turn, {"role": "assistant", "content": answer}]


@app.command()
def batch(
    source: Annotated[Path, typer.Argument(metavar="IN.jsonl", help="Requests, in OpenAI's batch format.")],
    target: Annotated[Path, typer.Argument(metavar="OUT.jsonl", help="Results. A run resumes where it finds some.")],
    address: Address = DEFAULT_ADDRESS,
    api_key: ApiKey = None,
    tls: Tls = False,
    tls_ca: TlsCa = None,
    concurrency: Annotated[int, typer.Option(min=1, max=1000, help="Requests in flight.")] = 128,
) -> None:
    """Answer a file of requests."""
    from moesaic.cluster.batch import Sender, run_batch

    with Client(address, api_key=api_key, tls=tls_ca or tls) as client:
        url = f"{'https' if tls or tls_ca else 'http'}://{address.rpartition(':')[0]}:{client.describe().http_port}"
    run_batch(source, target, Sender(url, api_key, tls_ca), concurrency)


@app.command()
def status(
    address: Address = DEFAULT_ADDRESS,
    api_key: ApiKey = None,
    tls: Tls = False,
    tls_ca: TlsCa = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show a cluster's workers and load."""
    with Client(address, api_key=api_key, tls=tls_ca or tls) as client:
        reply = client.status()
    fields = MessageToDict(reply, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)
    say(json.dumps(fields, indent=2) if as_json else describe_status(reply))


@app.command()
def trace(
    target: Annotated[Path, typer.Argument(metavar="OUT.json", help="Where to write it.")] = Path("moesaic-trace.json"),
    address: Address = DEFAULT_ADDRESS,
    api_key: ApiKey = None,
    tls: Tls = False,
    tls_ca: TlsCa = None,
    steps: Annotated[int, typer.Option(help="Of each attention worker.")] = 3,
    wait_s: Annotated[float, typer.Option(help="How long to wait for them.")] = 10,
) -> None:
    """Record a few steps as a timeline across the workers."""
    with Client(address, api_key=api_key, tls=tls_ca or tls) as client:
        timeline = client.trace(steps, wait_s)
    try:
        target.write_text(timeline)
    except OSError as error:
        raise MoesaicError(f"cannot write to {target}: {error.strerror}") from None
    say(f"Wrote {target}. Open it at https://ui.perfetto.dev")


@app.command()
def scale(
    attention: Size = None,
    experts: Size = None,
    address: Address = DEFAULT_ADDRESS,
    api_key: ApiKey = None,
    tls: Tls = False,
    tls_ca: TlsCa = None,
    wait: Annotated[bool, typer.Option(help="Return only once the pools have those sizes.")] = True,
) -> None:
    """Resize either pool while it serves."""
    with Client(address, api_key=api_key, tls=tls_ca or tls) as client:
        client.scale(attention=attention, experts=experts)
        shown = None
        while wait and (unsettled := describe_unsettled(reply := client.status())):
            if unsettled != shown:
                say(shown := unsettled)
            time.sleep(0.2)
    say(describe_workers(reply.workers) if wait else "The controller has the order.")


@app.command()
def autoscale(
    paused: Annotated[bool | None, typer.Option("--pause/--resume", help="Paused, it leaves the sizes alone.")] = None,
    attention_min: Size = None,
    attention_max: Size = None,
    attention_standby: Size = None,
    experts_min: Size = None,
    experts_max: Size = None,
    address: Address = DEFAULT_ADDRESS,
    api_key: ApiKey = None,
    tls: Tls = False,
    tls_ca: TlsCa = None,
) -> None:
    """Change the autoscaler's bounds or pause it, and show its decisions."""
    with Client(address, api_key=api_key, tls=tls_ca or tls) as client:
        client.autoscale(
            paused=paused,
            attention_min=attention_min,
            attention_max=attention_max,
            attention_standby=attention_standby,
            experts_min=experts_min,
            experts_max=experts_max,
        )
        say(describe_scaling(client.status().scaling))


@app.command()
def stop(address: Address = DEFAULT_ADDRESS, api_key: ApiKey = None, tls: Tls = False, tls_ca: TlsCa = None) -> None:
    """Let open streams finish, shut the cluster down, and wait until its ports are closed."""
    with Client(address, api_key=api_key, tls=tls_ca or tls) as client:
        client.stop()
        deadline_s = time.monotonic() + _STOP_TIMEOUT_S
        with contextlib.suppress(MoesaicError):
            while time.monotonic() < deadline_s:
                if client.status().draining:
                    deadline_s = time.monotonic() + _STOP_TIMEOUT_S
                time.sleep(0.1)
    if time.monotonic() >= deadline_s:
        raise UnavailableError(f"the cluster at {address} still runs {_STOP_TIMEOUT_S} s after it was told to stop")
    say("Stopped.")


def _opening(system: str | None) -> list[dict[str, str]]:
    return [{"role": "system", "content": system}] if system else []


def _ask() -> str | None:
    try:
        return input("> ").strip()
    except EOFError:
        say("")
        return None


def _show(replies: Iterable[GenerateReply]) -> str:
    """Print an answer as it comes, with any thoughts on standard error, and return its text."""
    texts, reply = [], GenerateReply()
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


def main() -> None:
    try:
        app(prog_name="moesaic")
    except MoesaicError as error:
        sys.exit(f"error: {error}")
