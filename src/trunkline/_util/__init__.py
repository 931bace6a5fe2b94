"""Helpers that every package may use: messages, redaction of secrets, files and the Hub."""
