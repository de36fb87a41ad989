"""A JSON schema's patterns are JavaScript's. llguidance reads Rust's, which differ and have no lookaround."""
