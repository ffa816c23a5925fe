import pytest

from halimede.measure.evaluation.answers import read_letter, read_number

LETTERS = {
    "A": ["A", " A\n", "A.", "(A)", "a", "A. A lesion of the nerve", "A is correct", "The answer is a.", "答案：Ａ"],
    "B": [
        "B) two",
        "**B**",
        "Answer: B",
        "The answer is (b)",
        "A bird sings, so the answer is B.",
        "选B",
        "\\boxed{B}",
    ],
    "C": ["答案是C。", "The correct option is **C**", "<think>The answer is A</think>C", "C, a small bone", "Option C"],
    "D": ["A. no\nB. no\nSo the answer is D because of this", "The answer is A. Wait, the answer is D.", "不选A，选D"],
    None: [
        *("", "AB", "A B", "A, B", "A and B", "A、B", "答案是AB", "The answer is A or C", "Answer: ABCD", "E"),
        *("a bird", "A bird", "The answer is a bird", "It is a", "Answer: A Roman emperor", "A 5 kg mass", "A-level"),
        *("Because", "B cells make them", "A. one\nB. two\nC. three", "<think>The answer is A", "Vitamin C", "D.C."),
    ],
}


@pytest.mark.parametrize("letter", LETTERS)
def test_letters(letter):
    assert {reply: read_letter(reply) for reply in LETTERS[letter]} == dict.fromkeys(LETTERS[letter], letter)


def test_numbers():
    replies = {
        "3 + 4 = 7\n#### 1,200\nand then 5": "1200",
        "She earns $18.00.": "18",
        "It falls to -5 degrees": "-5",
        "He loses -$30": "-30",
        "16-3": "3",
        "\\boxed{1{,}000} in 3 days": "1000",
        "#### 1. Count them\nThere are 12": "12",
        "1, 2,3": "3",
        "about 0.50": "0.5",
        "no idea": None,
    }
    assert {reply: read_number(reply) for reply in replies} == replies
