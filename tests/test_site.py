"""The built site, as a browser shows it."""

import json
import re
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import unquote, urldefrag

import pytest
from browser import open_page, overflow
from chapters import CHAPTERS, ROOT, address
from conftest import require
from playwright.sync_api import expect
from typer.main import get_command

from noverec_nb.api.cli import app

SITE = ROOT / "_docs"
PHONE = 375
READ_PAGE = """() => {
  const all = (selector, value) => [...document.querySelectorAll(selector)].map(value);
  const prose = document.querySelector("main").cloneNode(true);
  prose.querySelectorAll("pre, code, math, style, script").forEach(node => node.remove());
  return {
    links: all("a[href]", link => link.href),
    sidebar: all("#quarto-sidebar a.sidebar-link[href]", link => link.href),
    ids: all("[id]", node => node.id),
    images: all("main img", image => ({loaded: image.naturalWidth > 0, alt: image.alt})),
    formulas: all("math", node => node.tagName).length,
    cut: all("main math[display=block], main [id^=api-] pre, main li", node => node.scrollWidth - node.clientWidth),
    unmarked: all("main .scroller:not(.scrolls)", node => node.scrollWidth - node.clientWidth),
    shrunk: all("main .scroller img", image => image.width / image.naturalWidth),
    outputs: all(".cell-output", node => node.textContent).join(" "),
    prose: prose.textContent,
  };
}"""


class Handler(SimpleHTTPRequestHandler):
    """Serves the site from a sub-folder, as GitHub Pages does, so a link that starts at the root is broken."""

    def translate_path(self, path):
        return super().translate_path(path.removeprefix("/book") if path.startswith("/book/") else "/missing")

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def home():
    require((SITE / "index.html").exists(), "needs the site: run .ci/site")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=SITE)) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/book/"
        server.shutdown()


def faults_of(page):
    found = re.findall(r".{0,30}(?:\$|\\[a-zA-Z]{2,}|:::|\]\(|\|-{3}|`|## |\*\*).{0,30}", page["prose"])
    faults = [f"raw formula or Markdown: {text}" for text in found]
    faults += ["a traceback"] * ("Traceback" in page["outputs"])
    faults += ["a figure that is missing, or has no alt text" for image in page["images"] if not all(image.values())]
    faults += ["a formula or a list of options that is cut off" for excess in page["cut"] if excess > 1]
    faults += ["a table or figure that does not show that it scrolls" for excess in page["unmarked"] if excess > 1]
    faults += ["a figure at under half its size" for scale in page["shrunk"] if scale < 0.5]
    return faults + ["wider than a phone"] * (page["overflow"] > 0)


def test_every_page_is_whole_and_every_link_leads_somewhere(home):
    book = list(map(address, CHAPTERS))
    pages, faults = {}, []
    with open_page(home, width=PHONE) as (page, outside):
        page.on("pageerror", lambda error: faults.append((page.url, str(error))))
        page.on("response", lambda reply: reply.status >= 400 and faults.append((page.url, reply.url)))
        for name in book:
            page.goto(home + name)
            pages[name] = page.evaluate(READ_PAGE) | {"overflow": overflow(page)}

    def target(link):
        url, anchor = urldefrag(link)
        return url.removeprefix(home) or "index.html", unquote(anchor)

    for name, page in pages.items():
        faults += [(name, fault) for fault in faults_of(page)]
        for other, anchor in {target(link) for link in page["links"] if "127.0.0.1" in link}:
            if other not in pages or anchor not in ["", *pages[other]["ids"]]:
                faults.append((name, f"a broken link to {other}#{anchor}"))
    assert not faults, "\n".join(map(str, faults))
    assert outside == []
    assert [target(link)[0] for link in pages["index.html"]["sidebar"]] == book
    assert pages["05_rerank/mmr.html"]["formulas"] and pages["index.html"]["images"]


def test_search_finds_a_chapter_whose_code_unfolds(home):
    with open_page(home) as (page, outside):
        page.goto(home)
        page.locator("#quarto-search button").click()
        page.locator(".aa-Input").fill("maximal marginal relevance")
        page.locator('.aa-Panel a[href*="05_rerank/mmr.html"]').first.click()
        expect(page.locator("h1.title")).to_have_text("Maximal marginal relevance")
        source = page.locator(".exported", has=page.locator("#api-MMR")).locator("details")
        expect(source.locator("pre")).to_be_hidden()
        source.locator("summary").click()
        expect(source.locator("pre")).to_be_visible()
    assert outside == []


@pytest.mark.parametrize(
    ("words", "own_page"),
    {
        "MMR": "01_course/mmr.html",
        "ILD": "01_course/ild.html",
        "EPC": "01_course/epc.html",
        "NDCG": "01_course/ndcg.html",
        "nr.run": "08_reference/names.html",
        "own data": "02_guides/your_data.html",
        "own model": "02_guides/(your_lists|production).html",
        "install": "index.html",
    }.items(),
)
def test_search_finds_a_words_own_page_first(home, words, own_page):
    with open_page(home) as (page, _):
        page.goto(home)
        page.locator("#quarto-search button").click()
        page.locator(".aa-Input").fill(words)
        expect(page.locator(".aa-Panel a[href]").first).to_have_attribute("href", re.compile(own_page))


def test_the_keyboard_opens_a_group_of_the_sidebar(home):
    with open_page(home) as (page, _):
        page.goto(home)
        chapter = page.locator("#quarto-sidebar a", has_text="The best-seller trap")
        expect(chapter).to_be_hidden()
        for _ in range(20):
            page.keyboard.press("Tab")
            if page.evaluate("document.activeElement.textContent.trim()") == "The course":
                break
        page.keyboard.press("Enter")
        expect(chapter).to_be_visible()


def test_on_a_phone_a_table_keeps_its_row_labels_as_it_scrolls(home):
    with open_page(home, width=PHONE) as (page, _):
        page.goto(home + "01_course/experiment.html")
        frame = page.locator(".scroller.scrolls", has=page.locator("table")).first
        label = frame.locator("tbody tr > :first-child").first
        before = label.bounding_box()["x"]
        assert frame.evaluate("frame => (frame.scrollLeft = 1000, frame.scrollLeft)") > 50
        assert label.bounding_box()["x"] == pytest.approx(before, abs=1)


def test_an_answer_is_folded_until_it_is_asked_for(home):
    with open_page(home) as (page, _):
        page.goto(home + "01_course/ndcg.html")
        answer = page.locator("details.answer").first
        expect(answer.get_by_text("The NDCG is 1/3.")).to_be_hidden()
        answer.locator("summary").click()
        expect(answer.get_by_text("The NDCG is 1/3.")).to_be_visible()


def test_the_search_index_holds_no_tex(home):
    texts = [entry["text"] for entry in json.loads((SITE / "search.json").read_text(encoding="utf-8"))]
    assert any("∑" in text for text in texts)
    assert [text[:80] for text in texts if re.search(r"\\(frac|sum|mathrm)\b", text)] == []


def test_a_row_with_two_labels_shows_both_as_its_table_scrolls(home):
    with open_page(home, width=PHONE) as (page, _):
        page.goto(home + "07_studies/paper.html")
        labels = page.locator("table.dataframe").first.locator("tbody tr > :first-child").all_inner_texts()
    assert labels[3:5] == ["hybrid-before · paper", "hybrid-before · ours, validation"] and len(set(labels)) == 15


def test_on_a_phone_the_reference_lists_its_contents_and_each_command_has_its_own_options(home):
    with open_page(home, width=PHONE) as (page, _):
        page.goto(home + "08_reference/commands.html")
        page.get_by_text("On this page").last.click()
        page.locator("details.contents").get_by_text("noverec blend").click()
        expect(page.locator("#noverec-blend h2")).to_be_in_viewport()
        for name, command in get_command(app).commands.items():
            shown = [each for each in command.params if not getattr(each, "hidden", False)]
            expect(page.locator(f"#noverec-{name} li")).to_have_count(len(shown))
