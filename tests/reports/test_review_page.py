"""The review page, opened from disk in Chromium. Without one on the PATH, these tests skip."""

import csv
import os
import shutil
import time

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.wheel_input import ScrollOrigin
from selenium.webdriver.support.wait import WebDriverWait

import mpunet_variants as mpv
from helpers import BALL, blob_scan, rewrite, save
from mpunet_variants.inference.prediction_folder import read_review
from mpunet_variants.support.tables import read_table

pytestmark = [pytest.mark.xdist_group("browser"), pytest.mark.filterwarnings("ignore::mpunet_variants.MpvWarning")]

ODD = "=é <b>&#%'"
FLAGS = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
# The box and the count of the leading view's pixels that have the first class's colour, or any class's.
BALL_PIXELS = """
const canvas = document.querySelectorAll(".leading canvas")[1], {width, height} = canvas, xs = [], ys = [];
const {data} = canvas.getContext("2d").getImageData(0, 0, width, height);
for (let n = 0; n < width * height; n++) {
  const blue = data[4 * n + 2] - data[4 * n];
  if (data[4 * n + 3] > 50 && (arguments[0] ? Math.abs(blue) : blue) > 100) xs.push(n % width), ys.push(n / width | 0);
}
const span = (all) => [all.reduce((a, b) => Math.min(a, b), 1e9), all.reduce((a, b) => Math.max(a, b), 0) + 1];
return {count: xs.length, xs: span(xs), ys: span(ys), size: [width, height]};
"""
# Nobody can click the system's dialog here, so this stands in for the folder that it would give.
FOLDER = """
const [name, files] = arguments;
window.files = files;
window.showDirectoryPicker = async () => ({name, async getFileHandle(file, options) {
  if (!(file in files) && !options?.create) throw new DOMException("", "NotFoundError");
  return {
    getFile: async () => new Blob([files[file]]),
    createWritable: async () => ({write(text) { files[file] = text; }, close() {}}),
  };
}});
"""


class Page:
    def __init__(self, browser, downloads):
        self.browser, self.downloads = browser, downloads
        browser.execute_cdp_cmd("Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(downloads)})

    def until(self, condition):
        return WebDriverWait(self.browser, 60, 0.02).until(lambda _: condition())

    def settle(self):
        self.until(lambda: self.browser.execute_script("return isShown"))

    def open(self, folder):
        self.browser.get((folder / "qc.html").as_uri())
        self.settle()

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def text(self, selector):
        return self.find(selector).text

    def rows(self):
        script = "return [...document.querySelectorAll('#rows div')].map((row) => row.title)"
        return self.browser.execute_script(script)

    def press(self, *keys):
        for key in keys:
            ActionChains(self.browser, duration=0).send_keys(key).perform()
            self.settle()

    def go_to(self, case):
        self.browser.find_elements("css selector", "#rows div")[self.rows().index(case)].click()
        self.settle()

    def download(self):
        self.find("#download").click()
        self.until((self.downloads / "review.csv").exists)
        self.until(lambda: self.text("#saving").startswith("Downloaded"))
        return self.downloads / "review.csv"


@pytest.fixture(scope="module")
def browser():
    program, driver = shutil.which("chromium") or shutil.which("google-chrome"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("chromium and chromedriver are not on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in [*FLAGS.split(), "disable-sync", "window-size=1300,900", *["no-sandbox"] * is_root]:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


@pytest.fixture
def page(browser, tmp_path):
    yield Page(browser, tmp_path / "downloads")
    assert [line for line in browser.get_log("browser") if "ERR_FILE_NOT_FOUND" not in line["message"]] == []


@pytest.fixture(scope="module")
def scans(trained, unseen, tmp_path_factory):
    folder = shutil.copytree(unseen / "images", tmp_path_factory.mktemp("review") / "scans")
    image, labels, affine = blob_scan(60)
    save(folder / f"{ODD}.nii", np.where(labels == BALL, image - 90, image), affine)
    mpv.predict(trained, folder, folder.parent / "out")
    return folder


@pytest.fixture
def out(scans, tmp_path):
    return shutil.copytree(scans.parent / "out", tmp_path / "my #1 ü")


@pytest.fixture
def predict(trained, scans, out):
    def again(inputs=scans, **options):
        mpv.predict(trained, inputs, out, **options)
        again.time += 10  # a browser has a page's time only to the second
        os.utime(out / "qc.html", (again.time, again.time))

    again.time = time.time()
    return again


def test_cases_are_listed_worst_first_and_filtered(page, out):
    page.open(out)
    assert page.rows() == [ODD, *pd.read_csv(out / "qc.csv")["case"][1:]]
    assert (page.text("#case"), "empty: ball" in page.text("#flags")) == (f"1. {ODD}", True)
    assert len(page.browser.find_elements("css selector", "#views figure")) == 3
    page.press("n", Keys.ARROW_RIGHT, "p")
    assert page.text("#case") == f"2. {page.rows()[1]}"
    page.find("#flagged").click()
    assert (page.rows(), page.text("#case")) == ([ODD], f"1. {ODD}")
    page.find("#search").send_keys("a case")
    assert (page.rows(), page.text("#counts")) == ([], "0 accepted, 0 rejected, 4 to go")


def test_the_scans_to_label_next_are_listed_in_their_turns(page, out):
    page.open(out)
    page.find("#wanted").click()
    turns = {row["label_next"]: row["case"] for row in read_table(out / "qc.csv", ["case"]) if row["label_next"]}
    assert len(turns) > 1 and page.rows() == [turns[turn] for turn in sorted(turns)]


def test_outlines_lie_on_the_labels_of_the_slice_that_is_named(page, out):
    page.open(out)
    page.go_to("case_50")
    stored = nib.load(out / "case_50.nii.gz")
    scan, planes = nib.as_closest_canonical(stored), set()
    for _ in range(3):
        name, number, *_ = page.text(".leading figcaption").split()
        axis = ["sagittal", "coronal", "axial"].index(name)
        index = -int(number) if "LPI"[axis] in nib.aff2axcodes(stored.affine) else int(number) - 1
        labels = np.rot90(np.take(scan.dataobj, index, axis))
        seen, spacing = page.browser.execute_script(BALL_PIXELS, "any"), np.delete(scan.header.get_zooms(), axis)
        extent = spacing * labels.shape[::-1]
        scale = min(seen["size"] / extent)
        for n, (key, at) in enumerate(zip(("xs", "ys"), np.nonzero(labels)[::-1], strict=True)):
            edges_mm = np.array([at.min(), at.max() + 1]) * spacing[n] - extent[n] / 2
            np.testing.assert_allclose(seen[key], seen["size"][n] / 2 + scale * edges_mm, atol=2)
        assert min(seen["size"]) > 500
        planes.add(name)
        page.press("v")
    assert len(planes) == 3

    ActionChains(page.browser, duration=0).move_to_element(page.find(".leading")).click().perform()
    captions = [each.text.split() for each in page.browser.find_elements("css selector", ":not(.leading) > figcaption")]
    assert [abs(int(words[1]) - (int(words[3]) + 1) / 2) <= 0.5 for words in captions] == [True, True]


def test_slices_scroll_and_outlines_switch_off(page, out):
    page.open(out)
    page.go_to("case_50")
    first, outline = page.text(".leading figcaption"), page.browser.execute_script(BALL_PIXELS)
    page.press(Keys.ARROW_UP)
    assert abs(int(page.text(".leading figcaption").split()[1]) - int(first.split()[1])) == 1
    ActionChains(page.browser).scroll_from_origin(ScrollOrigin.from_element(page.find(".leading")), 0, 100).perform()
    page.until(lambda: page.text(".leading figcaption") == first)
    page.press("o")
    assert page.browser.execute_script(BALL_PIXELS)["count"] == 0
    page.press("f")
    assert page.browser.execute_script(BALL_PIXELS)["count"] > 5 * outline["count"] > 0
    page.press("f", "o", "+")
    assert np.ptp(page.browser.execute_script(BALL_PIXELS)["xs"]) == pytest.approx(1.25 * np.ptp(outline["xs"]), abs=3)
    page.find("#classes input").click()
    assert page.browser.execute_script(BALL_PIXELS)["count"] == 0


def test_verdicts_survive_a_reload_and_reach_mpv(page, out, predict, tmp_path):
    note = '=1+1, "a" ré; <i>'
    page.open(out)
    cases = page.rows()
    page.press("t", note, Keys.ENTER, "r", "a", "a", "p", "c")
    page.open(out)
    assert (page.text("#counts"), page.text("#case")) == ("1 accepted, 1 rejected, 2 to go", f"3. {cases[2]}")
    assert page.text("#saving") == "2 not saved in review.csv"
    page.open(shutil.copytree(out, tmp_path / "other"))
    assert page.text("#counts") == "0 accepted, 0 rejected, 4 to go"

    page.open(out)
    saved = page.download()
    assert [line[:3] for line in csv.reader(saved.read_text("utf-8-sig").splitlines())] == [
        ["case", "verdict", "note"],
        [f"'{ODD}", "reject", f"'{note}"],
        [cases[1], "accept", ""],
    ]
    predict()
    page.open(out)
    assert page.text("#saving") == "2 not saved in review.csv"  # as the download never reached the folder

    shutil.move(saved, out)
    review = read_review(out)
    assert (review.verdicts, review.rows[0].note) == ({ODD: "reject", cases[1]: "accept"}, note)
    predict()
    page.open(out)
    assert page.text("#saving") == "Nothing to save"
    page.browser.execute_script("localStorage.clear()")
    page.open(out)
    assert (page.text("#verdict"), page.find("#note").get_property("value")) == ("rejected", note)


def test_typed_rows_and_columns_are_saved_again_and_a_later_word_wins(page, out, predict):
    (out / "review.csv").write_text(
        "Case;Verdict;Reader\nCASE_50;Accept;AB\ncase_51;reject;</script>\ngone;reject;EF\n"
    )
    predict()
    page.open(out)
    assert (page.text("#counts"), "gone" in page.text("#messages")) == ("1 accepted, 1 rejected, 2 to go", True)
    page.go_to("case_50")
    page.press("r")
    table = pd.read_csv(shutil.copy(page.download(), out), index_col="case")
    assert table["Reader"].to_dict() == {"case_50": "AB", "case_51": "</script>", "gone": "EF"}
    assert read_review(out).verdicts == {"case_50": "reject", "case_51": "reject"}

    table.assign(verdict="accept", note="on second thoughts").to_csv(out / "review.csv")
    predict()
    page.open(out)
    assert (page.text("#counts"), page.text("#saving")) == ("2 accepted, 0 rejected, 2 to go", "Nothing to save")


def test_neither_a_verdict_nor_an_outline_outlives_its_label_map(page, scans, out, predict):
    page.open(out)
    page.go_to("case_50")
    page.press("r")
    rewrite(out / "case_50.nii.gz", lambda labels: labels * (labels != BALL))
    predict(scans / "case_51.nii.gz")
    page.open(out)
    page.go_to("case_50")
    assert (page.text("#verdict"), "was rejected" in page.text("#history")) == ("no verdict", True)
    assert "of an earlier label map" in page.text("#instead")
    predict()
    page.open(out)
    assert (page.text("#figures"), page.browser.execute_script(BALL_PIXELS)["count"]) == ("corrected by hand", 0)
    page.press("t", "redrawn", Keys.ENTER)
    shutil.move(page.download(), out)
    assert read_review(out).verdicts == {}


def test_saving_in_the_folder_spares_other_folders_and_unread_rows(page, out):
    page.open(out)
    page.press("r")
    for name, html in [("other", (out / "qc.html").read_text()), (out.name, "another page")]:
        page.browser.execute_script("byId('alert').hidden = true;" + FOLDER, name, {"qc.html": html})
        page.press("s")
        page.until(lambda: page.text("#alert").startswith("Choose the folder of this page"))
    page.browser.execute_script(FOLDER, out.name, {"qc.html": (out / "qc.html").read_text()})
    page.press("s", "a")
    page.until(lambda: page.text("#saving") == "Saved in review.csv")
    (out / "review.csv").write_text(page.browser.execute_script("return files['review.csv']"), "utf-8")
    assert read_review(out).verdicts == {ODD: "reject", page.rows()[1]: "accept"}

    page.browser.execute_script("files['review.csv'] = 'typed since'")
    page.press("a")
    page.until(lambda: "left as it is" in page.text("#alert"))
    assert page.browser.execute_script("return files['review.csv']") == "typed since"
    assert page.text("#saving") == "1 not saved in review.csv"


def test_a_tab_that_was_left_open_follows_the_newer_page(page, out, predict):
    page.open(out)
    earlier = page.browser.current_window_handle
    (out / "review.csv").write_text("case,verdict\ncase_50,reject\n")
    predict()
    page.browser.switch_to.new_window("tab")
    page.open(out)
    page.go_to("case_51")
    page.press("a")
    page.browser.close()
    page.browser.switch_to.window(earlier)
    counts = "return document.getElementById('counts')?.textContent"
    page.until(lambda: page.browser.execute_script(counts) == "1 accepted, 1 rejected, 2 to go")


def test_an_earlier_releases_thumbnail_is_shown_as_it_is(page, out):
    (out / f"qc/{ODD}.js").unlink()
    page.open(out)
    assert page.find("#instead img").get_property("naturalWidth") > 0
    page.press("r")
    assert page.text("#counts") == "0 accepted, 1 rejected, 3 to go"
