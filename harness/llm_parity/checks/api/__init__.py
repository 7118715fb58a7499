"""The check `api`: what a server's OpenAI routes return. A file for each feature."""
