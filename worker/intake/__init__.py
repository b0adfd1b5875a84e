"""From a request to jobs: validation, chat formats, the tokenizer and grammars."""
