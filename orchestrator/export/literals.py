"""Names from a model, written into generated files."""


def quoted(text: str) -> str:
    """A string literal, in protobuf's text format and in C++, where `??` starts a trigraph."""
    escaped = (
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\?' else f"\\{byte:03o}"
        for byte in text.encode()
    )
    return f'"{"".join(escaped)}"'
