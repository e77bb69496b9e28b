"""Images as users send them, through every API."""

import io
import json
import struct
import zlib

import grpc
import openai
import pytest
from PIL import Image
from typer.testing import CliRunner

from moesaic.cluster.batch.runner import run_batch
from moesaic.cluster.batch.sender import Sender
from moesaic.cluster.cli import app
from moesaic.protos import inference_pb2
from moesaic.protos.contracts.image_files import read_picture
from moesaic.protos.errors import InvalidRequestError
from moesaic.protos.inference_pb2_grpc import InferenceStub
from moesaic.protos.process.network import CHANNEL_OPTIONS
from moesaic.router.api.anthropic.conversation import Conversation
from moesaic.router.api.responses.items import chat_messages
from moesaic.router.messages.build_request import build_request
from moesaic.router.messages.checked import checked_for_generating
from moesaic.router.messages.join_replies import join_replies
from moesaic.router.messages.served_models import ServedModel
from tests.support.anthropic_calls import anthropic_client
from tests.support.clusters import bits, start_cluster
from tests.support.images import OPTIONS, PLACEHOLDER, as_base64, data_url, file_of, noise, turn, vision_model

PICTURE = noise(1)
PNG = file_of(PICTURE)
CHAT = [turn("Look: ", PNG, "What is this?")]
GREEDY = {"temperature": 0, "max_tokens": 8}


@pytest.fixture(scope="module")
def cluster():
    with start_cluster(vision_model(), {"router.model_name": "tiny"}) as cluster:
        yield cluster


@pytest.fixture
def stub(cluster):
    with grpc.insecure_channel(cluster.address, CHANNEL_OPTIONS) as channel:
        yield InferenceStub(channel)


def answer(cluster, *pieces):
    return bits(cluster.client.generate([turn(*pieces)], **OPTIONS))


def with_url(url):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


def test_every_api_and_command_gives_the_same_answer(cluster, stub, tmp_path):
    reply = cluster.client.generate([turn(PNG, "What is this?")], **GREEDY)
    wanted = reply.text, reply.usage.prompt_tokens
    assert cluster.client.generate([turn(noise(2), "What is this?")], **GREEDY).text != reply.text
    question = {"type": "text", "text": "What is this?"}

    own = cluster.client.generate([{"role": "user", "content": [{"type": "image", "image": PNG}, question]}], **GREEDY)
    assert (own.text, own.usage.prompt_tokens) == wanted
    request = inference_pb2.GenerateRequest(
        messages=[{"role": "user", "content": "What is this?", "images": [{"data": PNG}]}], sampling=GREEDY
    )
    assert join_replies(list(stub.Generate(request))).text == reply.text
    assert len(stub.Tokenize(request).token_ids) == wanted[1]

    body = {"model": "tiny", "messages": [turn(PNG, "What is this?")], **GREEDY}
    chat = cluster.openai().chat.completions.create(**body)
    assert (chat.choices[0].message.content, chat.usage.prompt_tokens) == wanted

    parts = [{"type": "input_image", "image_url": data_url(PNG), "detail": "auto"}, question | {"type": "input_text"}]
    responses = cluster.openai().responses
    response = responses.create(
        model="tiny", input=[{"role": "user", "content": parts}], temperature=0, max_output_tokens=8
    )
    assert (response.output_text, response.usage.input_tokens) == wanted
    later = responses.create(model="tiny", input="And?", previous_response_id=response.id, max_output_tokens=1)
    assert later.usage.input_tokens_details.cached_tokens >= 64

    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": as_base64(PNG)}}
    messages = anthropic_client(cluster).messages
    asked = {"model": "tiny", "messages": [{"role": "user", "content": [block, question]}]}
    message = messages.create(**asked, max_tokens=8, extra_body={"temperature": 0})
    assert (message.content[0].text, messages.count_tokens(**asked).input_tokens) == wanted

    (tmp_path / "in").write_text(json.dumps({"custom_id": "a", "url": "/v1/chat/completions", "body": body}))
    run_batch(tmp_path / "in", tmp_path / "out", Sender(cluster.url, None, None), 1)
    result = json.loads((tmp_path / "out").read_text())["response"]["body"]
    assert result["choices"][0]["message"]["content"] == reply.text

    (tmp_path / "my picture.png").write_bytes(PNG)
    command = ["generate", "What is this?", "--max-tokens", "8", "--address", cluster.address, "--image"]
    assert CliRunner().invoke(app, [*command, str(tmp_path / "my picture.png")]).stdout == f"{reply.text}\n"
    assert CliRunner().invoke(app, ["generate", "", *command[2:], str(tmp_path / "my picture.png")]).exit_code == 0
    for name, cause in ((str(tmp_path / "none.png"), "No such file"), ("http://127.0.0.1/a.png", "no URL is fetched")):
        assert cause in str(CliRunner().invoke(app, [*command, name]).exception)


def test_a_tool_s_result_may_be_an_image():

    block = {"type": "image", "source": {"type": "base64", "data": as_base64(PNG)}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "a"}, block]}
    output = [{"type": "input_text", "text": "a"}, {"type": "input_image", "image_url": data_url(PNG)}]
    items = [{"type": "function_call", "call_id": "a", "name": "f"}]
    items.append({"type": "function_call_output", "call_id": "a", "output": output})
    for messages in (Conversation("", [{"role": "user", "content": [result]}]).messages, chat_messages("", items)):
        last = build_request(messages, {}).messages[-1]
        assert (last.role, last.content, [(own.data, own.position) for own in last.images]) == ("tool", "a", [(PNG, 1)])


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def test_files_are_read_as_a_viewer_shows_them(cluster):
    grey, palette = PICTURE.convert("L"), PICTURE.quantize(16)
    clear = PICTURE.convert("RGBA")
    clear.paste((9, 9, 9, 0), (0, 0, 10, 20))
    on_white = PICTURE.copy()
    on_white.paste("white", (0, 0, 10, 20))
    keyed = palette.convert("RGB")
    keyed.paste("white", mask=palette.point(lambda index: 255 * (index == 3), "L").convert("L"))
    jpeg = file_of(PICTURE, "JPEG")
    sideways_jpeg = file_of(PICTURE, "JPEG", exif=exif(6))
    cmyk = file_of(PICTURE.convert("CMYK"), "JPEG")

    def decoded(data):
        return Image.open(io.BytesIO(data)).convert("RGB")

    pairs = {
        "turned": (file_of(PICTURE.rotate(90, expand=True), exif=exif(6)), PICTURE),
        "mirrored": (file_of(PICTURE.transpose(Image.Transpose.FLIP_LEFT_RIGHT), exif=exif(2)), PICTURE),
        "a turned JPEG": (sideways_jpeg, decoded(jpeg).rotate(-90, expand=True)),
        "damaged EXIF": (file_of(PICTURE, "JPEG", exif=b"Exif\0\0nonsense"), decoded(jpeg)),
        "CMYK": (cmyk, decoded(cmyk)),
        "alpha": (file_of(clear), on_white),
        "palette": (file_of(palette), palette.convert("RGB")),
        "a transparent colour": (file_of(palette, transparency=3), keyed),
        "grey": (file_of(grey), grey.convert("RGB")),
        "16 bits": (file_of(grey.convert("I").point(lambda value: value * 257).convert("I;16")), grey.convert("RGB")),
        "animated": (file_of(palette, "GIF", save_all=True, append_images=[noise(5)]), palette.convert("RGB")),
        "WebP": (file_of(PICTURE, "WEBP", lossless=True), PICTURE),
    }
    assert [name for name, (data, seen) in pairs.items() if answer(cluster, data) != answer(cluster, seen)] == []


def wide_png(pixels, key):
    """One row with 16 bits for each value. Pillow cannot write that in colour."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    def packed(pixel):
        return struct.pack(f">{len(pixel)}H", *pixel)

    header = struct.pack(">IIBB3x", len(pixels), 1, 16, 2 if len(key) == 3 else 0)
    row = zlib.compress(b"\0" + b"".join(map(packed, pixels)))
    return PNG[:8] + chunk(b"IHDR", header) + chunk(b"tRNS", packed(key)) + chunk(b"IDAT", row) + chunk(b"IEND", b"")


@pytest.mark.parametrize(
    ("key", "other", "seen"),
    [((0,), (100,), (0, 0, 0)), ((1000,), (1001,), (3, 3, 3)), ((4660, 300, 9), (768, 512, 256), (3, 2, 1))],
)
def test_with_16_bits_only_the_transparent_colour_is_white(key, other, seen):
    picture = read_picture(wide_png([key, other], key))
    assert [picture.getpixel((x, 0)) for x in (0, 1)] == [(255, 255, 255), seen]


def test_base64_may_have_any_usual_form(cluster):
    text = as_base64(PNG + b"\0")
    urls = [
        "data:image/jpeg;base64," + text,
        " DATA:;charset=utf-8;BASE64," + "\r\n".join(text[start : start + 76] for start in range(0, len(text), 76)),
        "data:image/png;base64," + text.replace("+", "-").replace("/", "_").rstrip("=") + "\n",
        "data:image/png;base64," + text.replace("+", "%2B").replace("=", "%3D"),
    ]
    assert [bits(cluster.client.generate(with_url(url), **OPTIONS)) for url in urls] == [answer(cluster, PNG)] * 4


def png_claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


REFUSED = {
    "image 2 is damaged: image file is truncated": [turn(PNG, PNG[:-200])],
    "image 1 is damaged": [turn(file_of(noise(1, 200, 200), "JPEG")[:-900])],
    "is a damaged PNG file": [turn(PNG[:8] + bytes(99))],
    "is not an image file": [turn(b"hello")],
    "is empty": [turn(b"")],
    "is a BMP file": [turn(file_of(PICTURE, "BMP"))],
    "is a HEIC file": [turn(b"\0\0\0\x18ftypheic" + bytes(99))],
    "is base64 text": [turn(as_base64(PNG).encode())],
    "6,000 x 5,000 pixels, and the limit for PNG is 25,000,000": [turn(png_claiming(6000, 5000))],
    "far more pixels than the limit": [turn(png_claiming(100_000, 100_000))],
    "at most 200 times": [turn(noise(1, 201, 1))],
    "pixels in its images, and the limit is 200,000,000": [turn(*[png_claiming(5000, 5000)] * 9)],
    "101 images, and the limit is 100": [turn(*[PNG] * 101)],
    "maximum context length is 512": [turn(*[PNG] * 20)],
    "no URL or path is fetched": with_url("http://127.0.0.1:9/cat.png"),
    "is '/etc/hostname', but no URL or path": with_url("/etc/hostname"),
    "AAAA...', but no URL or path": with_url("A" * 200),
    "must have the form data:": with_url("data:image/png,abc"),
    "not valid base64": with_url("data:image/png;base64,b'iVBOR'"),
    "messages[1].content[0].image_url is not": [turn(PNG), *with_url("data:image/png;base64,iVBORw0KGgo!!")],
    "needs a data: URL as the 'url'": with_url(None),
    "needs the bytes of an image file": [{"role": "user", "content": [{"type": "image", "image": "cat.png"}]}],
    "does not show image 1, in a message with the role 'system'": [turn(PNG, role="system"), turn("Hi")],
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_is_a_400_that_names_its_cause(cluster, cause):
    with pytest.raises(openai.BadRequestError) as refusal:
        cluster.openai().chat.completions.create(model="tiny", messages=REFUSED[cause], stream=True)
    assert cause in refusal.value.body["message"]


def test_truncation_and_wrong_positions_are_refused_and_no_fallback_gets_an_image(cluster, stub):
    with pytest.raises(InvalidRequestError, match="truncate_prompt_tokens cannot go with images"):
        cluster.client.generate(CHAT, truncate_prompt_tokens=9)
    request = build_request(CHAT, {})
    assert not checked_for_generating([request], ServedModel("tiny", 271, 512, 1, False)).is_portable
    request.messages[0].images[0].position = 99
    with pytest.raises(grpc.RpcError, match="from 0 to the 19 characters"):
        list(stub.Generate(request))


def test_a_typed_placeholder_is_text(cluster):
    plain, typed = (cluster.client.tokenize([turn(text, PNG, text)]) for text in ("x" * len(PLACEHOLDER), PLACEHOLDER))
    placeholder = cluster.layout.deployment.images.token_id
    assert (len(typed), typed.count(placeholder)) == (len(plain), 35)


def test_a_stream_resumes_only_with_the_image_that_it_began_with(cluster, stub):
    def resumed(chat):
        request = build_request(chat, OPTIONS)
        request.resume.CopyFrom(
            inference_pb2.Resume(token=first.resume_token, answers=[{"token_ids": first.token_ids}])
        )
        return list(stub.Generate(request))

    first, *rest = stub.Generate(build_request(CHAT, OPTIONS))
    assert bits(join_replies(resumed(CHAT))) == bits(join_replies(rest))
    with pytest.raises(grpc.RpcError, match="not those that it began with"):
        resumed([turn("Look: ", noise(2), "What is this?")])
