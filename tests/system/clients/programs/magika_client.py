"""Names the type of four byte strings. Magika feeds nested lists, not arrays."""

import json

from magika import Magika

SAMPLES = {
    "python": b"import os\n\ndef main(path):\n    for name in os.listdir(path):\n        print(name)\n\n"
    b"if __name__ == '__main__':\n    main('.')\n",
    "json": json.dumps([{"id": i, "name": f"item {i}", "tags": ["a", "b"]} for i in range(20)], indent=2).encode(),
    "html": b"<!DOCTYPE html>\n<html><head><title>Hi</title></head>\n"
    b"<body><h1>Hello</h1><p>Some <a href='/x'>text</a>.</p></body></html>\n",
    "sql": b"CREATE TABLE users (id INTEGER PRIMARY KEY, name TEXT NOT NULL);\nINSERT INTO users VALUES (1, 'Ann');\n"
    b"SELECT name FROM users WHERE id = 1 ORDER BY name;\n",
}

labels = [str(result.output.label) for result in map(Magika().identify_bytes, SAMPLES.values())]
print(labels)
assert labels == list(SAMPLES)
