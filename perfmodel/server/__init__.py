"""The advice server."""
