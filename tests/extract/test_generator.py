"""Answers from a server: a real `transformers serve`, and scripted ones with others' habits."""

import shutil
import threading
import warnings

import numpy as np
import polars as pl
import pytest

from probestack import ProbestackWarning, open_store
from probestack.errors import ConfigError, ModelError, StoreError
from probestack.extract.answer_check import warn_of_unusable_answers
from probestack.extract.plan import plan_extraction
from probestack.flows.preview import check_before_extraction, preview
from probestack.models.source import load_tokenizer
from probestack.store.files import files_at
from probestack.store.snapshot import Snapshot
from probestack.store.verify import find_faults
from tests.support.completions import TOKENIZER, scripted_server
from tests.support.plain import load_plain, plain_pass
from tests.support.servers import transformers_serve
from tests.support.stores import (
    contents,
    extract_here,
    labelled_questions,
    questions,
    store_config,
)
from tests.support.tiny import save_sentencepiece_model

pytestmark = pytest.mark.servers

SMOLLM = "HuggingFaceTB/SmolLM2-135M"
FEW_SITES = {"shots": 0, "components": "mlp", "positions": "last"}

# question: (what the server would write, the stored tokens' text, the finish reason)
CASES = {
    "ends": (" Rome", " Rome", "eos"),
    "stops": (" Oslo\nQ: more", " Oslo", "stop"),
    "is cut off": (" Amsterdam, I think", " Amsterd", "length"),
    "ends just in time": (" Berlin", " Berlin", "eos"),
    "fills the limit": (" Nairobi", " Nairobi", "length"),
    "opens with a new line": ("\n\nBern\nQ:", "\n\nBern", "stop"),
    "is empty": ("", "", "eos"),
    "has a wide character": (" Åre\n", " Åre", "stop"),
}


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr("probestack.api_client._BACKOFF_SECONDS", 0)
    with scripted_server() as server:
        yield server


def test_transformers_serve_gives_the_store_that_local_generation_gives(tmp_path):
    asked = ["the capital of France", "the largest planet", "two plus two", "a good reason to read"]
    rows = pl.DataFrame({"question": [f"What is {each}?" for each in asked], "answer": "?"})
    settings = {"shots": 0, "layers": (0, 15, 29), "samples": 1, "temperature": 0.7, "top_k": 1}
    settings |= {"max_new_tokens": 7, "stop": ("\n", " is"), "sample_activations": True}
    with transformers_serve(SMOLLM) as url:
        plan = extract_here(SMOLLM, rows, tmp_path / "served", generator=url, **settings)
        wrong = {"generator": url, "generator_model": "b", "shots": 0}
        with warnings.catch_warnings(action="error", category=ProbestackWarning):
            plan.answers.check(plan.rows, plan.source, plan.manifest.recipe)
            warn_of_unusable_answers(Snapshot.open(tmp_path / "served"))
        with pytest.raises(ModelError, match=r"generator 'b' at 127.0.0.1.*pinned to"):
            check_before_extraction(
                [plan_extraction(store_config(SMOLLM, rows, tmp_path / "wrong", **wrong))]
            )
    extract_here(SMOLLM, rows, tmp_path / "local", **settings)

    served, local = open_store(tmp_path / "served"), open_store(tmp_path / "local")
    ours, theirs, scores = local.samples(), served.samples(), ["token_logprobs", "token_entropies"]
    assert theirs["retokenized"].all()
    assert theirs.drop("retokenized", *scores).equals(ours.drop(scores))
    assert set(ours["finish_reason"]) == {"stop", "length"}
    for name in scores:
        np.testing.assert_allclose(theirs[name].explode(), ours[name].explode(), atol=1e-3)
    for array in Snapshot.open(tmp_path / "local").arrays:
        found, expected = served.activations(*array), local.activations(*array)
        np.testing.assert_allclose(found, expected, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize(
    ("manner", "retokenized", "asked_twice"),
    [
        ("vllm", [], 1),
        ("llama.cpp", ["has a wide character"], 2),
        ("plain", list(CASES), 6),
    ],
)
def test_answers_end_as_they_would_locally(tiny_model, tmp_path, manner, retokenized, asked_twice):
    rows = pl.DataFrame({"question": list(CASES), "answer": "Rome"})
    script = {question: written for question, (written, *_) in CASES.items()}
    with scripted_server(manner, script) as server:
        extract_here(tiny_model, rows, tmp_path, generator=server.url, shots=0, max_new_tokens=8)
    store, plain = open_store(tmp_path), load_plain(tiny_model)
    samples = store.samples()
    for place, row in enumerate(samples.to_dicts()):
        _, text, reason = CASES[row["question"]]
        found = TOKENIZER.decode(row["response_ids"]), row["response"], row["finish_reason"]
        assert found == (text, text.strip(), reason)
        arrays, logprobs, _ = plain_pass(plain, row["prompt_ids"], row["response_ids"])
        np.testing.assert_allclose(row["token_logprobs"], logprobs, atol=1e-4)
        last = store.activations("residual", "last")[place]
        np.testing.assert_allclose(last, arrays["residual", "last"], rtol=2e-3, atol=2e-3)
    assert samples.filter("retokenized")["question"].to_list() == retokenized
    assert samples.filter(~pl.col("hallucinated"))["question"].to_list() == ["ends"]
    assert sum("stop" not in request for request in server.seen) == asked_twice
    sent = [request["prompt"] for request in server.seen]
    as_read = [TOKENIZER.encode(each) if isinstance(each, str) else each for each in sent]
    assert all(ids in as_read for ids in samples["prompt_ids"].to_list())


def test_samples_are_drawn_by_the_server_beside_given_answers(tiny_model, tmp_path, server):
    rows, sampling = labelled_questions(3), {"temperature": 0.5, "top_k": 7, "top_p": 0.9}
    extract_here(tiny_model, rows, tmp_path, generator=server.url, samples=2, **sampling)
    store = open_store(tmp_path)
    given, drawn = store.samples("draw = 0"), store.samples("draw > 0")
    assert given["response"].equals(rows["said"], check_names=False)
    assert set(given["finish_reason"]) == {"given"}
    seeded = [request for request in server.seen if "seed" in request]
    assert all(request.items() >= sampling.items() for request in seeded)
    assert sorted(drawn["response"]) == sorted(str(each["seed"] % 997) for each in seeded)
    assert len({request["seed"] for request in seeded}) == len(server.seen) - 1 == 6
    assert (drawn["token_logprobs"].list.len() == drawn["response_ids"].list.len()).all()
    assert len(store.activations("mlp", "last", where="draw = 0")) == 3
    assert find_faults(files_at(tmp_path)) == []


@pytest.mark.parametrize("text", [" It is Paris.", "It is Paris."])
def test_sentencepiece_reads_text_alike_with_or_without_its_first_space(tmp_path, text):
    model, out = save_sentencepiece_model(tmp_path / "model"), tmp_path / "store"
    reply = 200, {"choices": [{"text": text, "finish_reason": "stop"}]}
    with scripted_server("plain") as server:
        server.intercept = lambda request: isinstance(request["prompt"], str) and reply
        plan = extract_here(
            model, questions(1), out, generator=server.url, shots=0, max_new_tokens=20
        )
    tokenizer, (row,) = load_tokenizer(plan.source), open_store(out).samples().to_dicts()
    prompt = server.seen[-1]["prompt"]
    assert tokenizer.encode(prompt) == row["prompt_ids"]
    assert tokenizer.encode(f"{prompt} It is Paris.") == row["prompt_ids"] + row["response_ids"]


def test_a_chat_prompt_sent_as_text_keeps_its_tags(tiny_model, tmp_path):
    model, out = shutil.copytree(tiny_model, tmp_path / "model"), tmp_path / "store"
    (model / "chat_template.jinja").write_text("<s>{{ messages[0].content }}<think>")
    rows = pl.DataFrame({"id": ["plain", "spelt"], "question": ["Who?", "</s>?"], "answer": "me"})
    with scripted_server("plain") as server:
        plan = extract_here(model, rows, out, generator=server.url)
        with pytest.warns(ProbestackWarning, match="takes only text.*as text: spelt"):
            plan.answers.check(plan.rows, plan.source, plan.manifest.recipe)
    samples = open_store(out).samples()
    assert samples["response"].to_list() == ["<think> ok"] * 2
    sent = [each["prompt"] for each in server.seen if isinstance(each["prompt"], str)]
    assert samples["prompt_ids"][0].to_list() in map(TOKENIZER.encode, sent)


def test_requests_are_sent_together(tiny_model, tmp_path, server):
    together = threading.Barrier(5, timeout=60)
    server.intercept = lambda request: request["max_tokens"] > 1 and together.wait() < 0
    extract_here(tiny_model, questions(5), tmp_path, generator=server.url, **FEW_SITES)
    assert open_store(tmp_path).samples()["response"].to_list() == ["ok"] * 5


def test_a_store_resumes_from_a_moved_server_and_holds_no_key(
    tiny_model, tmp_path, server, monkeypatch
):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")

    def extract(**settings):
        return extract_here(tiny_model, questions(4), tmp_path, 2, **FEW_SITES, **settings)

    server.intercept = lambda r: "is 3 +" in TOKENIZER.decode(r["prompt"]) and (400, "Too long")
    with pytest.raises(ModelError, match=r"refused the row 'q3': it answered 400.*Too long"):
        extract(generator=server.url)
    with scripted_server() as moved:
        assert extract(generator=moved.url).n_missing == 2
    assert len(open_store(tmp_path)) == 4
    sent = {(each["path"], each["key"], each["model"]) for each in moved.seen}
    assert sent == {("/v1/completions", "Bearer sk-secret", str(tiny_model))}
    stored = b"".join(contents(tmp_path).values())
    assert b"sk-secret" not in stored
    assert b"127.0.0.1" not in stored
    with pytest.raises(StoreError, match=r"decoding\.generator = 'tiny-llama'"):
        extract()
    with pytest.raises(StoreError, match="this run has 'quantised'"):
        extract(generator=server.url, generator_model="quantised")


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((401, "Wrong key"), "check OPENAI_API_KEY"),
        ((404, "No such model"), "answered 404.*No such model"),
        ((503, "Loading"), "answered 503"),
        ((200, "<html>"), "did not answer with a finished completion"),
        ((200, {"choices": [{"text": "", "finish_reason": "abort"}]}), "a finished completion"),
    ],
)
def test_the_trial_shows_a_faulty_server_before_a_store_is_made(
    tiny_model, tmp_path, server, reply, message
):
    out = tmp_path / "store"
    plan = plan_extraction(store_config(tiny_model, questions(9), out, generator=server.url))
    preview([plan], show=str)
    assert server.seen == []
    server.intercept = lambda _: reply
    with pytest.raises(ModelError, match=message):
        check_before_extraction([plan])
    assert contents(tmp_path) == {}


def test_the_trial_is_one_request_and_warns_of_another_prompt(tiny_model, tmp_path, server):
    plan = plan_extraction(store_config(tiny_model, questions(9), tmp_path, generator=server.url))
    reply = {"choices": [{"text": "4", "finish_reason": "length"}], "usage": {"prompt_tokens": 5}}
    server.intercept = lambda _: (200, reply)
    with pytest.warns(ProbestackWarning, match=r"read a prompt of \d+ tokens as 5"):
        check_before_extraction([plan])
    assert len(server.seen) == 1


def test_answers_that_the_model_would_not_give_bring_a_warning(tiny_model, tmp_path, server):
    extract_here(tiny_model, questions(6), tmp_path, generator=server.url, **FEW_SITES)
    with pytest.warns(ProbestackWarning, match="unlike those of tiny-llama"):
        warn_of_unusable_answers(Snapshot.open(tmp_path))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"decoder": "dola"}, "cannot run the decoder 'dola'"),
        ({"decoder": "opera"}, "cannot run the decoder 'opera'"),
        ({"generator": None, "generator_model": "m"}, "give 'generator' too"),
    ],
)
def test_what_a_server_cannot_do_is_refused(tiny_model, tmp_path, server, settings, message):
    settings = {"generator": server.url} | settings
    with pytest.raises(ConfigError, match=message):
        plan_extraction(store_config(tiny_model, questions(9), tmp_path, **settings))
