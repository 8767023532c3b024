"""The OpenAI API over one engine. docs/server.md describes it."""
