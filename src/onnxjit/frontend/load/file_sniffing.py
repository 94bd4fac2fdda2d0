"""Recognises the files that are often mistaken for a model or its data."""

from __future__ import annotations

HEAD_BYTES = 256
_SIGNATURES = {
    b"version https://git-lfs": "it is a git-LFS pointer; fetch the real file with `git lfs pull`",
    b"<": "it is a web page or XML; download the raw file, not the page that shows it",
    b"{": "it is JSON, perhaps a server's error message",
    b"PK\x03\x04": "it is a zip archive, such as a PyTorch checkpoint; unpack or export it first",
    b"\x1f\x8b": "it is compressed with gzip; unpack it first",
    b"GGUF": "it is a GGUF model",
    b"\x89HDF": "it is an HDF5 file, such as a Keras model; export it to ONNX first",
}
# These formats have a length or an offset in front of their signature.
_OFFSET_SIGNATURES = {
    (4, b"ORTM"): "it is in onnxruntime's own .ort format; use the .onnx file that it came from",
    (4, b"TFL3"): "it is a TensorFlow Lite model; convert it to ONNX first",
    (8, b'{"'): "it is a safetensors file, which holds weights and no graph",
}


def describe_wrong_file(head: bytes) -> str | None:
    """Say what the file with these first bytes is, and what to do about it."""
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    found = [reason for signature, reason in _SIGNATURES.items() if text.startswith(signature)]
    found += [
        reason
        for (offset, signature), reason in _OFFSET_SIGNATURES.items()
        if head.startswith(signature, offset)
    ]
    return found[0] if found else None
