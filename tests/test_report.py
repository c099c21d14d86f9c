import pandas as pd
import pytest
from browser import opened
from playwright.sync_api import expect

import petlens

NAMES = {1: "<script>alert(1)</script> $x^$", 2: "=1+1"}


@pytest.fixture(scope="module")
def saved(ball_head, tmp_path_factory):
    labels, activity, mumap = ball_head
    return petlens.detect(
        labels, activity=activity, mumap=mumap, names=NAMES, scanner="mmr", events=1e6, directions=28
    ).save(tmp_path_factory.mktemp("report"), NAMES[1])


@pytest.fixture
def page(saved):
    with opened(saved, 400) as page:
        yield page


def test_names_stay_text(page, saved):
    assert page.locator("table").first.locator("td:first-child").all_text_contents()[1:] == list(NAMES.values())
    assert set(page.locator(".legendtext").all_text_contents()) == set(NAMES.values())
    assert page.locator("h1").text_content() == NAMES[1]
    assert pd.read_csv(saved / "regions.tsv", sep="\t")["name"].tolist() == [NAMES[1], "'=1+1"]
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
    assert (saved / "report.html").stat().st_size < 10e6


def test_slices_move_and_left_is_on_the_left(page):
    plane = page.locator(".plane").first
    expect(plane.locator("output")).to_contain_text("z =")
    drawn = """canvas => {
        const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext('2d');
        copy.drawImage(canvas, 0, 0);
        const {data} = copy.getImageData(0, 0, canvas.width, canvas.height);
        let sum = 0, count = 0;
        for (let n = 0; n < data.length / 4; n++) if (data[4 * n + 3]) { sum += n % canvas.width; count++; }
        return sum / count / canvas.width;
    }"""
    both = plane.locator("canvas").evaluate(drawn)
    plane.locator("input").fill("-8")  # low enough to cut only the ball, which is on the patient's left
    assert plane.locator("canvas").evaluate(drawn) < 0.4 < both
    assert plane.locator("b").all_text_contents() == ["L", "R"]
