"""The guides are followed as written, and their reports are worked in a browser and compared with their tables."""

import io
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from browser import numbers, opened, pixels, plotted, read_table, table_of, until
from manual import follow
from pypdf import PdfReader

import petlens
from petlens.imaging.resampling import sample
from petlens.io.images.nifti import read_nifti
from petlens.io.site_file import read_site

MARK, BORDER, CROSS = [255, 255, 255], [86, 180, 233], [0, 230, 118]
PAGES = {"focus": "epilepsy.md", "dynamic": "receptor.md", "plan": "plan.md", "audited": "audit.md"}


@pytest.fixture(scope="module")
def followed(tmp_path_factory):
    """What each guide's Python leaves, by the folder that the guide makes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("studies"))
        follow("index.md")
        yield {folder: follow(page) for folder, page in PAGES.items()}


def tsv(path):
    return pd.read_csv(path, sep="\t")


def point_mm(viewer):
    texts = viewer.locator(".plane output").all_text_contents()
    return np.array([float(re.search(r"-?\d+", text)[0]) for text in texts[::-1]])


def test_a_sites_first_day(followed):
    follow("site.md")
    assert read_site(Path("site/site.toml")).axes == petlens.Axes("LPS")


def test_the_epilepsy_guide_finds_the_focus_and_no_other(followed):
    named = followed["focus"]["pairs"].query("p < 0.05").set_index("left")["asymmetry"]
    assert "left temporal cortex" in named and set(named.index) <= {"left temporal cortex", "left hippocampus"}
    assert named["left temporal cortex"] == pytest.approx(2 * (0.75 - 1) / 1.75, abs=0.07)


def test_the_receptor_guide_finds_the_binding_potential(followed):
    assert followed["dynamic"]["fit"]["bp"] == pytest.approx(2.5, rel=0.15)


def test_a_region_or_pair_leads_to_its_place_and_is_marked(followed):
    table, labels = tsv("focus/regional.tsv").set_index("name"), read_nifti("focus/aligned_labels.nii.gz")
    with opened(Path("focus")) as page:
        shown, viewer = read_table(page, "Regional values"), page.locator(".viewer").first
        np.testing.assert_allclose(numbers(shown["activity"]), table["activity"][shown["name"]], rtol=0.006)
        assert pixels(viewer, MARK)[0] == 0
        table_of(page, "Regional values").get_by_text("right putamen").click()
        putamen = labels.holding((labels.data == table["index"]["right putamen"]).astype("f4"))
        assert sample(putamen, point_mm(viewer)[None]) > 0.9 and pixels(viewer, MARK)[1] > 0.55
        assert viewer.locator(".here").text_content().startswith("Here: right putamen")
        assert set(page.locator("tr[aria-selected=true] td:first-child").all_text_contents()) == {"right putamen"}

        top = read_table(page, "Left against right").iloc[0]
        assert f"{top['lower']} is {top['deficit']} lower" in page.locator(".verdicts dd").nth(1).text_content()
        table_of(page, "Left against right").locator("tbody tr").first.click()
        assert page.locator(".chosen").first.inner_text().split("\n") == [
            "left temporal cortex ×",
            "right temporal cortex ×",
        ]
        assert point_mm(viewer)[0] < -20 and pixels(viewer, MARK)[1] == pytest.approx(0.5, abs=0.06)

        page.locator(".chosen button").first.click()
        assert pixels(viewer, MARK)[1] > 0.6
        canvas = viewer.locator(".slice canvas").first
        canvas.click(position={"x": 0.28 * canvas.bounding_box()["width"], "y": 0.5 * canvas.bounding_box()["height"]})
        assert page.locator(".chosen").first.inner_text().startswith("left ") and pixels(viewer, CROSS)[1] < 0.35


def test_inner_borders_lie_over_the_t1_and_the_bar_has_its_unit(followed):
    with opened(Path("focus")) as page:
        viewer = page.locator(".viewer").first
        assert viewer.locator(".scale").inner_text().endswith("cps/mL")
        count, over = pixels(viewer, BORDER)[0], pixels(viewer)
        assert count > 2.5 * np.pi * 240  # far more than the brain's outline alone
        viewer.get_by_label("Over the T1").uncheck()
        assert pixels(viewer) != over
        viewer.get_by_label("Labels' borders").uncheck()
        viewer.get_by_label("Show").select_option("T1")
        assert pixels(viewer, BORDER)[0] == 0 and pixels(viewer, MARK)[0] > 0  # white matter, in grey levels


def test_the_headline_times_the_movements_and_the_methods_copy_whole(followed):
    with opened(Path("focus")) as page:
        headline, moves = page.locator(".verdicts dd").first.text_content(), read_table(page, "Movements of")
        assert len(moves) == len(tsv("focus/movements.tsv")) > 1
        assert all(f"{row.onset} s ({row.peak_mm} mm)" in headline for row in moves.itertuples())
        page.get_by_role("button", name="Copy").click()
        page.get_by_role("button", name="Copied").wait_for()
        copied = page.evaluate("navigator.clipboard.readText()")
        steps = "head pose", "from the delayeds", "The T1 was registered", "carried by the T1", "partial volume"
        assert all(step in copied for step in (*steps, "Hudson HM, Larkin RS")) and "Dead time" not in copied
        assert not re.search(r"_|\[|True|None", page.locator(".settings").inner_text())


def test_frames_and_curves_follow_their_controls(followed):
    table, poses = tsv("dynamic/regional.tsv"), tsv("dynamic/pose.tsv")
    with opened(Path("dynamic")) as page:
        viewer, control = page.locator(".viewer").first, page.locator(".control[data-kind=frame]")
        control.locator("input").fill("3")
        before = pixels(viewer)
        control.get_by_label("Next frame").click()
        assert (
            control.locator("output").text_content().startswith("Frame 5 of 9: 12 to 18 s") and pixels(viewer) != before
        )
        fifth = table.query("frame_start == 12")
        np.testing.assert_allclose(
            numbers(read_table(page, "Regional values")["activity"]), fifth["activity"], rtol=0.006
        )
        own_scale = viewer.locator(".scale").inner_text()
        control.locator("input").fill("8")
        assert viewer.locator(".scale").inner_text() != own_scale
        viewer.get_by_label("One scale").check()
        last_scale = viewer.locator(".scale").inner_text()
        control.locator("input").fill("4")
        assert viewer.locator(".scale").inner_text() == last_scale

        for name in ("putamen", "left cerebellum"):
            viewer.get_by_label("Add a region").select_option(label=name)
        curves, motion = plotted(page, "tacs")
        assert {trace["name"] for trace in curves["data"]} == {"putamen", "left cerebellum"}
        for trace in curves["data"]:
            rows = table[table["name"] == trace["name"]]
            np.testing.assert_allclose(
                [trace["y"], trace["error_y"]["array"]], rows[["activity", "activity_se"]].T, 1e-4
            )
        np.testing.assert_allclose(motion["data"][-1]["x"], poses["onset"] + poses["duration"] / 2, 1e-4)
        assert curves["range"] == motion["range"] and (curves["shapes"][-1]["x0"], motion["shapes"][-1]["x1"]) == (
            12,
            18,
        )
        page.locator("#tacs").scroll_into_view_if_needed()
        box = page.locator("#tacs .nsewdrag").first.bounding_box()
        page.mouse.move(box["x"] + box["width"] / 4, y := box["y"] + box["height"] - 5)
        page.mouse.down()
        page.mouse.move(box["x"] + box["width"] / 2, y, steps=3)
        page.mouse.up()
        until(page, "document.querySelectorAll('#tacs .js-plotly-plot')[1].layout.xaxis.range[1] < 35")


def test_the_dose_control_moves_tables_headlines_and_marks_and_survives_back(followed):
    dose, regions = tsv("plan/dose.tsv").query("dose_mbq == 15"), tsv("plan/regions.tsv")
    with opened(Path("plan")) as page:
        bound, scale = read_table(page, "ideal reader see"), page.locator(".scale").inner_text()
        assert list(bound)[:3] == ["name", "detectable_contrast", "detectable_decrease"]
        needs = read_table(page, "Dose needed, MBq, to measure")[1:]
        for scanner, rows in regions.groupby("scanner"):
            np.testing.assert_allclose(
                numbers(needs[f"measure_dose_needed_mbq on {scanner}"]), rows["measure_dose_needed_mbq"], 0.05
            )
        assert all("mmr" in text for text in page.locator("figcaption").all_text_contents())

        page.locator(".control input").first.fill("0")
        assert set(page.locator(".control output").all_text_contents()) == {"Dose: 15 MBq, 0.1 × the planned dose"}
        first, compared = page.locator(".verdicts dd").all_text_contents()
        study, measure, bound = (read_table(page, words) for words in ("How many", "How well", "ideal reader see"))
        for shown, column in ((study, "subjects_needed"), (measure, "standard_error"), (bound, "hidden_contrast")):
            np.testing.assert_allclose(numbers(shown[column][1:]), dose[column], rtol=0.03)
            assert f" {shown[column][0]} " in first
        assert f"{measure['standard_error'][0]} on mmr" in compared and "15 MBq" in first
        assert plotted(page, "dose")[0]["shapes"][0]["x0"] == 15 and page.locator(".scale").inner_text() != scale
        for _ in range(2):
            table_of(page, "How well").get_by_text("Standard error").click()
        assert (np.diff(numbers(read_table(page, "How well")["standard_error"][1:])) <= 0).all()

        page.goto("about:blank")
        page.go_back()
        page.wait_for_selector("body[data-ready]")
        label = page.locator(".control output").first.text_content()
        assert label.startswith(
            {"0": "Dose: 15 MBq", "5": "Dose: 150 MBq"}[page.locator(".control input").first.input_value()]
        )


def test_a_finding_leads_to_its_place(followed):
    findings = tsv("audited/findings.tsv")
    assert findings["region"][0].startswith("left ") and findings["z_score"][0] < 0
    with opened(Path("audited")) as page:
        np.testing.assert_allclose(numbers(read_table(page, "Findings")["z_score"]), findings["z_score"], atol=0.06)
        table_of(page, "Findings").locator("tbody tr").first.press("Enter")
        viewer = page.locator(".viewer")
        np.testing.assert_allclose(point_mm(viewer), findings.loc[0, ["x", "y", "z"]].to_numpy(float), atol=0.51)
        assert pixels(viewer, CROSS)[1] < 0.45 and viewer.locator(".scale").inner_text().endswith("z score")


@pytest.mark.parametrize("folder", PAGES)
def test_layout_at_both_widths_and_each_missing_value_has_its_reason(followed, folder):
    with opened(Path(folder)) as page:
        assert page.evaluate(
            "[...document.querySelectorAll('html, .scroll')].every(e => e.scrollWidth <= e.clientWidth)"
        )
        assert page.locator("td:not([data-reason])", has_text="n/a").count() == 0
        assert "could not be computed" not in page.locator("main").inner_text()
        page.set_viewport_size({"width": 400, "height": 800})
        until(page, "document.documentElement.scrollWidth <= 400")
        box = page.locator(".scroll").last
        box.evaluate("box => box.scrollLeft = 1000")
        assert box.locator("td").first.bounding_box()["x"] == pytest.approx(box.bounding_box()["x"], abs=1)
        sizes = page.locator("svg text").evaluate_all("texts => texts.map(text => text.getBoundingClientRect().height)")
        assert min(filter(None, sizes), default=10) >= 9


def test_printed_pages_repeat_headings_and_say_whose_they_are(followed):
    with opened(Path("focus")) as page:
        stamp = page.locator(".stamp").text_content().removeprefix("Checksums: ")
        pages = [
            " ".join(each.extract_text().split())
            for each in PdfReader(io.BytesIO(page.pdf(width="210mm", height="100mm"))).pages
        ]
    assert petlens.load("focus").saved.folder.stages["recon"]["scan"][:10] in stamp
    assert "Practice 1" in pages[0] and all(stamp in text for text in pages)
    assert any("Voxel 3 mm" in text for text in pages)
    with_rows = [text for text in pages if re.search(r"(left|right) \w+ [\d+-]", text)]
    assert all("Region" in text or "Lower side" in text for text in with_rows) and len(with_rows) > 9
    assert sum("Image's mean" in text for text in pages) > 1
