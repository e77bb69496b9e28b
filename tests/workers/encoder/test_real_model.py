"""SmolVLM, a real model, on pictures that are drawn here."""

import pytest
from PIL import Image, ImageDraw, ImageFont

from tests.support.accuracy import folder_or_skip
from tests.support.clusters import bits, start_cluster
from tests.support.images import largest_difference, turn

pytestmark = [pytest.mark.real, pytest.mark.slow]

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="module")
def folder():
    return folder_or_skip(MODEL)


def drawing(color, shape, size=(512, 512)):
    picture = Image.new("RGB", size, "white")
    getattr(ImageDraw.Draw(picture), shape)((130, 130, 380, 380), fill=color)
    return picture


def sign(word):
    picture = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(picture).text((256, 256), word, "black", ImageFont.load_default(110), anchor="mm")
    return picture


def test_it_names_colors_and_shapes_and_reads_words(folder):
    questions = [
        (drawing("red", "ellipse"), "What color is the shape?", "red"),
        (drawing("blue", "ellipse"), "What color is the shape?", "blue"),
        (drawing("green", "ellipse"), "What shape is this?", "circle"),
        (drawing("green", "rectangle"), "What shape is this?", "square"),
        (sign("HELLO"), "What word is written here?", "hello"),
    ]
    with start_cluster(folder, {"encoder.max_image_tokens": 64}) as cluster:

        def ask(picture, question):
            return cluster.client.generate([turn(picture, question)], temperature=0, max_tokens=16, logprobs=1)

        replies = [ask(picture, question) for picture, question, _ in questions]
        print([reply.text for reply in replies])
        assert all(word in reply.text.lower() for (*_, word), reply in zip(questions, replies, strict=True))
        again = ask(*questions[0][:2])
        assert (bits(again), again.usage.cached_tokens, replies[1].usage.cached_tokens) == (bits(replies[0]), 80, 0)


def test_with_tiles_it_matches_transformers_in_float32(folder):
    chat = [turn("Look: ", drawing("red", "ellipse", size=(900, 440)), "What is in the picture?")]
    with start_cluster(folder, {"dtype": "float32", "encoder.max_image_tokens": 320}) as cluster:
        worst = largest_difference(cluster.client, folder, chat, size={"longest_edge": 1024})
    print(f"largest difference in a log-probability: {worst:.1e}")
    assert worst < 1e-3  # its 30 layers differ by 4e-4 on text alone
