"""The most that one request may hold. docs/configuration.md lists them all, with those on media."""

BODY_BYTES = 72 << 20  # room for the largest media part, in base64
ALL_BODIES_BYTES = 1 << 30  # of the requests in flight together
JSON_VALUES = 2_000_000
JSON_OBJECTS = 250_000
JSON_KEYS = 400_000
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
