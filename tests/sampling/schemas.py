"""Fifty varied schemas, each with whether it bounds the size of its values."""


def text(longest, **more):
    return {"type": "string", "maxLength": longest, **more}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def array(items, longest, **more):
    return {"type": "array", "items": items, "maxItems": longest, **more}


FLAG = {"type": "boolean"}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
SHARE = {"type": "number", "minimum": 0, "maximum": 1}

BOUNDED = [
    FLAG,
    DIGIT,
    SHARE,
    {"type": "null"},
    {"const": {"a": [1, "é"]}},
    {"enum": ["red", 'a "quote"', "日本", 1.5, None]},
    {"const": "<|im_end|>"},
    {"type": "integer", "minimum": -50, "maximum": -7},
    {"type": "integer", "exclusiveMinimum": 99, "exclusiveMaximum": 1000, "multipleOf": 7},
    {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 0.5},
    {"type": "number", "minimum": -273.15, "maximum": 36.6},
    {"type": "number", "minimum": 0, "maximum": 3, "multipleOf": 0.5},
    {"type": "number", "minimum": 2.5, "maximum": 2.5},
    {"type": ["number", "null"], "minimum": 1e6, "maximum": 2e6},
    text(5),
    text(4, minLength=4),
    text(6, pattern="^[A-Z][a-z]+$"),
    text(4, pattern="x"),
    {"type": "string", "pattern": r"^\d{3}-\d{2}$"},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "time"},
    {"type": "string", "format": "date-time"},
    {"type": "string", "format": "ipv4"},
    array(DIGIT, 3),
    array(FLAG, 2, minItems=2, uniqueItems=False),
    array(array(DIGIT, 2), 2, minItems=1),
    array(text(2), 2),
    {"type": "array", "prefixItems": [DIGIT, FLAG, text(2)], "items": False, "minItems": 3},
    record(name=text(5), age={"type": "integer", "minimum": 0, "maximum": 120}),
    record(score=SHARE),
    record(a=record(b=record(c=FLAG))),
    record(**{"not": FLAG, "$ref": DIGIT, "%json": FLAG}),
    record(**{"clé/": text(2)}),
    {"type": "object", "properties": {"a": DIGIT, "b": FLAG}},
    {"type": "object", "additionalProperties": False},
    {"anyOf": [DIGIT, text(3), {"type": "null"}]},
    {"oneOf": [FLAG, DIGIT]},
    {"oneOf": [record(k={"const": k}, v=FLAG) | {"additionalProperties": False} for k in "ab"]},
    {"allOf": [text(5), {"minLength": 3}]},
    {"allOf": [SHARE, {"multipleOf": 0.25}]},
    {"$defs": {"d": DIGIT}, **record(x={"$ref": "#/$defs/d"}, y={"$ref": "#/$defs/d"})},
    {"title": "T", "description": "d", "x-note": {"not": 1}, "format": "int32", **DIGIT},
]
UNBOUNDED = [
    {},
    {"type": "object"},
    {"type": "number"},
    {"type": "string", "format": "email"},
    {"type": "array", "items": {"type": "integer"}, "minItems": 1},
    {"type": "object", "patternProperties": {"^k[0-9]$": FLAG}, "additionalProperties": False},
    {"allOf": [record(a=FLAG), record(b=DIGIT)]},
    record(next={"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
]
SCHEMAS = [(schema, True) for schema in BOUNDED] + [(schema, False) for schema in UNBOUNDED]
