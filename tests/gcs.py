"""Fixtures for a bucket on loopback."""
