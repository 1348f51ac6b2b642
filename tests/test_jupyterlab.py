"""The tutorial in a real JupyterLab on loopback, driven through a browser."""

import json
import os
import secrets
import subprocess
import sys
import time
from pathlib import Path

import pytest
from browser import open_page, require_chromium
from playwright.sync_api import expect

ROOT = Path(__file__).parents[1]
PATIENCE = 600_000  # Milliseconds. The first run on a machine compiles the kernels.


@pytest.fixture
def lab(tmp_path):
    """The address and token of a JupyterLab that has the tutorial, without its outputs, and none of your settings."""
    require_chromium()
    tutorial = json.loads((ROOT / "nbs/00_start/01_tutorial.ipynb").read_text(encoding="utf-8"))
    for cell in tutorial["cells"]:
        cell.update({"outputs": [], "execution_count": None} if cell["cell_type"] == "code" else {})
    (tmp_path / "tutorial.ipynb").write_text(json.dumps(tutorial), encoding="utf-8")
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


def test_the_tutorial_runs_and_a_slider_changes_the_list(lab, tmp_path):
    home, token = lab
    with open_page(home, height=1000) as (page, outside):
        page.set_default_timeout(PATIENCE)
        page.goto(f"{home}lab/tree/tutorial.ipynb?token={token}")
        page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
        )
        assert page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells')")
        cells = page.evaluate("jupyterapp.shell.currentWidget.model.toJSON().cells")
        code = [cell for cell in cells if cell["cell_type"] == "code"]
        assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
        outputs = [output for cell in code for output in cell["outputs"]]
        assert "error" not in [output["output_type"] for output in outputs]
        assert {"text/html", "image/png"} <= {kind for output in outputs for kind in output.get("data", {})}

        slider = page.locator(".widget-slider", has_text="diversity")
        listing, numbers = page.locator(".widget-html ol"), page.locator(".widget-html p", has_text="On validation")
        expect(listing.locator("li")).to_have_count(10, timeout=PATIENCE)
        before = listing.text_content(), numbers.text_content()
        track = slider.locator(".noUi-base")
        track.click(position={"x": track.bounding_box()["width"] - 1, "y": 1})
        expect(listing).not_to_have_text(before[0], timeout=PATIENCE)
        expect(numbers).not_to_have_text(before[1], timeout=PATIENCE)
        page.screenshot(path=tmp_path / "explorer.png")
    assert outside == []
