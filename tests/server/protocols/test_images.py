"""Images reach the model through each protocol, within the server's limits."""

import base64
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image

from bench.pictures import data_url, file_bytes, picture, user_message
from tests.live import serving
from tests.support import PATIENCE, input_processor_of, wait_for
from worker.vision.sources import decode

PNG = file_bytes(picture(1, (256, 256)))
QUESTION = "What is this?"
GREEDY = {"max_tokens": 6, "temperature": 0}
MAX_BYTES = 50_000
EXIF_ORIENTATION, TURNED_CLOCKWISE = 0x0112, 6


class ImageHost(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        location = self.path.partition("/to/")[2] or (self.path == "/loop" and self.path)
        body = {"/image": PNG, "/large": bytes(2 * MAX_BYTES)}.get(self.path)
        self.send_response(302 if location else 200 if body else 404)
        if location:
            self.send_header("Location", location)
        self.end_headers()
        self.wfile.write(body or b"")

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def hosts():
    """Yield two servers of images. Only the first is listed in --image-hosts."""
    servers = [ThreadingHTTPServer(("127.0.0.1", 0), ImageHost) for _ in range(2)]
    for each in servers:
        each.paths, each.url = [], f"http://127.0.0.1:{each.server_port}"
        threading.Thread(target=each.serve_forever, args=(0.01,)).start()
    yield servers
    for each in servers:
        each.shutdown()
        each.server_close()


@pytest.fixture(scope="module")
def live(multimodal, hosts):
    limits = {"max_images": 3, "max_image_size": MAX_BYTES, "max_image_pixels": 10**6}
    allowed = hosts[0].url.removeprefix("http://")
    with serving(multimodal, image_hosts=allowed, max_model_len=200, **limits) as server:
        yield server


def chat(live, *messages, **fields):
    return live.post("/v1/chat/completions", messages=messages, logprobs=True, **GREEDY, **fields)


def scores(response):
    assert response.status_code == 200, response.text
    return [each["logprob"] for each in response.json()["choices"][0]["logprobs"]["content"]]


def ask(live, url):
    return chat(live, user_message({"url": url}, QUESTION))


def test_every_protocol_gives_the_model_the_same_prompt(live):
    url = data_url(PNG)
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    blocks = [{"type": "image", "source": source}, {"type": "text", "text": QUESTION}]
    items = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": QUESTION}]
    prompts = []
    live.tap.before = lambda chunks: prompts.extend(each.sequence for each in chunks)
    replies = [
        ask(live, url),
        live.post("/v1/messages", messages=[{"role": "user", "content": blocks}], **GREEDY),
        live.post("/v1/responses", input=[{"role": "user", "content": items}], max_output_tokens=1),
    ]
    live.tap.reset()
    assert [reply.status_code for reply in replies] == [200] * 3
    length = replies[0].json()["usage"]["prompt_tokens"]
    seen = {(tuple(each.tokens[:length]), each.images[0].features.digest) for each in prompts}
    assert len(seen) == 1
    counted = live.post("/v1/messages/count_tokens", messages=[{"role": "user", "content": blocks}])
    assert counted.json()["input_tokens"] == length


def test_a_prefix_is_reused_across_turns_and_never_between_images(live):
    first, other = (user_message(picture(seed, (256, 256)), QUESTION) for seed in (10, 11))
    follow_up = [{"role": "assistant", "content": "A wall."}, user_message("Are you sure?")]
    length = chat(live, first).json()["usage"]["prompt_tokens"]
    replies = [chat(live, message, *follow_up) for message in (first, other)]
    cached = [each.json()["usage"]["prompt_tokens_details"]["cached_tokens"] for each in replies]
    assert cached[0] > length - 16
    assert cached[1] == 0
    unshared = chat(live, first, *follow_up, cache_salt="own")
    assert scores(replies[0]) == pytest.approx(scores(unshared), abs=1e-5)
    assert scores(replies[0]) != pytest.approx(scores(replies[1]), abs=1e-3)


def test_an_image_token_that_a_user_spells_is_text(live):
    assert scores(chat(live, user_message(picture(1), "<|image_pad|> ")))


def test_an_image_is_fetched_only_from_a_listed_host(live, hosts):
    listed, unlisted = hosts
    expected = scores(ask(live, data_url(PNG)))
    assert scores(ask(live, f"{listed.url}/to//image")) == pytest.approx(expected, abs=1e-5)
    causes_by_url = {
        f"{unlisted.url}/image": "--image-hosts",
        f"{listed.url}/to/{unlisted.url}/image": "--image-hosts",
        f"{listed.url}@{unlisted.url.removeprefix('http://')}/image": "--image-hosts",
        f"{listed.url}/loop": "redirects",
        f"{listed.url}/large": "--max-image-size",
        f"{listed.url}/missing": "status 404",
        "file:///image.png": "HTTP",
    }
    for url, cause in causes_by_url.items():
        response = ask(live, url)
        assert response.status_code == 400
        assert cause in response.text
    assert unlisted.paths == []


@pytest.mark.parametrize(
    ("urls", "cause"),
    [
        ([data_url(PNG[: len(PNG) // 2])], "image 1 is damaged"),
        ([data_url(PNG), data_url(b"<svg/>")], "image 2 is damaged, or is none of"),
        (["data:image/png;base64,###"], "base64"),
        ([data_url(bytes(MAX_BYTES + 1))], "--max-image-size"),
        ([data_url(Image.new("1", (2000, 2000)))], "--max-image-pixels"),
        ([data_url(Image.new("1", (1, 1000)))], "refused by the model's processor"),
        ([data_url(PNG)] * 4, "--max-images"),
        ([data_url(PNG)] * 3, "context holds 200"),
    ],
    ids=range(8),
)
def test_a_bad_image_is_told_its_cause(live, urls, cause):
    response = chat(live, user_message(*({"url": url} for url in urls)))
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_base64_may_be_wrapped_or_unpadded(live):
    expected = pytest.approx(scores(ask(live, data_url(PNG))), abs=1e-5)
    for text in (base64.encodebytes(PNG), base64.urlsafe_b64encode(PNG).rstrip(b"=")):
        assert scores(ask(live, f"data:image/jpeg;base64,{text.decode()}")) == expected


def test_a_file_is_seen_as_a_viewer_shows_it():
    upright = picture(1)
    exif = Image.Exif()
    exif[EXIF_ORIENTATION] = TURNED_CLOCKWISE
    sideways = file_bytes(upright.transpose(Image.Transpose.ROTATE_90), exif=exif)
    assert decode(sideways, 10**6).tobytes() == upright.tobytes()
    clear = file_bytes(Image.new("RGBA", (1, 1), (0, 0, 0, 0)))
    assert decode(clear, 1).getpixel((0, 0)) == (255, 255, 255)
    deep_grey = file_bytes(Image.new("I;16", (1, 1), 0x8000))
    assert decode(deep_grey, 1).getpixel((0, 0)) == (128, 128, 128)


def test_a_tools_image_that_cannot_be_used_becomes_a_note(live):
    urls = [data_url(picture(1)), data_url(picture(2)), data_url(b"<svg/>"), data_url(picture(3))]
    result = {**user_message(*({"url": url} for url in urls)), "role": "tool"}
    tokens = live.post("/tokenize", messages=[user_message("Look."), result]).json()["tokens"]
    prompt = live.post("/detokenize", tokens=tokens).json()["prompt"]
    assert prompt.count("<|vision_start|>") == 2
    assert prompt.index("too old") < prompt.index("<|vision_start|>") < prompt.index("is damaged")


def test_a_requests_own_images_are_never_told_to_try_again(live, monkeypatch):
    monkeypatch.setattr("worker.inputs.images.MAX_FEATURE_BYTES", 1000)
    response = ask(live, data_url(PNG))
    assert response.status_code == 400
    assert "smaller ones" in response.text


def test_waiting_for_the_tower_delays_no_request_without_new_images(live):
    scores(ask(live, data_url(PNG)))
    release = threading.Event()
    input_processor_of(live.worker).image_encoder._thread.submit(release.wait, PATIENCE)
    new = [[user_message(picture(seed))] for seed in range(20, 25)]
    with ThreadPoolExecutor(6) as pool:
        try:
            waiting = [pool.submit(live.post, "/tokenize", messages=each) for each in new]
            waiting.append(pool.submit(chat, live, *new[0]))
            wait_for(lambda: live.server.state.num_preparing == len(waiting))
            scores(ask(live, data_url(PNG)))
            scores(chat(live, user_message("Hi"), user="a large body " * 30_000))
            assert not any(each.done() for each in waiting)
        finally:
            release.set()
    assert {each.result().status_code for each in waiting} == {200}
