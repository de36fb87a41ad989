"""The most that one request may hold. docs/limits.md lists them all."""

BODY_BYTES = 128 << 20
TOOLS = 1024
SCHEMA_BYTES = 1 << 20
MEDIA_PARTS = 64
STOP_STRINGS = 256
STOP_STRING_CHARACTERS = 1024
