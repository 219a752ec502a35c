"""Pages as a browser shows them."""

import shutil
from pathlib import Path

import pytest

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
QUIET = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)
STORED = Path(__file__).parents[1] / "runs/format-1"

# For each image, the share of its pixels that have a colour. Axes and text alone are grey.
COLOURED = """() => [...document.images].map(image => {
    if (!image.naturalWidth) return 0;
    const canvas = new OffscreenCanvas(image.naturalWidth, image.naturalHeight).getContext("2d");
    canvas.drawImage(image, 0, 0);
    const rgba = canvas.getImageData(0, 0, image.naturalWidth, image.naturalHeight).data;
    let count = 0;
    for (let i = 0; i < rgba.length; i += 4) count += Math.abs(rgba[i] - rgba[i + 2]) > 60;
    return 4 * count / rgba.length;
})"""


@pytest.fixture
def visit():
    """Open a file on a phone's screen, and give what is wrong with it."""
    if CHROMIUM is None:
        pytest.skip("needs chromium on the PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET.split())

        def faults(path, figures):
            page, found = browser.new_page(viewport={"width": 375, "height": 700}), set()
            own = (path.resolve().as_uri(), "data:")
            page.on("request", lambda r: r.url.startswith(own) or found.add("request"))
            page.on("console", lambda m: m.type in ("error", "warning") and found.add("console"))
            page.on("pageerror", lambda _: found.add("console"))
            page.goto(own[0])
            if sum(share > 1e-3 for share in page.evaluate(COLOURED)) != figures:
                found.add("figures")
            if page.evaluate("document.documentElement.scrollWidth > innerWidth"):
                found.add("overflow")
            return found

        yield faults
        browser.close()


@pytest.mark.slow
def test_pages_draw_their_figures_fit_a_phone_and_ask_for_nothing(visit, finished, ask):
    drawn = {path.stem for path in finished.figures.glob("*.pdf")}
    assert visit(finished.report, len(drawn - {"position"})) == set()  # Untrained, it has none.
    comparison = ask("show", finished.path, STORED / "monitor")["report"]
    assert visit(Path(comparison), 1) == set()

    Path("broken.html").write_text('<img src="absent.png"><p style="width: 900px">Wide</p>')
    assert visit(Path("broken.html"), 1) == {"request", "console", "figures", "overflow"}
