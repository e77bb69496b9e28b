"""Random JSON schemas with values that fit them, and random ways to write a value."""

import json

LETTERS = 'ab/"\\\n\t\x7f é猫🦊\u2028'
NAMES = ["a", "ab", "path", "é", 'q"', "a/b", "", "🦊"]
PATTERNS = {
    r"^[A-Z]{2}-\d+$": ["AB-1", "XY-204"],
    r"^caf.$": ["café", "caf🦊", 'caf"'],
    r"é|^x/": ["un café noir", "x/y"],
    r"^(a|[^a-z ]+)?$": ["", "a", "猫/\\🦊"],
    r"^[😀-🦊]\S*?$": ["😀", "🤖é", "🦊"],
    r"^(?=.*\d)\w+$": ["a1"],
}
FORMATS = {"date": "2028-02-29", "date-time": "2026-01-31T23:59:00.5+01:00", "uri": "https://a.b/c", "mine": "x"}
NUMBERS = [-2500, -1.5, -1e-07, 0, 1e-05, 0.25, 1, 7, 12.5, 300, 2.5e21]


def random_text(chooser):
    return "".join(chooser.choices(LETTERS, k=chooser.randrange(4)))


def random_object(chooser, definitions, depth=2):
    """A schema, and a value that is valid under it. What the schema refers to is added to `definitions`."""
    members = {
        name: random_case(chooser, definitions, depth - 1) for name in chooser.sample(NAMES, chooser.randrange(5))
    }
    value = {name: own for name, (_, own) in members.items() if chooser.random() < 0.8}
    schema = {
        "type": "object",
        "properties": {name: own for name, (own, _) in members.items()},
        "required": [name for name in value if chooser.random() < 0.5],
    }
    match chooser.randrange(6):
        case 0:
            value |= {"pat": [None, {"x": 1.5}], "paths": True}
        case 1:
            schema["additionalProperties"], value["more"] = random_case(chooser, definitions, 0)
        case 2:
            schema |= {"patternProperties": {"^x-": {"type": "integer"}}, "additionalProperties": False}
            value["x-é"] = 3
        case _:
            schema["additionalProperties"] = False
    if chooser.random() < 0.3:
        schema |= {"minProperties": chooser.randint(0, len(value)), "maxProperties": len(value) + chooser.randrange(2)}
    return schema, value


def random_case(chooser, definitions, depth):
    def inner():
        return random_case(chooser, definitions, depth - 1)

    match chooser.randrange(14 if depth > 0 else 7):
        case 0:
            return {"type": ["string", "null"]}, chooser.choice([None, random_text(chooser)])
        case 1:
            text = random_text(chooser)
            return {"type": "string", "minLength": len(text), "maxLength": len(text) + chooser.randrange(2)}, text
        case 2:
            pattern = chooser.choice(list(PATTERNS))
            lengths = chooser.choice([{}, {"maxLength": 12}])
            return {"type": "string", "pattern": pattern} | lengths, chooser.choice(PATTERNS[pattern])
        case 3:
            name = chooser.choice(list(FORMATS))
            return {"type": "string", "format": name}, FORMATS[name]
        case 4:
            values = [random_text(chooser), chooser.choice(NUMBERS), None, True, [1, "é"], {"x": 1, "é": []}]
            return {"enum": values}, chooser.choice(values)
        case 5:
            low, value, high = sorted(chooser.sample(NUMBERS[:-1], 3))
            bounds = chooser.choice([{}, {"minimum": low}, {"exclusiveMinimum": low, "maximum": high}])
            return {"type": "integer" if isinstance(value, int) else "number"} | bounds, value
        case 6:
            return chooser.choice([{}, True, {"type": "boolean"}]), chooser.random() < 0.5
        case 7:
            (schema, value), count = inner(), chooser.randrange(4)
            bounds = chooser.choice([{}, {"minItems": count}, {"maxItems": count}])
            return {"type": "array", "items": schema} | bounds, [value] * count
        case 8:
            schemas, values = zip(inner(), inner(), strict=True)
            return {"type": "array", "prefixItems": list(schemas), "items": False}, list(values[: chooser.randrange(3)])
        case 9:
            schemas, values = zip(inner(), inner(), strict=True)
            return {"anyOf": list(schemas)}, chooser.choice(values)
        case 10:
            schema, value = inner()
            definitions[name := f"d{len(definitions)}"] = schema
            return {"$ref": f"#/$defs/{name}"}, value
        case 11:
            (first, one), (second, other) = inner(), inner()
            halves = [{"properties": {"a": first}, "required": ["b"]}, {"properties": {"b": second}}]
            return {"type": "object", "allOf": halves}, {"a": one, "b": other}
    return random_object(chooser, definitions, depth)


def random_parameters(chooser):
    definitions = {}
    schema, value = random_object(chooser, definitions, depth=3)
    return schema | {"$defs": definitions}, value


def random_spelling(chooser, value):
    """As JSON, with any order of keys, any spacing and any escapes."""

    def spaced(text):
        before, after = chooser.choices(["", "", " ", "\n    ", "\t", "\r\n"], k=2)
        return before + text + after

    def letter(own):
        units = own.encode("utf-16-be").hex()
        units = chooser.choice([units, units.upper()])
        escaped = "".join(f"\\u{units[start : start + 4]}" for start in range(0, len(units), 4))
        plain = json.dumps(own, ensure_ascii=False)[1:-1]
        return chooser.choice([escaped, plain, plain.replace("/", "\\/")])

    def spell(value):
        if isinstance(value, str):
            return f'"{"".join(map(letter, value))}"'
        if isinstance(value, list):
            return f"[{','.join(spaced(spell(item)) for item in value) or spaced('')}]"
        if isinstance(value, dict):
            members = [f"{spaced(spell(key))}:{spaced(spell(own))}" for key, own in value.items()]
            return f"{{{','.join(chooser.sample(members, len(members))) or spaced('')}}}"
        return json.dumps(value)

    return spell(value)
