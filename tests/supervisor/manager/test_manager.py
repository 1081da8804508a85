"""The manager's choices, with stand-ins for Triton, the store and the conversions."""

import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from despina.cli.deployment import deployment_of
from despina.cli.flags import parse
from despina.errors import RequestError, SetupError
from despina.protocol.catalogue import MANAGER, Abilities, Ensure
from despina.protocol.replies import Totals
from despina.supervisor.manager import catalogue, manager
from despina.supervisor.manager.budget import Footprint
from despina.supervisor.manager.preparation import LinkedModel
from despina.supervisor.manager.profile import Profile

GB = 10**9


class StandInTriton:
    def __init__(self):
        self.ready = {MANAGER}
        self.on_load = self.on_status = lambda: None
        self.num_running = 0

    def loaded_models(self):
        return self.ready

    def load(self, name):
        self.ready.add(name)

    def load_anew(self, names):
        self.on_load()
        self.ready.update(names)

    def load_decoder(self, name):
        return SimpleNamespace()

    def unload(self, names):
        self.ready.difference_update(names)

    def status(self, name, timeout):
        self.on_status()
        return SimpleNamespace(
            num_running=self.num_running, num_waiting=0, idle_seconds=0, totals=Totals()
        )


class Store:
    """Has the models a and b, and notes each conversion."""

    def __init__(self):
        self.models, self.links = {}, []
        self.pull("a")
        self.pull("b")

    def pull(self, name, digest="first", is_outdated=False):
        origin = SimpleNamespace(is_outdated=is_outdated)
        self.models[name] = SimpleNamespace(
            name=name, path=Path(digest), digest=digest, origin=origin
        )

    def link(self, spec, *_):
        self.links.append(spec.id)
        profile = Profile(abilities=Abilities(), weights_bytes=GB, digest=spec.path)
        settings = [spec.decoder]
        return LinkedModel(profile, Footprint(GB), [], [spec.triton_name], ["1"], settings, (), [])


@pytest.fixture
def store(monkeypatch):
    store = Store()
    monkeypatch.setattr(catalogue.store, "stored_models", lambda: list(store.models.values()))
    monkeypatch.setattr(catalogue, "link", store.link)
    monkeypatch.setattr(catalogue, "run_apart", lambda work, _: work(None))
    monkeypatch.setattr(manager, "available_memory", lambda: 100 * GB)
    return store


@pytest.fixture
def triton():
    return StandInTriton()


@pytest.fixture
def models(store, triton, tmp_path):
    """With room for one."""
    deployment = deployment_of(parse(["serve", "--max-loaded-models", "1"], {})[1])
    with closing(catalogue.Catalogue(deployment, tmp_path)) as listed:
        listed.scan()
        models = manager.ModelManager(listed, unload_after=300)
        models.attach(triton, [])
        yield models


def loaded_files(model):
    return model.residence and model.residence.linked.profile.digest


def test_a_pull_that_ends_during_a_load_is_served_once_the_model_is_idle(models, store, triton):
    def pull_again():
        store.pull("a", "second")
        models.catalogue.scan()

    triton.on_load = pull_again
    model = models.ensure(Ensure(model="a"))
    assert loaded_files(model) == "first"

    models.catalogue.scan()
    models.ensure(Ensure(model="a", keep_alive=-1))
    models.tend(triton.ready, {})

    assert loaded_files(models.ensure(Ensure(model="a"))) == "second"


def test_a_conversion_that_fails_is_not_tried_again_by_each_request(models, store, monkeypatch):
    tries = []

    def fail(stored):
        tries.append(stored.name)
        raise SetupError("Pull it again.")

    monkeypatch.setattr(catalogue.store, "open_stored", fail)
    store.pull("a", "old", is_outdated=True)
    for _ in range(3):
        with pytest.raises(RequestError, match="Pull it again"):
            models.ensure(Ensure(model="a"))
    store.pull("a", "new")

    assert tries == ["a"] and loaded_files(models.ensure(Ensure(model="a"))) == "new"


def test_an_operator_waits_for_room_and_the_model_is_converted_once(models, store, triton):
    def finish_one():
        triton.num_running -= 1

    default = models.catalogue.named[0]
    models.ensure(Ensure(model="a"))
    triton.num_running, triton.on_status = 3, finish_one
    store.links.clear()

    models.ensure(Ensure(model=default.id, is_operator=True))

    assert models.loaded == [default] and store.links == [default.id]


def test_a_slow_look_at_the_loaded_models_loses_no_place_in_line(models, triton, monkeypatch):
    models.ensure(Ensure(model="a"))
    clock = SimpleNamespace(now=time.monotonic())
    monkeypatch.setattr(manager, "awake", lambda: clock.now)
    triton.num_running, triton.on_status = 1, lambda: setattr(clock, "now", clock.now + 50)

    for _ in range(2):
        assert not models.ensure(Ensure(model="b")).residence
    with pytest.raises(RequestError, match="no room for 'b'"):
        models.ensure(Ensure(model="b"))


def test_the_way_to_the_manager_comes_back_if_a_caller_unloads_it(models, triton):
    triton.unload([MANAGER])
    models.tend(triton.ready, {})
    assert triton.ready == {MANAGER}


def test_an_eager_model_that_a_request_brings_back_stays(models):
    default = models.catalogue.named[0]
    models.unload(default)
    assert models.ensure(Ensure(model=default.id)).residence.seconds_left is None


def test_a_conversion_takes_its_memory_from_idle_models_and_gives_it_back(models, triton):
    models.catalogue.budget = replace(models.catalogue.budget, memory_bytes=2 * GB)
    model = models.ensure(Ensure(model="a"))
    with models.converting() as make_room:
        make_room(GB // 2)
        assert models.loaded == [model]
        triton.num_running = 1
        with pytest.raises(SetupError, match=r"needs 1\.2 GB .* busy models"):
            make_room(GB)

    triton.num_running = 0
    with models.converting() as make_room:
        make_room(GB)
        assert models.loaded == []
        with pytest.raises(RequestError, match="A pull has the memory"):
            models.ensure(Ensure(model="a"))
    assert models.ensure(Ensure(model="a")).residence
