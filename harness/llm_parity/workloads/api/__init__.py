"""Requests to a server's OpenAI routes: a file for each feature."""
