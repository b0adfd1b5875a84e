"""This package turns a request into token ids: it renders chat templates and tokenizes.

`processor` is the entry point. For a chat it calls `renderer`, which writes the prompt with
`chat_template` or, for a model that has no template, with `legacy_chat`. `reply_plan` then builds
the grammar and the parser for the reply.
"""
