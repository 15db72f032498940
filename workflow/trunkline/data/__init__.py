"""Tokenizing, token streams, chat rows and tasks."""
