"""Prompts to distil on, and to measure on. Variety helps a head more than number does."""

import random

SUBJECTS = """photosynthesis, inflation, the Roman Empire, black holes, sleep, vaccines, chess,
volcanoes, democracy, machine learning, the water cycle, jazz, coral reefs, remote work, bees,
electric cars, the French Revolution, meditation, earthquakes, the internet, recycling, coffee,
the human heart, ancient Egypt, climate change, gravity, social media, bread baking, evolution,
solar panels, the stock market, friendship, public libraries, running, antibiotics, the Moon,
databases, gardening, the printing press, whales, encryption, taxes, photography, rainforests,
the immune system, bridges, learning a language, the Olympics, magnets, small businesses, DNA,
city planning, cloud computing, the Renaissance, nutrition, trains, memory, poetry, deserts,
time management, robots, rivers, online privacy, dogs, world trade, painting, batteries, stress"""
TASKS = """reverses a string, checks whether a number is prime, finds the largest item of a list,
counts the words in a file, merges two sorted lists, computes a factorial, removes duplicates,
converts Celsius to Fahrenheit, sums the even numbers of a list, tests for a palindrome,
sorts users by age, counts the vowels in a text, flattens a nested list, does a binary search,
finds the average of some numbers, parses a date, validates an email address, shuffles a deck"""
PEOPLE = """my manager, a new customer, my landlord, an old friend, my teacher, our team, a
neighbour, my grandmother, a supplier, a job recruiter"""
ERRANDS = """asking for a day off, to say thank you, to apologise for a delay, to arrange a meeting,
asking for advice, to share good news, to cancel an appointment, asking for feedback"""

ABOUT = (
    "Explain {} in simple terms.",
    "Why should people care about {}?",
    "List five facts about {}.",
    "Write a short paragraph about {}.",
    "What are the advantages and disadvantages of {}?",
    "How would you teach a child about {}?",
    "Give me some tips for studying {}.",
    "Tell a short story that involves {}.",
    "What is a common mistake that people make about {}?",
    "Summarise the history of {}.",
    "I have an exam on {} tomorrow. What do I need to know?",
    "How might {} change in the future?",
)
CODE = (
    "Write a Python function that {}.",
    "Write a JavaScript function that {}.",
    "How do I write a program that {}? Explain the steps.",
    "Show me Python code that {}, with an example.",
)
LETTERS = ("Write an email to {} {}.",)

# Kinds of request that the head is never trained on.
NEW_KINDS = (
    "Translate into French: The train leaves at nine, and we are late.",
    "A shop sells pens at 3 dollars each. Tom buys 7 and pays with 50. What is his change?",
    "Write a limerick about a forgetful wizard.",
    "Give me a recipe for tomato soup.",
    "Plan a three-day trip to Lisbon.",
    "Write an SQL query for the ten customers who spent the most last year.",
    "Pretend that you are a pirate, and interview me for a place on your ship.",
    "Correct the grammar, and say why: Me and him goes to the market yesterdays.",
    "My laptop will not turn on. What should I check?",
    "Is this review positive or negative, and why? The food was cold, but the staff were kind.",
    "Suggest names for a bicycle repair shop, each with a slogan.",
    "Which is the better pet for a small flat, a rabbit or a parrot?",
    "Write a product description for a steel water bottle.",
    "I feel nervous about moving to a new town. Can you help?",
    "Write a dialogue between a doctor and a patient with a cough.",
    "Make a weekly cleaning schedule for a family of four.",
)


def _items(text: str) -> list[str]:
    return [" ".join(item.split()) for item in text.split(",")]


def split() -> tuple[list[str], list[str]]:
    """Prompts for training, in a fixed random order, and some like them that are held out."""
    prompts = [form.format(subject) for form in ABOUT for subject in _items(SUBJECTS)]
    prompts += [form.format(task) for form in CODE for task in _items(TASKS)]
    prompts += [f.format(p, e) for f in LETTERS for p in _items(PEOPLE) for e in _items(ERRANDS)]
    random.Random(0).shuffle(prompts)
    return prompts[len(NEW_KINDS) :], prompts[: len(NEW_KINDS)]
