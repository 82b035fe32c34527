"""Adds up payments by account."""
