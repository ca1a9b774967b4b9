"""The JSON Schema of `results.json`: python -m conformance.reports.schema"""

import json

import msgspec

from conformance.formats.results import Results


def render() -> str:
    schema = msgspec.json.schema(Results)
    schema["$defs"]["Results"]["required"].insert(0, "format")
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.dumps(dialect | schema, indent=2) + "\n"


if __name__ == "__main__":
    print(render(), end="")
