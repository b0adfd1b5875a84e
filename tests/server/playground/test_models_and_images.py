"""The playground chooses among several models, and sends images to one that takes them."""

from playwright.sync_api import expect

from bench.pictures import file_bytes, picture
from tests.live import serving
from tests.pooling_models import save_embedder
from tests.server.playground.browsing import buttons, load_playground, press, send, wait_for_reply
from tests.support import Tap


def attach(page, name, data):
    with page.expect_file_chooser() as chooser:
        press(page, "Add image")
    chooser.value.set_files({"name": name, "mimeType": "image/png", "buffer": data})


def test_an_image_goes_to_the_chosen_model_and_stays_with_its_message(
    blank_page, small_llama, multimodal, tmp_path
):
    page = blank_page
    save_embedder(tmp_path)
    with serving(small_llama, more_models=[str(tmp_path), str(multimodal)]) as live:
        image_counts = []
        tap = Tap(live.server.state.models[2].worker)
        tap.before = lambda chunks: image_counts.append(len(chunks[0].sequence.images))
        load_playground(page, live)
        expect(page.locator("#details")).to_contain_text(f"embedder{tmp_path}")
        expect(buttons(page, "Add image")).to_be_hidden()
        page.get_by_label("Chat model").select_option(str(multimodal))
        page.get_by_role("radio", name="Chat", exact=True).check()
        page.get_by_label("New tokens").fill("3")

        attach(page, "<b>notes</b>.png", b"This is text.")
        expect(page.get_by_role("alert")).to_contain_text("<b>notes</b>.png is not an image")
        for count in (1, 2):
            attach(page, "wall.png", file_bytes(picture(count, (2000, 500))))
            expect(page.locator("#attachments img")).to_have_count(count)
        press(page, "Remove")
        page.reload()
        expect(page.get_by_label("Chat model")).to_have_value(str(multimodal))
        send(page, "What is this?")
        wait_for_reply(page)
        expect(page.locator("#attachments")).to_be_hidden()
        assert set(image_counts) == {1}

        image_counts.clear()
        page.reload()
        expect(page.locator("#log img")).to_have_js_property("naturalWidth", 1536)
        press(page, "Edit")
        press(page, "Save and resend")
        wait_for_reply(page)
        assert set(image_counts) == {1}
