"""Small checkpoints written as people wrote them in 2023 and 2024.

code/ has their Python files, recipes.py puts them together, and record.py notes in recorded.json
what the transformers of their era makes of them. Each file in quirks/ adds one odd habit to a
recipe, and leaves its ids as they are.
"""
