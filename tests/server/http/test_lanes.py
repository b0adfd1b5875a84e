"""Grammars are compiled once, and a request that needs many delays no quick one."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.clients import (
    QUESTION,
)
from tests.support import PATIENCE, input_processor_of, wait_for
from worker.structured.compiler import GrammarCache
from worker.structured.grammar import GrammarBackend


@pytest.fixture
def compiled(server, monkeypatch):
    """Empty the grammar cache, and return a list that gets each grammar that is compiled."""
    monkeypatch.setattr(input_processor_of(server.worker), "_grammar_cache", GrammarCache())
    grammars = []
    compile_ = GrammarBackend.compile

    def counted(self, grammar):
        grammars.append(grammar)
        return compile_(self, grammar)

    monkeypatch.setattr(GrammarBackend, "compile", counted)
    return grammars


def record_slow_lane(server, monkeypatch):
    """Return a list that gets an entry for each request that enters the slow lane."""
    lane = server.server.state.lanes.slow
    submit = lane.submit
    entries = []

    def recording_submit(*args):
        entries.append(args)
        return submit(*args)

    monkeypatch.setattr(lane, "submit", recording_submit)
    return entries


def strict_tools(count):
    def tool(number):
        function = {"name": f"f{number}", "parameters": {"required": [f"k{number}"]}}
        return {"type": "function", "function": {**function, "strict": True}}

    return [tool(number) for number in range(count)]


def chat(server, **fields):
    response = server.post("/v1/chat/completions", messages=QUESTION, max_tokens=1, **fields)
    assert response.status_code == 200, response.text


def test_the_same_tools_are_compiled_once_for_each_salt(server, compiled):
    chat(server, tools=strict_tools(3))
    assert len(compiled) == 3
    chat(server, tools=strict_tools(4))
    assert len(compiled) == 4
    chat(server, tools=strict_tools(3), cache_salt="other")
    assert len(compiled) == 7


def test_a_cached_grammar_starts_afresh(server, compiled):
    texts = [server.text(prompt="a", regex="xy{3}z") for _ in range(2)]
    assert (texts, len(compiled)) == (["xyyyz"] * 2, 1)


def test_the_cache_drops_its_least_recently_used_grammar(server, compiled, monkeypatch):
    monkeypatch.setattr(input_processor_of(server.worker), "_grammar_cache", GrammarCache(400_000))
    for pattern in "abacab":  # two of them fit
        server.text(prompt="a", regex=pattern)
    assert [grammar.start for grammar in compiled] == ["/a/", "/b/", "/c/", "/b/"]


def test_requests_with_many_grammars_delay_no_quick_request(server, compiled, monkeypatch):
    release = threading.Event()
    server.server.state.lanes.slow.submit(release.wait, PATIENCE)
    waiting = record_slow_lane(server, monkeypatch)
    body = {"messages": QUESTION, "max_tokens": 1, "tools": strict_tools(60)}
    with ThreadPoolExecutor(4) as pool:  # as many as the quick lane has threads
        try:
            slow = [
                pool.submit(server.post, "/v1/chat/completions", **body, cache_salt=salt)
                for salt in "abcd"
            ]
            wait_for(lambda: len(waiting) == 4)
            assert server.text(prompt="a", regex="b") == "b"
        finally:
            release.set()
    assert [future.result().status_code for future in slow] == [200] * 4
    assert len(compiled) == 4 * 60 + 1
    chat(server, tools=body["tools"], cache_salt="a")
    assert len(waiting) == 4  # with its grammars in the cache, it is a quick request


def test_very_many_tools_are_rendered_in_the_slow_lane(server, monkeypatch):
    moved = record_slow_lane(server, monkeypatch)
    for count, moves in [(128, 0), (400, 1)]:
        assert (
            server.post("/tokenize", messages=QUESTION, tools=strict_tools(count)).status_code
            == 200
        )
        assert len(moved) == moves
