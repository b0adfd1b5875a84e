"""This package turns a request into token ids: it renders chat templates and tokenizes."""
