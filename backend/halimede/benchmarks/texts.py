"""Prompts for the speculation workloads. They are model-written."""

PASSAGES = [
    "The harbour closes to large ships when the tide falls below two metres. Pilots board at the outer buoy and guide "
    "each vessel past the sandbank, which moves a little every winter. Fishing boats use the eastern quay, and the "
    "ferry keeps the western one. In fog, a bell on the breakwater rings every thirty seconds, and all traffic slows "
    "to four knots until the lighthouse can be seen again from the customs house.",
    "To reset the thermostat, hold the round button for five seconds until the display goes dark. Release it, wait for "
    "the green light, and choose your language with the arrow keys. The device then searches for a wireless network. "
    "If it finds none, move it closer to the router and try again. Your heating schedule is kept, but the date and "
    "the time must be entered once more before the boiler will start.",
    "The committee met on Tuesday to discuss the new library. Members agreed that the reading room should face the "
    "park and that the children's section needs its own entrance. The treasurer reported that donations now cover two "
    "thirds of the cost. A second architect will be asked for an estimate, and the final vote has been moved to the "
    "first week of March so that residents have time to study the drawings.",
    "Bread needs only flour, water, salt and time. Mix the dough in the evening and leave it under a damp cloth until "
    "morning. Fold it gently four times, shape it into a ball, and let it rest while the oven heats. Bake it in a "
    "covered pot for thirty minutes, then remove the lid so that the crust can brown. The loaf is done when it sounds "
    "hollow, and it should cool for an hour before anyone cuts it.",
    "Our delivery van broke down on the coast road last Friday, so several orders arrived a day late. We have written "
    "to every customer who was affected and refunded the cost of postage. A replacement van has been hired for the "
    "rest of the month. Orders placed before noon will leave the warehouse on the same day, as usual, and you can "
    "follow your parcel with the number printed at the top of your receipt.",
]

QUOTE = "Repeat the following text exactly, word for word.\n\n{}"

QUESTIONS = [
    "Why is the sky blue during the day and red at sunset?",
    "How should I prepare for my first job interview?",
    "Tell me a story about a fox who wants to learn to swim.",
    "What should I think about before I get a dog?",
    "Explain how vaccines work.",
    "What is a good way to learn a new language as an adult?",
    "Describe what life was like in ancient Rome.",
    "I can't sleep well lately. What could I try?",
    "What is the difference between weather and climate?",
    "Help me plan a weekend in the mountains.",
]
