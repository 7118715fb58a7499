"""The prompts that run where the user gives none."""

from llm_parity.records.case import Prompt

PASSAGE = (
    "The ferry to the outer island leaves at a quarter past six, before the bakery opens and after the fishing boats "
    "have gone. In winter it carries the post, two teachers and whatever the shop has ordered. The crossing takes "
    "fifty minutes when the sea is calm. When it is not, the captain keeps close to the northern shore, where the "
    "cliffs break the wind, and the trip takes twice as long. Nobody complains, because everybody remembers the year "
    "in which the ferry did not run at all.\n\n"
    "That was the year of the new harbour wall. The engineers had measured the tides for eleven months, and their "
    "tables agreed with the old ones to within a few centimetres. What they had not measured was the sand. It came in "
    "with the autumn storms, settled behind the wall, and by December the channel was too shallow for anything larger "
    "than a rowing boat. A dredger was hired, then a second one. The council met four times and blamed the weather.\n\n"
    "In the end it was a retired lighthouse keeper who found the cause. She had written down the colour of the water "
    "every morning for thirty years, and her notebooks showed that the current turned a little earlier on one side of "
    "the bay than on the other. The wall had closed the gap through which the sand used to leave. Once the engineers "
    "had read the notebooks, they decided to"
)

DEFAULT_PROMPTS = tuple(
    Prompt(prompt=text)
    for text in (
        "Bread rises in a warm kitchen because",
        'def median(values):\n    """The middle value of a list."""\n    ordered =',
        "17 + 26 = 43\n58 + 35 = 93\n204 + 119 =",
        "Question: Why does the moon have phases?\nAnswer:",
        "Im Frühling öffnen die Cafés. En été, les élèves",
        "Река течёт на север, и",
        "今天天气很好，我们去",
        PASSAGE,
    )
)

DEFAULT_CHATS = (
    Prompt(messages=({"role": "user", "content": "Name one colour of the rainbow."},)),
    Prompt(
        messages=(
            {"role": "user", "content": "What is 2 + 3?"},
            {"role": "assistant", "content": "It is 5."},
            {"role": "user", "content": "And twice that?"},
        )
    ),
)

# Not every template takes these.
SYSTEM_CHAT = Prompt(
    messages=(
        {"role": "system", "content": "You answer in one word."},
        {"role": "user", "content": "What do bees make?"},
    )
)
_TIDE = {"type": "object", "properties": {"port": {"type": "string", "description": "Its name."}}, "required": ["port"]}
TOOL_CHAT = Prompt(
    messages=({"role": "user", "content": "When is high tide in Brest?"},),
    tools=({"type": "function", "function": {"name": "tide", "description": "Next high tide.", "parameters": _TIDE}},),
)

# Only tokenised, never run: places where tokenizers are known to part.
TOKENIZER_PROBES = (
    " leading space, trailing space ",
    "two  spaces and a  1, a tab\tand\r\nCRLF\n\n\n",
    "I'LL say it's 1234567.89",
    "naïve e\u0301 ﬁ Ａ 👩‍🚀 مرحبا नमस्ते 한국어",
)
