"""Seeded, sampled answers from a running cluster under JSON schemas: how many finish, and whether those validate."""

import argparse
import asyncio
import json
import sys
from typing import Any

import jsonschema

from moesaic.router.client import DEFAULT_ADDRESS, FINISH_REASON_STOP, AsyncClient, GenerateReply

ANSWERS = 200
MAX_TOKENS = 160
LEAST_FINISHED = 0.9


def record(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


TEXT = {"type": "string"}
TASKS = {
    "Invent a person.": record(name=TEXT, age={"type": "integer", "minimum": 0, "maximum": 120}, hobby=TEXT),
    "Rate this review: the soup was cold.": record(mood={"enum": ["good", "bad", "mixed"]}, score={"type": "number"}),
    "List some fruits.": {"type": "array", "items": TEXT, "minItems": 2},
    "Schedule a short meeting.": record(
        title=TEXT, day={"type": "string", "format": "date"}, online={"type": "boolean"}
    ),
    "Describe a product.": record(
        code={"type": "string", "pattern": "^[A-Z]{3}-[0-9]{4}$"}, note={"type": ["string", "null"]}
    ),
    "Give a line from one point to another.": record(start={"$ref": "#/$defs/point"}, end={"$ref": "#/$defs/point"})
    | {"$defs": {"point": record(x={"type": "integer"}, y={"type": "integer"})}},
    "Name a shape with its size.": {"anyOf": [record(radius={"type": "number"}), record(side={"type": "number"})]},
    "Give the capital of France and its population.": {"type": "object"},
}


async def ask(address: str) -> list[tuple[GenerateReply, dict[str, Any]]]:
    async def one(seed: int) -> tuple[GenerateReply, dict[str, Any]]:
        question, schema = list(TASKS.items())[seed % len(TASKS)]
        messages = [{"role": "user", "content": f"{question} Answer in JSON."}]
        return await client.generate(
            messages, json_schema=schema, seed=seed, temperature=1, max_tokens=MAX_TOKENS
        ), schema

    async with AsyncClient(address) as client:
        return await asyncio.gather(*map(one, range(ANSWERS)))


def is_valid(text: str, schema: dict[str, Any]) -> bool:
    try:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
    except (ValueError, jsonschema.ValidationError) as error:
        print(f"invalid: {text}: {error}")
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", default=DEFAULT_ADDRESS)
    answers = asyncio.run(ask(parser.parse_args().address))
    finished = [(reply.text, schema) for reply, schema in answers if reply.finish_reason == FINISH_REASON_STOP]
    valid = sum(is_valid(*answer) for answer in finished)
    different = len({text for text, _ in finished})
    print(f"{len(finished)} of {ANSWERS} finished within {MAX_TOKENS} tokens; {valid} validate; {different} differ")
    sys.exit(valid < len(finished) or len(finished) < LEAST_FINISHED * ANSWERS)


if __name__ == "__main__":
    main()
