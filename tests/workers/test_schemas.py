"""Answers under a JSON Schema, judged by jsonschema."""

import asyncio
import json
import threading
from dataclasses import replace

import jsonschema
import pytest

from shardline.cluster.gateway.card import read_card
from shardline.cluster.gateway.validation import with_schema
from shardline.models.errors import InputError
from shardline.protos import inference_pb2 as pb
from shardline.workers import grammar
from shardline.workers.local import local_engine
from shardline.workers.requests import Request, Sampling
from shardline.workers.settings import EngineSettings
from tests.families import SUBJECTS
from tests.support.conversations import CASES, build_prompt
from tests.support.schemas import SCHEMAS

PLAIN = Sampling(max_tokens=40, temperature=1)


class Asker:
    def __init__(self, folder):
        self.folder, self.card = folder, read_card(str(folder))
        self.prompt = build_prompt(self.card.prompter, CASES["text"])

    def start(self, **settings):
        return local_engine(
            EngineSettings(model=str(self.folder), dtype="float32", **{"cache_tokens": 16384} | settings)
        )

    def request(self, number, **fields):
        filters = [{}, {"top_k": 40}, {"top_p": 0.8, "repetition_penalty": 1.2}, {"temperature": 0}, {"min_p": 0.1}]
        schema = json.dumps(SCHEMAS[number % len(SCHEMAS)])
        sampling = Sampling(
            max_tokens=300, temperature=1, seed=number, stop_tokens=self.card.stop_tokens, json_schema=schema
        )
        return Request(number, self.prompt, replace(sampling, **filters[number % 5] | fields))

    def valid_answers(self, engine, requests):
        answers = engine.generate(requests)
        for request in requests:
            if schema := request.sampling.json_schema:
                assert answers[request.id][-1].finish == "stop"
                text = self.card.decode(request.answer + tokens(answers[request.id])[:-1])
                jsonschema.validate(json.loads(text), json.loads(schema))
        return [tokens(outputs) for outputs in answers.values()]


def tokens(outputs):
    return [output.token for output in outputs]


@pytest.fixture(scope="module")
def asker(tiny):
    return Asker(tiny("llava"))


@pytest.fixture(scope="module")
def engine(asker):
    with asker.start() as engine:
        yield engine


def test_200_sampled_answers_validate(asker, engine):
    answers = asker.valid_answers(engine, [asker.request(number, temperature=1) for number in range(200)])
    assert len(set(map(tuple, answers))) > 100


@pytest.mark.parametrize("family", [family for family in SUBJECTS if family != "llava"])
def test_every_familys_tokenizer(tiny, family):
    asker = Asker(tiny(family))
    with asker.start() as engine:
        asker.valid_answers(engine, [asker.request(number) for number in range(4)])


@pytest.mark.parametrize("settings", [{}, {"tp": 2}, {"pp": 2}, {"cache_tokens": 256, "step_tokens": 16}])
def test_answers_are_the_same_in_flight_sharded_and_preempted(asker, engine, settings):
    requests = [*map(asker.request, range(10)), Request(10, asker.prompt, PLAIN)]
    with asker.start(**settings) as other:
        other.depth = 2
        answers = asker.valid_answers(other, requests)
        assert bool(other.scheduler.preemptions) == ("cache_tokens" in settings)
    assert answers == asker.valid_answers(engine, requests)
    assert answers[10] == tokens(engine.generate(requests[10:])[10])


def test_a_stream_continues_from_any_token(asker, engine):
    (whole,) = asker.valid_answers(engine, [asker.request(0)])
    requests = [replace(asker.request(0), id=cut, answer=whole[:cut]) for cut in range(len(whole))]
    assert asker.valid_answers(engine, requests) == [whole[cut:] for cut in range(len(whole))]


def test_masks_made_in_the_background_give_the_same_answers(asker, engine, monkeypatch):
    requests = list(map(asker.request, range(4)))
    expected = asker.valid_answers(engine, requests)
    monkeypatch.setattr(grammar, "INLINE_SECONDS", -1)
    assert asker.valid_answers(engine, requests) == expected


def test_neighbours_wait_for_neither_a_schema_nor_its_tokens(asker, engine, monkeypatch):
    def steps_to_finish_a_neighbour():
        engine.scheduler.add(Request(99, asker.prompt, PLAIN))
        return next(n for n in range(1, 999) if any(o.request_id == 99 and o.finish for o in engine.step()))

    compiled, original = threading.Event(), grammar.compile_schema
    monkeypatch.setattr(grammar, "compile_schema", lambda *arguments: compiled.wait(60) and original(*arguments))
    monkeypatch.setattr(engine, "depth", 2)
    alone = steps_to_finish_a_neighbour()
    engine.scheduler.add(asker.request(0, json_schema='{"type": "string", "minLength": 900}'))
    assert steps_to_finish_a_neighbour() == alone
    compiled.set()
    while not engine.step():
        pass
    assert steps_to_finish_a_neighbour() == alone
    engine.scheduler.cancel(0)
    engine.generate([])


def test_a_request_that_cannot_go_on_ends_alone(asker, engine):
    unclosed = asker.card.prompter.tokenizer.convert_tokens_to_ids(["]"])
    requests = [asker.request(0, json_schema="{"), replace(asker.request(4), answer=unclosed), asker.request(1)]
    assert [outputs[-1].finish for outputs in engine.generate(requests).values()] == ["stuck", "stuck", "stop"]
    assert engine.scheduler.pool.free == engine.scheduler.pool.capacity


def branching(levels):
    """A type beside each reference makes llguidance expand it."""
    children = [{"$ref": f"#/$defs/{n + 1}", "type": "object"} for n in range(levels)]
    nodes = {str(n): {"properties": {"a": child, "b": child}} for n, child in enumerate(children)}
    return {"$ref": "#/$defs/0", "$defs": nodes | {str(levels): {}}}


def doubling(levels):
    choices = [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(levels)]
    return {"type": "object", "allOf": choices}


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ("{", "not valid JSON"),
        ('{"const": NaN}', "not valid JSON"),
        ("[" * 60000, "not valid JSON"),
        ('{"items":' * 300 + "{}" + "}" * 300, "recursion limit"),
        ("[]", "must be a JSON object"),
        ({"description": "x" * 70000}, "the limit is 65536"),
        ({"type": "text"}, "text"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "string", "pattern": "("}, "regex"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
        ({"$ref": "#/$defs/absent"}, "absent"),
        ({"$ref": "other.json"}, "other.json"),
        ({"$ref": "#"}, "no answer satisfies it"),
        (doubling(40), "too large"),
        (branching(60), "compiling it takes more than 2 s"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_schema_is_refused_with_its_cause(asker, schema, words):
    text = schema if isinstance(schema, str) else json.dumps(schema)
    with pytest.raises(InputError, match=words):
        grammar.check_schema(text, asker.card.prompter.tokenizer, asker.card.stop_tokens)


def test_the_gateway_checks_a_schema_once_and_off_its_loop(asker, monkeypatch):
    def read(**fields):
        return asyncio.run(with_schema(PLAIN, pb.Sampling(json_schema='{"const": 7}', **fields), asker.card))

    threads = []
    monkeypatch.setattr(grammar, "check_schema", lambda *_: threads.append(threading.current_thread()))
    assert read() == read() == replace(PLAIN, json_schema='{"const": 7}')
    assert len(threads) == 1
    assert threads[0] is not threading.current_thread()
    for field, value in {"stop": ["}"], "ignore_eos": True}.items():
        with pytest.raises(InputError, match=f"sampling.{field} cannot be combined"):
            read(**{field: value})
