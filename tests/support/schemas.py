"""Schemas whose answers are all short, so that even a random model finishes them."""

WORD = {"type": "string", "maxLength": 8}


def record(**fields):
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


SCHEMAS = [
    record(name=WORD, age={"type": "integer", "minimum": 0, "maximum": 120}, member={"type": "boolean"}),
    {"type": "array", "items": {"enum": ["red", "grün", "青", None, 3]}, "minItems": 2, "maxItems": 5},
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}, note={"anyOf": [WORD, {"type": "null"}]}),
    record(lines={"type": "array", "items": {"$ref": "#/$defs/line"}, "maxItems": 2})
    | {"$defs": {"line": record(item=WORD) | {"required": []}}},
]
