"""The benchmarks: where their files are, and their prompts, which are those of lm-evaluation-harness."""

from collections.abc import Sequence
from dataclasses import dataclass

LETTERS = "ABCD"

# C-Eval's prompts name the subject in Chinese.
_CEVAL_SUBJECTS = dict(
    pair.split("=")
    for pair in """
    accountant=注册会计师 advanced_mathematics=高等数学 art_studies=艺术学 basic_medicine=基础医学
    business_administration=工商管理 chinese_language_and_literature=中国语言文学 civil_servant=公务员
    clinical_medicine=临床医学 college_chemistry=大学化学 college_economics=大学经济学 college_physics=大学物理
    college_programming=大学编程 computer_architecture=计算机组成 computer_network=计算机网络
    discrete_mathematics=离散数学 education_science=教育学 electrical_engineer=注册电气工程师
    environmental_impact_assessment_engineer=环境影响评价工程师 fire_engineer=注册消防工程师
    high_school_biology=高中生物 high_school_chemistry=高中化学 high_school_chinese=高中语文
    high_school_geography=高中地理 high_school_history=高中历史 high_school_mathematics=高中数学
    high_school_physics=高中物理 high_school_politics=高中政治 ideological_and_moral_cultivation=思想道德修养与法律基础
    law=法学 legal_professional=法律职业资格 logic=逻辑学 mao_zedong_thought=毛泽东思想和中国特色社会主义理论体系概论
    marxism=马克思主义基本原理 metrology_engineer=注册计量师 middle_school_biology=初中生物
    middle_school_chemistry=初中化学 middle_school_geography=初中地理 middle_school_history=初中历史
    middle_school_mathematics=初中数学 middle_school_physics=初中物理 middle_school_politics=初中政治
    modern_chinese_history=近代史纲要 operating_system=操作系统 physician=医师资格 plant_protection=植物保护
    probability_and_statistics=概率统计 professional_tour_guide=导游资格 sports_science=体育学 tax_accountant=税务师
    teacher_qualification=教师资格 urban_and_rural_planner=注册城乡规划师 veterinary_medicine=兽医学
    """.split()  # noqa: SIM905 (a table reads better so)
)


@dataclass(frozen=True)
class Question:
    subject: str
    number: int  # in its subject, from 1
    text: str
    choices: tuple[str, ...]  # none in GSM8K
    answer: str  # a letter, or GSM8K's worked solution


@dataclass(frozen=True)
class Benchmark:
    name: str
    repository: str  # on the Hugging Face hub
    split: str  # the questions; C-Eval's test split was published without answers
    example_split: str
    multiple_choice: bool = True
    max_new_tokens: int = 32
    stop: tuple[str, ...] = ()

    def prompt(self, question: Question, examples: Sequence[Question] = ()) -> str:
        solved = "".join(f"{self._ask(example)} {example.answer}\n\n" for example in examples)
        return self._introduce(question.subject) + solved + self._ask(question)

    def _introduce(self, subject: str) -> str:
        words = subject.replace("_", " ")
        if self.name == "ceval":
            return f"以下是中国关于{_CEVAL_SUBJECTS.get(subject, words)}的单项选择题，请选出其中的正确答案。\n\n"
        if self.name == "mmlu":
            return f"The following are multiple choice questions (with answers) about {words}.\n\n"
        return ""

    def _ask(self, question: Question) -> str:
        if not self.multiple_choice:
            return f"Question: {question.text}\nAnswer:"
        options = "".join(f"{letter}. {choice}\n" for letter, choice in zip(LETTERS, question.choices, strict=True))
        return f"{question.text}\n{options}{'答案：' if self.name == 'ceval' else 'Answer:'}"


BENCHMARKS = {
    "mmlu": Benchmark("mmlu", "cais/mmlu", "test", "dev"),
    "ceval": Benchmark("ceval", "ceval/ceval-exam", "val", "dev"),
    "gsm8k": Benchmark("gsm8k", "openai/gsm8k", "test", "train", False, 256, ("Question:", "</s>", "<|im_end|>")),
}
