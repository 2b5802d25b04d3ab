import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megarl.config.reward import RewardConfig
from megarl.rewards import exact_match, math_answer
from megarl.rewards.builtin import follows_format, overlong_penalty
from tests.support.running import GSM8K

FILLER = " I hope that helps, and thank you for these 3 questions." * 20


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        (r"So it is \boxed{18}.", "18"),
        (r"\boxed{18}" + FILLER, "18"),
        ("The answer is 18." + FILLER, 18),
        ("#### 1,018\n" + FILLER, "1018"),
        ("**Answer:** $18", 18.0),
        ("<think>maybe \\boxed{3}</think><answer>18</answer>", "18"),
        (r"\boxed{17}. No, that forgot the tip: \boxed{18}", "18"),
        (r"\boxed{18}. This answer is checked in 2 ways.", "18"),
        ("She has 9 eggs, so she makes 18 dollars.", "Sell them.\n#### 18"),
        (r"\boxed{0.5}", r"\frac{1}{2}"),
        (r"The answer is \frac{\sqrt{2}}{2}", r"$\frac{1}{\sqrt{2}}$"),
        (r"\boxed{\frac{1}{2^{50}}}", "2^{-50}"),
        (r"\boxed{0.0000001}", 1e-7),
        (r"\boxed{\{3, 2\}}", r"\{2, 3\}"),
        (r"\boxed{2} and \boxed{3}", r"\{2, 3\}"),
        (r"The answer is $(x+1)^2$.", "x^2+2x+1"),
        ("The answer is B.", "B"),
        ("18", ["17", "18"]),
        ("0", 0),
        ("**Final Answer:**\n\\[\n18\n\\]", "18"),
        ("\\boxed{18}\n\nTo verify the answer: 16 - 3 - 4 = 9 eggs are sold.", "18"),
        ("\\boxed{18}\n\n#### 4. Verification", "18"),
        ("#### Step 1\nAdd.\n#### Step 2\nShe makes 18 dollars.", "18"),
        ("The answer is 18 dollars for 9 eggs.", "18"),
        ("The answer is $(1, 2, 3)$.", "(1, 2, 3)"),
        ("Answer: 2x+1", "2x+1"),
        (r"\boxed{0.00001}", "1e-05"),
        (r"\boxed{1e-5}", "1e-5"),
        (r"\boxed{1E-5}", r"10^{-5}"),
        ("Answer: Yes", "Yes"),
        (r"\boxed{\text{yes}}", "Yes"),
        ("The answer is New York.", r"\text{New York}"),
        ("Answer: 5*sqrt(3)", r"5\sqrt{3}"),
        ("5√3", "5*sqrt(3)"),
        ("The answer is 3 million.", "3,000,000"),
        ("So they earn 1.5 billion dollars in all.", "1500000000"),
        (r"\boxed{3\text{ million}}", "3 million"),
        ("The answer is twenty-one.", "21"),
        ("Answer: 90°", "90"),
        (r"\boxed{90}", r"90^\circ"),
        (r"\boxed{x<7}", r"(-\infty,7)"),
        (r"\boxed{(-inf, 7]}", "x <= 7"),
        (r"\boxed{1 < x \le 2}", "(1, 2]"),
        ("Answer: (-∞, 1) U (2, ∞)", r"(-\infty,1)\cup(2,\infty)"),
        (r"\boxed{101_{2}}", "101_2"),
        ("Answer: 0b101", "101_2"),
        (r"\boxed{101}", "101_2"),
        ("Answer: 2**10", "1024"),
        ("Answer: x²+1", "x^2+1"),
        ("Answer: pi/2", r"\frac{\pi}{2}"),
        (r"\boxed{yx}", "xy"),
        ("18 ✅", "18"),
        ("1 x 10^-5", "1e-5"),
        ("The answer is BA.", "AB"),
        ("101_{\\text{two}}", "101_2"),
        ("4210_{5}.", "4210_5"),
        ("She has 3 thousand-dollar bills", "3"),
        ("She makes 9*2=18 dollars.\nThe answer is correct.", "18"),
        ("**Answer:** First, multiply.\n\n9*2 = 18", "18"),
        ("**18**", "18"),
        ("x = **18**", "18"),
        ("9*2 = **18**", "18"),
        ("The answer is 18 cm².", "18"),
        ("The answer is 18 km/h.", "18"),
        ("The answer is 5*sqrt(3) meters", "5\\sqrt{3}"),
        ("The answer is 5\\sqrt{3} cm.", "5\\sqrt{3}"),
        ("€18", "18"),
        ("25°C", "25"),
        ("18 m/s", "18"),
        ("1 000", "1000"),
        ("\\boxed{1\\,000}", "1000"),
        ("\\boxed{vu}", "uv"),
        ("\\boxed{k x}", "kx"),
        ("\\boxed{-cd+ab}", "ab-cd"),
        ("\\boxed{\\textrm{east}}", "\\text{east}"),
        ("\\boxed{2e-1}", "2e - 1"),
        ("The answer is negative 5", "-5"),
        ("The answer is 3 over 4", "0.75"),
        ("The answer is 2 and a half", "2.5"),
        ("Answer: .5 million", "500000"),
        ("Answer: 1 1/2", "1.5"),
        ("\\boxed{ln x}", "\\ln x"),
        ("\\boxed{(101)_2}", "101_2"),
    ],
)
def test_a_right_final_answer_scores_1(response, answer):
    assert math_answer(response, {"answer": answer}) == 1


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        ("", "18"),
        (r"\boxed{2^{-51}}", "2^{-50}"),
        (r"\boxed{\frac{1}{2^{51}}}", r"\frac{1}{2^{50}}"),
        (r"\boxed{0.0000002}", "0.0000001"),
        (r"\boxed{\{2\}}", r"\{2, 3\}"),
        (r"\boxed{\{2, 3\}}", r"\{2\}"),
        (r"\boxed{18} or \boxed{19}", "18"),
        (r"$\boxed{17}$, or maybe $\boxed{18}$", "18"),
        (r"\boxed{17, 18}", "18"),
        (r"\boxed{18}. On reflection, the answer is 19.", "18"),
        ("The answer is 18. Wait, the answer is 19.", "18"),
        ("The answer is 18 or 19", "18"),
        ("The answer is 17 or 18.", "18"),
        ("It could be 16, 17, 18", "18"),
        (r"**\boxed{17}** or **\boxed{18}**", "18"),
        (r"\boxed{16} / \boxed{17} / \boxed{18}", "18"),
        (r"It is \boxed{17}, or it could be \boxed{18}", "18"),
        (r"\boxed{18\text{ or 17 or 19}}", "18"),
        ("The answer is 17 dollars or 18 dollars.", "18"),
        ("The answer is 17, 18.", "18"),
        ("Answer: 2x", "2"),
        ("<think>maybe 18", "18"),
        ("Answer: 5*sqrt(3)", "5"),
        ("Answer: 5*sqrt(3)", "3"),
        (r"\boxed{5}", "5*sqrt(3)"),
        ("The answer is 3 million.", "3"),
        (r"\boxed{3\text{ million}}", "3"),
        (r"\boxed{3}", "3 million"),
        ("Answer: No", "Yes"),
        (r"\boxed{on}", "no"),
        (r"\boxed{x<7}", r"(-\infty,7]"),
        (r"\boxed{x>7}", r"(-\infty,7)"),
        (r"\boxed{101_3}", "101_2"),
        (r"\boxed{1e-5}", "1e-6"),
        ("Answer: 2 pi", "2"),
        ("Answer: two three", "5"),
        ("The answer is 5*sqrt(3) meters", "5"),
        ("The answer is 5 pi units", "5"),
        ("The answer is 5 times sqrt(3)", "5"),
        ("The answer is 5 squared", "5"),
        ("The answer is negative 5", "5"),
        ("The answer is not 5", "5"),
        ("The answer is less than 5", "5"),
        ("The answer is 3 millions", "3"),
        ("The answer is 3 dozen", "3"),
        ("The answer is 3 thousandths", "3"),
        ("The answer is 3 over 4", "3"),
        ("The answer is 3 and 4", "3"),
        ("The answer is 3 to 4", "3"),
        ("The answer is 2 and a half", "2"),
        ("The answer is 2 thirds", "2"),
        ("The answer is -101_3", "-101_2"),
        ("The answer is 1.1_3", "1.1_2"),
        ("\\boxed{2a}", "2a_{12}"),
        ("The answer is 1 " + "or " * 200 + "x", "18"),
        ("<think>The answer is 18.</think>No idea.", "18"),
    ],
)
def test_a_wrong_or_hedged_answer_scores_0(response, answer):
    assert math_answer(response, {"answer": answer}) == 0


NUMBERS = st.integers(2, 999)
EXPRESSIONS = st.one_of(
    NUMBERS.map(lambda n: [f"{n}", f"{n}.0", f"{n}°", rf"{n}^\circ", f"${n}$", f"{10 * n}e-1"]),
    NUMBERS.map(
        lambda n: [f"{n} million", f"{n},000,000", f"{n}e6", rf"{n}\times 10^6", rf"{n}\text{{ million}}"]
    ),
    NUMBERS.map(lambda n: [f"-{n}", f"\N{MINUS SIGN}{n}", rf"-\frac{{{2 * n}}}{{2}}"]),
    NUMBERS.map(lambda n: [f"{n}/1001", rf"\frac{{{n}}}{{1001}}", rf"\dfrac{{{n}}}{{1001}}"]),
    NUMBERS.map(lambda n: [f"{n}*sqrt(2)", rf"{n}\sqrt{{2}}", f"{n}√2", f"sqrt({2 * n * n})"]),
    NUMBERS.map(lambda n: [f"{n}*pi", rf"{n}\pi", f"{n}π"]),
    NUMBERS.map(lambda n: [f"x<{n}", rf"(-\infty,{n})", f"(-inf, {n})", f"(-∞, {n})"]),
    NUMBERS.map(lambda n: [f"x>={n}", rf"x \ge {n}", rf"[{n},\infty)", f"x ≥ {n}"]),
    NUMBERS.map(lambda n: [f"{n:b}_2", f"{n:b}_{{2}}", f"{n:#b}", f"{n:b}₂", f"{n:b} base 2"]),
    st.sampled_from(["Yes", "false", "Paris", "New York"]).map(lambda w: [w, w.upper(), rf"\text{{{w}}}"]),
)
WRAPPERS = st.sampled_from(
    [r"So \boxed{{{}}}.", "Answer: {}", "The answer is {}.", "<answer>{}</answer>", "{}"]
)


@settings(max_examples=300)
@given(st.data(), EXPRESSIONS, WRAPPERS)
def test_each_spelling_of_a_reference_equals_every_other(data, spellings, wrapper):
    reference, answer = (data.draw(st.sampled_from(spellings)) for _ in range(2))
    assert math_answer(wrapper.format(answer), {"answer": reference}) == 1


@given(
    st.text("ab1 ,.+-^_()\\\\$%é", min_size=1, max_size=8).filter(lambda text: text.strip()[-1:] not in "\\")
)
def test_any_reference_equals_itself(text):
    assert math_answer(text, {"answer": text}) == math_answer(rf"\boxed{{{text}}}", {"answer": text}) == 1


@pytest.mark.parametrize("reward", [math_answer, exact_match])
def test_a_row_with_an_empty_reference_is_unscorable_and_one_with_none_is_an_error(reward):
    assert [reward("", {"answer": empty}) for empty in (None, " ", float("nan"), [])] == [None] * 4
    with pytest.raises(KeyError, match=r"data\.answer_key"):
        reward("1", {"gold": "1"})


def test_math_works_outside_the_main_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(math_answer, r"\boxed{0.5}", {"answer": "1/2"}).result() == 1


@pytest.mark.skipif(not GSM8K.is_dir(), reason="needs OpenAI's GSM8K files")
@pytest.mark.slow
def test_math_agrees_with_every_mark_of_the_gsm8k_authors():
    verdicts = []
    for line in (GSM8K / "example_model_solutions.jsonl").read_text().splitlines():
        problem = json.loads(line)
        row = {"answer": problem["ground_truth"].rpartition("A:")[2].strip()}
        for marked in (value for value in problem.values() if isinstance(value, dict)):
            verdicts.append((math_answer(marked["solution"], row) == marked["is_correct"], marked, row))
    assert len(verdicts) == 5276
    assert [verdict for verdict in verdicts if not verdict[0]] == []


def test_exact_match_format_and_overlong():
    assert [exact_match(text, {"answer": "007"}) for text in (" 007\n", "7", "007.")] == [1, 0, 0]
    replies = ["<think>a\nb</think> c", "a</think>c", "c", "<think>a</think> ", "<think>a</think>b</think>c"]
    assert [follows_format(reply, RewardConfig().format_pattern) for reply in replies] == [1, 1, 0, 0, 0]
    assert [overlong_penalty(tokens, 100, 20) for tokens in (1, 80, 90, 100, 130)] == [0, 0, -0.5, -1, -1]


@pytest.mark.parametrize(
    ("response", "answer", "score"),
    [
        (r"\boxed{2\pi r}", r"2\pi r h", 0),
        (r"\boxed{2\pi r h}", r"2\pi r", 0),
        (r"So the area is $2\pi r h$.", r"2\pi r", 0),
        (r"So the area is $2\pi r h$.", r"2\pi h r", 1),
        (r"\boxed{\frac{1}{2} b h}", r"\frac{b}{2}", 0),
        (r"\boxed{2\pi h}", r"2\pi", 0),
        (r"\boxed{3t}", "3", 0),
        (r"\boxed{2 ab}", "2", 0),
        (r"\boxed{2mg}", "2", 0),
        (r"\boxed{2 h}", "h + h", 1),
        (r"\boxed{5 km}", "5 cm", 0),
        (r"\boxed{5\text{ cm}^2}", r"5\text{ cm}^3", 0),
        (r"\boxed{5\text{ cm}^2}", "5 square centimeters", 1),
        ("The pole is 5 km long, all in all.", "5 cm", 0),
        ("The pole is 5 cm long, all in all.", r"5\,\mathrm{cm}", 1),
        ("The answer is 5 km from the town.", "5 cm", 0),
        ("The answer is 4 a.m.", "4 p.m.", 0),
        (r"\boxed{4\text{ a.m.}}", "4 p.m.", 0),
        (r"\boxed{4\text{ PM}}", "4 p.m.", 1),
        (r"\boxed{4:30 am}", "4:30 pm", 0),
        (r"\boxed{5}", "5 cm", 1),
        (r"\boxed{5m}", "5 meters", 1),
        (r"\boxed{5 N}", r"5\text{ newtons}", 1),
        (r"\boxed{60 mph}", "60 miles per hour", 1),
        (r"\boxed{60 km/h}", "60 m/s", 0),
        ("25°F", "25°C", 0),
        ("25 degrees", r"25^\circ\text{C}", 1),
        (r"\boxed{\$5}", "5 cents", 0),
        (r"\boxed{\$5}", "5 dollars", 1),
        (r"\boxed{5 \text{ apples}}", "5 oranges", 0),
        (r"\boxed{5 \text{ red apples}}", "5 apples", 1),
        (r"\boxed{5 \text{ square units}}", "5 cm^2", 1),
        (r"\boxed{25\pi \text{ cm}^2}", r"25\pi", 1),
        (r"\boxed{25 \text{ units}^2}", "25", 1),
        (r"\boxed{15\text{ sq. ft.}}", "15", 1),
        (r"\boxed{3\text{ times}}", "3", 1),
        (r"\boxed{20\text{ quarters}}", "20", 1),
        (r"\boxed{20\text{ third graders}}", "20", 1),
        (r"\boxed{2\text{ thirds}}", "2", 0),
        (r"\boxed{12 \text{ T-shirts}}", "12", 1),
        (r"\boxed{12 \text{ boxes}}", r"12 \text{ box}", 1),
        (r"\boxed{1 apple}", "1", 1),
        (r"\boxed{9.8}", r"9.8\,\mathrm{m\,s^{-2}}", 1),
        (r"\boxed{5}", r"5\,\mathrm{N\cdot m}", 1),
        (r"\boxed{5 \text{ dollars per hour}}", r"\$5", 1),
        (r"It is $\boxed{5}$ km.", "5 cm", 0),
        (r"It is $\boxed{5}$ km.", "5 kilometers", 1),
        (r"It is \boxed{5} in the end.", "5 cm", 1),
        (r"\boxed{4} a.m.", "4 p.m.", 0),
        (r"\boxed{5\text{ mW}}", r"5\text{ MW}", 0),
        (r"\boxed{5\text{ bar}}", r"5\text{ psi}", 0),
        ("The answer is 5 kPa.", "5 Pa", 0),
        (r"\boxed{1+2}", "1 + 2 h", 0),
        (r"\boxed{\frac{1}{2}}", r"\frac{1}{2} g", 0),
    ],
)
def test_a_variable_is_never_a_unit_and_units_must_agree(response, answer, score):
    assert math_answer(response, {"answer": answer}) == score


UNITS = st.sampled_from(
    [
        ["cm", "centimeters", "centimetres"],
        ["km", "kilometers"],
        ["m", "meters"],
        ["kg", "kilograms"],
        ["g", "grams"],
        ["min", "minutes"],
        ["h", "hours"],
        ["ft", "feet"],
        ["km/h", "kilometers per hour"],
        ["cm^2", "square centimeters"],
        ["a.m.", "AM"],
        ["p.m.", "pm"],
    ]
)
STYLES = st.sampled_from(["{} {}", r"{}\text{{ {}}}", r"{}\,\mathrm{{{}}}"])


@settings(max_examples=150)
@given(st.data(), NUMBERS, UNITS, UNITS, WRAPPERS)
def test_a_number_with_a_unit_equals_it_with_the_same_unit_or_none(data, number, first, second, wrapper):
    reference, answer = (
        data.draw(STYLES).format(number, data.draw(st.sampled_from(unit))) for unit in (first, second)
    )
    assert math_answer(wrapper.format(answer), {"answer": reference}) == (first == second)
    assert math_answer(wrapper.format(number), {"answer": reference}) == 1
    assert math_answer(wrapper.format(answer), {"answer": number}) == 1
    assert math_answer(wrapper.format(answer), {"answer": number + 1}) == 0


@given(NUMBERS, st.sampled_from(["", r"\pi ", " x ", r"\pi r "]), st.sampled_from("abcghklmnstw"), WRAPPERS)
def test_a_product_never_equals_itself_without_its_last_variable(number, factors, variable, wrapper):
    short, long = f"{number}{factors}".strip(), f"{number}{factors}{variable}"
    assert math_answer(wrapper.format(f"${short}$"), {"answer": long}) == 0
    assert math_answer(wrapper.format(f"${long}$"), {"answer": short}) == 0


def test_an_answer_that_cannot_be_evaluated_in_time_is_wrong(monkeypatch):
    math_answer("1/2", {"answer": "0.5"})
    with monkeypatch.context() as patch:
        patch.setattr("megarl.rewards.maths._SECONDS", 1)
        assert math_answer(r"\boxed{(10^{8})! + 9^{9^{9^{9}}}}", {"answer": "3"}) == 0
    assert math_answer("1/2", {"answer": "0.5"}) == 1


def test_exact_match_leaves_the_reasoning_out():
    replies = ["<think>It is 7.</think>\n7", "hm</think>7", "<think>7", "<think>7</think>8"]
    assert [exact_match(reply, {"answer": "7"}) for reply in replies] == [1, 1, 0, 0]
