"""The tutorial, the bars and the explorer in a real JupyterLab on loopback, driven through a browser."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pytest
from browser import open_page, require_chromium
from nbformat.v4 import new_code_cell, new_notebook
from playwright.sync_api import expect

ROOT = Path(__file__).parents[1]
PATIENCE = 600_000  # Milliseconds. The first run on a machine compiles the kernels.
MOMENT = 30_000


@pytest.fixture
def lab(tmp_path):
    """The address and token of a JupyterLab that has the tutorial, without its outputs, and none of your settings."""
    require_chromium()
    tutorial = json.loads((ROOT / "nbs/00_start/01_tutorial.ipynb").read_text(encoding="utf-8"))
    for cell in tutorial["cells"]:
        cell.update({"outputs": [], "execution_count": None} if cell["cell_type"] == "code" else {})
    smaller = json.dumps(tutorial).replace("movietweetings-100k", "movielens-small")
    (tmp_path / "tutorial.ipynb").write_text(smaller, encoding="utf-8")
    shutil.copy(ROOT / "nbs/00_start/explorer.png", tmp_path)
    folders = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"]
    environment = os.environ | {name: str(tmp_path / name) for name in folders} | {"JUPYTER_TOKEN": secrets.token_hex()}
    options = [
        *"--no-browser --allow-root --ip=127.0.0.1 --port=0 --expose-app-in-browser".split(),
        "--LabApp.news_url=None",  # These three would make it call out.
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    with subprocess.Popen([sys.executable, "-m", "jupyterlab", *options], cwd=tmp_path, env=environment) as server:
        try:
            deadline = time.monotonic() + 120
            while not list(tmp_path.glob("JUPYTER_RUNTIME_DIR/jpserver-*-open.html")):  # Written after the address.
                assert server.poll() is None and time.monotonic() < deadline, "JupyterLab did not start"
                time.sleep(0.2)
            info = json.loads(next(tmp_path.glob("JUPYTER_RUNTIME_DIR/jpserver-*.json")).read_text())
            yield info["url"], info["token"]
        finally:
            server.terminate()


def open_notebook(page, lab, name):
    home, token = lab
    page.set_default_timeout(PATIENCE)
    page.goto(f"{home}lab/tree/{name}?token={token}")
    page.wait_for_function("window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'")


def code_cells(page):
    cells = page.evaluate("jupyterapp.shell.currentWidget.model.toJSON().cells")
    return [cell for cell in cells if cell["cell_type"] == "code"]


def in_kernel(page, code):
    """What `code` prints in the notebook's kernel, read as JSON."""
    run = """async code => {
      const kernel = jupyterapp.shell.currentWidget.sessionContext.session.kernel;
      const future = kernel.requestExecute({code}), printed = [];
      future.onIOPub = message => printed.push(message.content.text ?? message.content.evalue ?? "");
      await future.done;
      return printed.join("");
    }"""
    return json.loads(page.evaluate(run, f"import json\n{code}"))


def test_the_tutorial_runs_with_a_bar_that_goes_and_nothing_in_red(lab):
    with open_page(lab[0], height=1000) as (page, outside):
        open_notebook(page, lab, "tutorial.ipynb")
        page.evaluate("() => { window.finished = jupyterapp.commands.execute('notebook:run-all-cells'); }")
        page.wait_for_function(
            "JSON.stringify(jupyterapp.shell.currentWidget.model.toJSON()).match(/<progress value[^>]*><.progress> /)"
        )
        assert page.evaluate("window.finished")
        code = code_cells(page)
    assert outside == []
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    outputs = [output for cell in code for output in cell["outputs"]]
    assert not [output for output in outputs if output["output_type"] == "error" or output.get("name") == "stderr"]
    assert {"text/html", "image/png"} <= {kind for output in outputs for kind in output.get("data", {})}
    assert "noverec-note" in json.dumps(outputs) and "<progress" not in json.dumps(outputs)


def test_a_sliders_setting_goes_back_into_code_and_gives_the_list_on_screen(lab, blend_run, tmp_path):
    blend_run.save(tmp_path / "run")
    source = "import noverec_nb as nr\nresult = nr.Result.load('run')\nexplorer = result.explore()\nexplorer"
    kernel = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(new_notebook(cells=[new_code_cell(source)], metadata={"kernelspec": kernel}), tmp_path / "own.ipynb")
    with open_page(lab[0], width=1366, height=768) as (page, outside):
        open_notebook(page, lab, "own.ipynb")
        assert page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells')")
        listing, line = page.locator(".widget-html ol li"), page.locator(".widget-html code")
        numbers = page.locator(".widget-html", has_text="On validation")
        expect(listing).to_have_count(10, timeout=MOMENT)
        page.set_default_timeout(MOMENT)
        first_list = listing.all_inner_texts()
        chosen = blend_run.metrics.query("system == 'discovery' and split == 'validation'").iloc[0]
        assert f"accuracy {chosen['NDCG@10']:.4f}" in numbers.inner_text()
        knobs = {name: value for name, value in blend_run.chosen.items() if name != "method"}
        assert knobs.pop("value") == knobs.pop("fairness") == 0  # Without values or providers, they have no slider.
        assert in_kernel(page, "print(json.dumps(explorer.setting))") == knobs

        for part in [numbers, listing.last, page.get_by_role("button", name="Reset")]:  # On a laptop, with no scrolling
            expect(part).to_be_in_viewport(ratio=1)
        page.screenshot(path=tmp_path / "explorer.png")

        page.get_by_text("The signals").click()
        for name, place in {"diversity": 0.9, "itemknn signal": 0.15}.items():
            track = page.locator(".widget-slider", has_text=name).locator(".noUi-base")
            track.click(position={"x": place * track.bounding_box()["width"], "y": 1})
            expect(line).to_contain_text(name.split()[0], timeout=MOMENT)
        user = page.locator(".widget-dropdown option:checked").inner_text()
        titles = f"recommender.recommend(users=[{user!r}])['title'].tolist()"
        served = in_kernel(page, f"{line.inner_text()}\nprint(json.dumps({titles}))")
        expect(listing).to_have_text(served)
        assert served != first_list and "no guarantee" in page.inner_text(".jp-OutputArea")

        page.get_by_role("button", name="Reset").click()
        expect(listing).to_have_text(first_list, timeout=MOMENT)
        expect(line).to_have_text("recommender = result.recommender()")
        assert in_kernel(page, "print(json.dumps(explorer.setting))") == knobs
    assert outside == []
