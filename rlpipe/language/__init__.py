"""Language models that answer prompts: `kind: language`, with the `llm` extra."""
