"""Decides when a freed block may be reused: once its references, queues and importers are done."""
