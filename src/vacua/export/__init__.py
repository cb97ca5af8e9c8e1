"""Models for deployment: compression onto a few centers, and export to ONNX."""
