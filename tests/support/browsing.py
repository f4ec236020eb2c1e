"""Using the review page and the report in Chromium."""

from playwright.sync_api import expect

from support.reviewing import sampled

TREES = [sampled(f"Problem {name}?", (["One.\n", "Two.\n", f"End of {name}."], False)) for name in "abc"]
FORMULAS = [
    r"Take $\sqrt{\dfrac{1}{2}}$, $0.\overline{234}$ and $7 \quad 8$.",
    "So $$" + " + ".join(map(str, range(100, 140))) + " = 4780$$",
    r"$\text{The number of all the apples that are left in the basket at the end of the day} = 5$",
]

expect.set_options(timeout=120_000)


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def expect_saved(page, *shown):
    expect(page.locator(".step[data-state=saved] .rating")).to_have_text(list(shown))


def expect_problem(page, name):
    expect(page.locator(".question")).to_contain_text(f"Problem {name}?")


def check_formulas(page, within):
    """Of `FORMULAS`: they are drawn in the page's own font, with nothing cut off or left out."""

    def box(selector):
        return within.locator(selector).first.bounding_box()

    assert page.evaluate("document.fonts.ready.then(fonts => [...fonts].map(each => each.status))") == ["loaded"]
    devtools = page.context.new_cdp_session(page)
    devtools.send("DOM.enable")
    devtools.send("CSS.enable")
    root = devtools.send("DOM.getDocument")["root"]["nodeId"]
    digit = devtools.send("DOM.querySelector", {"nodeId": root, "selector": "msqrt mn"})
    assert [each["isCustomFont"] for each in devtools.send("CSS.getPlatformFontsForNode", digit)["fonts"]] == [True]
    assert box("msqrt")["height"] > box("msqrt mfrac")["height"]
    expect(within.locator(":has(> mn:text-is('234'))").first).to_have_css("border-top-style", "solid")
    assert box("mn:text-is('8')")["x"] - box("mn:text-is('7')")["x"] > 2.5 * box("mn:text-is('7')")["width"]
    assert within.locator(".text").evaluate_all("all => all.every(each => each.scrollWidth <= each.clientWidth)")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
