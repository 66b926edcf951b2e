"""Chunks and manifests, and how any host keeps and fetches them. Nothing here imports torch."""
