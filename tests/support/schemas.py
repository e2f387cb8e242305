"""Fifty varied JSON schemas that Headrace enforces.

Most strings and arrays are bounded, so that even a small model soon finishes its reply.
"""

INTEGER = {"type": "integer"}
NUMBER = {"type": "number"}
BOOLEAN = {"type": "boolean"}
NULL = {"type": "null"}


def text(most=24, **keywords):
    return {"type": "string", "maxLength": most, **keywords}


def formatted(name, **keywords):
    return {"type": "string", "format": name, **keywords}


def matching(pattern, **keywords):
    return {"type": "string", "pattern": pattern, **keywords}


def between(least, most, kind="integer", **keywords):
    return {"type": kind, "minimum": least, "maximum": most, **keywords}


def array(items, most=3, **keywords):
    return {"type": "array", "items": items, "maxItems": most, **keywords}


def record(properties, optional=(), **keywords):
    required = [name for name in properties if name not in optional]
    return {"type": "object", "properties": properties, "required": required, **keywords}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


SCHEMAS = [
    # Scalars and bounds
    BOOLEAN,
    between(7, 40, multipleOf=7),
    {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1},
    record({"celsius": between(-89.2, 56.7, "number"), "step": between(0, 9, multipleOf=3)}),
    record({"count": INTEGER, "ratio": NUMBER, "debt": {"type": "integer", "maximum": -1}}),
    record(
        {"stars": between(0, 5, "number", multipleOf=0.5), "port": INTEGER | {"format": "uint16"}}
    ),
    text(12, minLength=3),
    record({"value": {"type": ["integer", "boolean", "null"]}}),
    # Enums and constants
    {"enum": ["up", "down"]},
    {"enum": [1, 2.5, None, True, "one", [1, 2], {"a": "b"}]},
    record({"version": {"const": 2}, "quote": {"enum": ['say "hi"', "a\\b", "line\nbreak"]}}),
    {"type": "array", "items": {"enum": ["red", "green", "blue"]}, "uniqueItems": True},
    # Patterns
    matching("^[a-z]+$", maxLength=4),
    record({"phone": matching(r"^\+\d{1,3} \d{3}-\d{4}$"), "zip": matching(r"^\d{5}(-\d{4})?$")}),
    record({"colour": matching("^#[0-9a-f]{6}$"), "semver": matching(r"^\d\.\d{1,2}\.\d{1,2}$")}),
    record({"file": matching(r"^\w{1,12}\.(py|rs|md)$"), "tag": matching(r"^[^\[\]]{1,10}$")}),
    # Formats
    record({"born": formatted("date"), "alarm": formatted("time")}),
    record({"id": formatted("uuid"), "created": formatted("date-time")}),
    record(
        {"email": formatted("email", maxLength=40), "host": formatted("hostname", maxLength=30)}
    ),
    record({"v4": formatted("ipv4"), "v6": formatted("ipv6")}),
    record({"link": formatted("uri", maxLength=48), "lasts": formatted("duration", maxLength=16)}),
    # Objects
    record({"name": {"type": "string"}, "age": between(0, 120)}),
    record({"city": {"type": "string"}, "country": {"type": "string"}}, additionalProperties=False),
    record({"title": text(), "year": INTEGER, "seen": BOOLEAN}, optional=("year", "seen")),
    record({"a": record({"b": record({"c": record({"d": record({"e": BOOLEAN})})})})}),
    record({"type": text(8), "properties": INTEGER, "$ref": BOOLEAN, "not": NULL, "": INTEGER}),
    {
        "type": "object",
        "propertyNames": {"pattern": "^[a-z]{1,8}$"},
        "additionalProperties": between(0, 99),
        "minProperties": 1,
        "maxProperties": 3,
    },
    {
        "type": "object",
        "patternProperties": {"^n_[a-z]$": INTEGER, "^b_[a-z]$": BOOLEAN},
        "additionalProperties": False,
        "maxProperties": 3,
    },
    # Arrays
    array(between(1, 49), 6, minItems=6),
    array(array(between(0, 1), 3, minItems=3), 3, minItems=3),
    {"type": "array", "prefixItems": [text(10), INTEGER, BOOLEAN], "items": False, "minItems": 3},
    array(
        record({"item": text(16), "quantity": between(1, 20), "price": between(0, 500, "number")})
    ),
    record({"header": array(NUMBER, 4, prefixItems=[{"const": "row"}], minItems=2)}),
    # References
    record({"from": ref("point"), "to": ref("point")})
    | {"$defs": {"point": record({"x": between(-9, 9), "y": between(-9, 9)})}},
    ref("link")
    | {"$defs": {"link": record({"value": between(0, 9), "next": {"anyOf": [ref("link"), NULL]}})}},
    record({"label": text(8), "child": {"$ref": "#"}}, optional=("child",)),
    record({"home": {"$ref": "#/definitions/address"}})
    | {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "definitions": {"address": record({"street": text(), "number": between(1, 999)})},
    },
    record({"small": ref("size") | {"maximum": 9}, "any": ref("size")})
    | {"$defs": {"size": between(1, 1000)}},
    # Unions and intersections
    {"anyOf": [text(10), between(0, 100), NULL]},
    record({"result": {"anyOf": [record({"ok": INTEGER}), record({"error": text()})]}}),
    {
        "oneOf": [ref("cat"), ref("dog")],
        "$defs": {
            "cat": record({"kind": {"const": "cat"}, "lives": between(1, 9)}),
            "dog": record({"kind": {"const": "dog"}, "good": BOOLEAN}),
        },
    },
    array({"oneOf": [BOOLEAN, between(0, 9), {"enum": ["x", "y"]}]}, 5),
    {"allOf": [record({"id": between(1, 99)}), record({"on": BOOLEAN})], "maxProperties": 2},
    record({"code": {"allOf": [matching("^[A-Z]+$"), {"minLength": 2}, {"maxLength": 3}]}}),
    # Other languages
    record({"名前": text(8), "年齢": between(0, 120), "都市": {"enum": ["東京", "大阪", "札幌"]}}),
    record({"имя": matching("^[Б-Я][в-я]{2,8}$"), "возраст": between(1, 99)}),
    record({"größe": between(50, 250), "prénom": text(12), "món": {"enum": ["phở", "bún chả"]}}),
    record({"الاسم": text(10), "🦜": BOOLEAN, "χρώμα": {"enum": ["κόκκινο", "μπλε"]}}),
    # As applications write them
    record(
        {
            "name": {"const": "get_weather", "description": "The tool to call."},
            "arguments": record(
                {"place": text(title="Place"), "unit": {"enum": ["C", "F"], "default": "C"}},
                optional=("unit",),
            ),
        },
        title="Call",
    ),
    record(
        {
            "sentiment": {"enum": ["positive", "neutral", "negative"]},
            "confidence": between(0, 1, "number"),
            "topics": array(text(16), minItems=1),
            "summary": {"anyOf": [text(60), NULL]},
        },
        additionalProperties=False,
    ),
]
