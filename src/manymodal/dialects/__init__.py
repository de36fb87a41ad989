"""Translation between each API's JSON and the core types. Nothing here does any I/O."""
