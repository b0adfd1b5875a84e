"""Between text and token ids: the tokenizer, chat formats and grammars."""
