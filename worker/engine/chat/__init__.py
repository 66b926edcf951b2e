"""The text of a request and of its answer: templates, tool calls, reasoning and grammars."""
