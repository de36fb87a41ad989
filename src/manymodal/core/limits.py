"""The most that one request may hold. docs/configuration.md lists them all, with those on media."""

BODY_BYTES = 72 << 20  # room for the largest media part, in base64
ALL_BODIES_BYTES = 1 << 30  # of the requests in flight together, parsed too. Less where memory is short
JSON_VALUES = 2_000_000
JSON_OBJECTS = 250_000
JSON_KEYS = 400_000
JSON_GROWTH = 13  # the memory for its objects and arrays, as a multiple of its length
KNOWN_OBJECTS = 100_000  # messages, parts, calls and the like, which are dearer than plain JSON
KEYS_IN_A_KNOWN_OBJECT = 4096
MESSAGES = 16_384
PARTS = 32_768
PROMPT_CHARACTERS = 8_000_000
TOOLS = 1024
SCHEMA_BYTES = 1 << 20
MEDIA_PARTS = 256
SAMPLES = 128
CHOICES = 2048
STOP_STRINGS = 256
STOP_STRING_CHARACTERS = 1024
TOKEN_IDS_IN_AN_OPTION = 4096
EMBEDDING_INPUTS = 2048
FORM_FIELDS = 256
FORM_TEXT_BYTES = 64 << 10
