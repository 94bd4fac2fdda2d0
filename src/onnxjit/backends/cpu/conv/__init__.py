"""Convolutions. Each module recognises the ones that its method suits."""
