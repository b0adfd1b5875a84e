"""These realistic chat requests are what the benchmarks of speculative decoding send.

A model repeats itself after a prompt of random words, which would make drafts too easy to accept.
"""

import json
from typing import Any

QUESTIONS = [
    "Why is the sky blue?",
    "Explain how vaccines work.",
    "Write a short story about a lighthouse keeper.",
    "What caused the French Revolution?",
    "How do I make a good cup of coffee?",
    "Describe the life of a honey bee.",
    "What is inflation, and why does it matter?",
    "Write a letter to thank a neighbour for watering my plants.",
    "How does a refrigerator stay cold?",
    "Tell me about the moons of Jupiter.",
    "What should I see on a first visit to Rome?",
    "Why do we dream?",
    "Explain the rules of chess to a child.",
    "How are mountains formed?",
    "What makes a good manager?",
    "Describe autumn in a small fishing town.",
    "How did the printing press change Europe?",
    "What is the difference between a virus and a bacterium?",
    "Give me advice for my first job interview.",
    "Why do leaves change color?",
    "Describe a busy market at dawn.",
    "How does a suspension bridge carry its load?",
    "What did the Stoics believe?",
    "Tell me how to care for a puppy.",
    "Why is the ocean salty?",
    "Write a toast for my sister's wedding.",
    "What was the Silk Road?",
    "How do airplanes stay in the air?",
    "Explain what a mortgage is.",
    "What makes jazz different from classical music?",
    "Tell a fable about a fox and a well.",
    "How do I train for a marathon?",
    "What happens during a solar eclipse?",
    "Why did the dinosaurs die out?",
    "Describe the work of a blacksmith.",
    "How does the internet deliver a web page?",
    "What is the plot of Hamlet?",
    "Argue that cities should plant more trees.",
    "How is cheese made?",
    "What does a jury do in a trial?",
    "Tell me about life in Antarctica.",
    "How can I sleep better?",
    "What is Impressionism in painting?",
    "Write a complaint about a late parcel.",
    "Why do birds migrate?",
    "Explain how a bicycle's gears work.",
    "How were the pyramids of Egypt built?",
    "What is the best way to learn a language?",
]

_PYTHON_FILE = '''import csv


def read_orders(path):
    """Return the rows of a file of orders."""
    with open(path, newline="") as handle:
        return list(csv.DictReader(handle))


def revenue_by_country(orders):
    totals = {}
    for order in orders:
        amount = float(order["price"]) * int(order["quantity"])
        totals[order["country"]] = totals.get(order["country"], 0) + amount
    return totals


def main():
    orders = read_orders("orders.csv")
    for country, amount in sorted(revenue_by_country(orders).items()):
        print(f"{country}: {amount:.2f}")
'''
EDITS = [
    f"```python\n{_PYTHON_FILE}```\n\n{change} Give back the whole file, and nothing else."
    for change in (
        "Rename the function read_orders to load_orders.",
        "Change the file name orders.csv to sales.csv.",
        "Rename the variable totals to sums.",
    )
]

_FIELD_TYPES = {
    "product_name": "string",
    "manufacturer": "string",
    "year_of_release": "integer",
    "price_in_dollars": "integer",
    "weight_in_grams": "integer",
    "main_colour": "string",
    "is_waterproof": "boolean",
}
SCHEMA: dict[str, Any] = {
    "type": "object",
    "properties": {name: {"type": json_type} for name, json_type in _FIELD_TYPES.items()},
    "required": list(_FIELD_TYPES),
    "additionalProperties": False,
}
EXTRACTIONS = [
    f"{text}\n\nFill in these fields as JSON: {json.dumps(list(_FIELD_TYPES))}"
    for text in (
        "The Trail Lamp 2 came out in 2021. Brightway sells it in red for $35. It weighs 90 grams "
        "and survives rain.",
        "Kettleworks' steel-grey Morning Kettle (2018, $60, 1100 g) must be kept out of water.",
        "In 2023 Oakline launched the Harbour Watch, a blue diver's watch of 140 grams, at $240.",
    )
]
