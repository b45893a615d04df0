"""How the page draws what models write."""

from playwright.sync_api import expect

from tests.server.page.user import button, paste

DOCUMENT = """\
# Title
2 * 3 * 4, snake_case_name, *slanted **and** bold*, ***both***, ~~gone~~ and `a*b*`.

3. three
   - inner

   ```py
   x = "<b>"

   y = 1
   ```
4. four

> quoted

| a | b |
|---|---|
| 1 | 2 |

---
The end."""
# Each must show exactly as it is written.
VERBATIM = [
    r"C:\Users\_me\.config and C:\Program Files\_x\*.txt or D:\*.md",
    r"\\server\share\_old, .\_build and \d+\.\d+\$",
    "x**2 or **kw",
    "x**2 + y**2, 2*3*4, (a+b)*(c+d)*e and f(*args, **kwargs)",
    "src/**/*.js and lib/**/*.ts",
    "__init__ calls __new__, not _private or a_b_c",
    "$5 or $10, $5-$10, $HOME/$USER, ${a}${b} and $(pwd)$(id)",
    "&amp; &lt; <br> a[i][j] setup.py",
    "[1]: a-note",
    r"\(\unknown{x}\) and an unclosed \( r^2",
    r"$$\begin{alignat}{99999999}a\end{alignat}$$ \(\def\a{bb}\a\)",
    "[run](javascript:alert(1)) [near](/health) [data](data:text/html,x)",
]
# Text, a selector, and the text of what that finds.
MARKED = [
    (r"\*not slanted\*, \$5", "p", ["*not slanted*, $5"]),
    ("**A**pple, **yes**/**no**, **f(x)**", "strong", ["A", "yes", "no", "f(x)"]),
    ("[a [b] c](http://127.0.0.1/A_(b)) d", "a[href$='/A_(b)']", ["a [b] c"]),
    ("See http://127.0.0.1/a_b_c?x=%20.", "a", ["http://127.0.0.1/a_b_c?x=%20"]),
    ("1. Run:\n   ```sh\n   a *b*\n\n     c\n   ```\n2. End", "li pre", ["a *b*\n\n  c"]),
    ("- Run:\n```sh\n- a *b*\n```\n- End", "pre", ["- a *b*"]),
    ("- ```\n  \\(a\\)\n  ```", "li pre", [r"\(a\)"]),
    ("| a | b |\n|-|-|\n| `x|y` | $|z|$ |", "td", ["x|y", "|z|"]),
    ("```\n| `x|y` |\n```", "pre", ["| `x|y` |"]),
    (r"\( r^2 \), $a_1$ and `$b$`", "p math:not([display])", ["r2", "a1"]),
    (r"So \[ \frac{1}{2} \] and $$\frac{3}{4}$$", "math[display=block] mfrac", ["12", "34"]),
    (r"See \[1\], \[2, 3\]\[sic\] and a\[i\].", "p", ["See [1], [2, 3][sic] and a[i]."]),
    (r"\[x\] \[ \] \[^1\] \[C++\] \[my\_file\]", "p", ["[x] [ ] [^1] [C++] [my_file]"]),
    (r"So \[x^2\], \[a=b\], \[\pi\] and \[ y \].", "math", ["x2", "a=b", "π", "y"]),
    ("So:\n\\[1\\]", "math", ["1"]),
    ("So:\n$$\na\n=\nb\n+ c\n$$\nThen", "math, p", ["So:", "a=b+c", "Then"]),
    ("1. So:\n   \\[\n   a\n   + b\n   \\]", "li math[display=block]", ["a+b"]),
    ("\\begin{align}a&=1\\label{message}\\\\b&=\\ref{x}\\end{align}", "math [id], [href]", []),
    (r"\(\href{http://127.0.0.1/}{a}\) \(\includegraphics{/a.png}\)", "math, img, a", []),
]
DRAW = """async (pieces) => {
    const { MarkdownView } = await import("/static/markdown.js");
    const root = document.createElement("div"), view = new MarkdownView(root);
    for (const piece of pieces) view.append(piece);
    return root;
}"""


def html(page, text, size):
    pieces = [text[at : at + size] for at in range(0, len(text), size)]
    return page.evaluate(f"async pieces => (await ({DRAW})(pieces)).innerHTML", pieces)


def found(page, text, selector):
    script = f"""async ([text, selector]) => {{
        const root = await ({DRAW})([text]);
        return [...root.querySelectorAll(selector)].map(node => node.textContent);
    }}"""
    return page.evaluate(script, [text, selector])


def test_markdown_loses_no_character_and_is_the_same_for_any_split(page):
    [drawn] = {html(page, DOCUMENT, size) for size in (1, 7, 999)}
    assert drawn == (
        "<h3>Title</h3><p>2 * 3 * 4, snake_case_name, <em>slanted <strong>and</strong> bold</em>, "
        "<em><strong>both</strong></em>, <s>gone</s> and <code>a*b*</code>.</p>"
        '<ol start="3"><li><p>three</p><ul><li><p>inner</p></li></ul><div class="code">'
        '<div class="language">py<button type="button" class="action" aria-label="Copy code">'
        '</button></div><pre tabindex="0"><code>x = "&lt;b&gt;"\n\ny = 1</code></pre>'
        "</div></li><li><p>four</p></li></ol><blockquote><p>quoted</p></blockquote>"
        "<table><thead><tr><th>a</th><th>b</th></tr></thead>"
        "<tbody><tr><td>1</td><td>2</td></tr></tbody></table><hr><p>The end.</p>"
    )
    everything = "\n\n".join([*VERBATIM, *(text for text, _, _ in MARKED)])
    assert html(page, everything, 3) == html(page, everything, len(everything))
    assert [found(page, text, "p") for text in VERBATIM] == [[text] for text in VERBATIM]
    assert [(text, where, found(page, text, where)) for text, where, _ in MARKED] == MARKED


def test_code_is_copied_and_stays_selected_while_it_streams(staged, stand_in):
    code, copy = staged.locator("pre"), button(staged, "Copy code")
    staged.keyboard.type("Code\n")
    stand_in.say(content="- Run:\n  ```sh\n  first\n")
    copy.hover()
    staged.mouse.down()
    stand_in.say(content="  more\n" * 50)  # enough to scroll
    expect(code).to_contain_text("more")
    staged.mouse.up()
    assert paste(staged) == "first" + "\nmore" * 50

    code.dblclick(position={"x": 25, "y": 20})
    stand_in.say(content="  last\n  ```\n\nOne\n\nTwo\n\nThree")
    expect(staged.locator(".answer")).to_contain_text("Three")
    assert staged.evaluate("getSelection().toString()") == "first"


def test_the_reasoning_is_open_until_the_answer_and_then_the_readers(staged, stand_in):
    fold, thoughts = staged.locator("details"), staged.locator("details div")
    staged.keyboard.type("Think\n")
    stand_in.say(reasoning_content="<i>Hm")
    expect(thoughts).to_be_visible()
    stand_in.say(content="It is ")
    expect(thoughts).to_be_hidden()
    fold.get_by_text("Reasoning").click()
    stand_in.say(content=r"\(\pi r^2\).")
    stand_in.finish()
    expect(staged.locator(".answer msup")).to_be_visible()
    expect(thoughts).to_be_visible()
    expect(staged.locator("#send")).to_be_visible()
    staged.reload()
    expect(thoughts).to_have_text("<i>Hm")
    expect(thoughts).to_be_hidden()
